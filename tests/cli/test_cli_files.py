"""convert, put, get and rm."""

import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shmbuf

TENSORS = {
    "wéight": np.random.default_rng(0).standard_normal((300, 301)).astype(np.float32),
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((2, 0), np.float32),
    "mask": np.arange(7, dtype=np.int64),
}


@pytest.fixture(autouse=True)
def model(cli):
    save_file(TENSORS, "w.safetensors", metadata={"format": "pt"})


def assert_holds(path, expected):
    found = load_file(path)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key].dtype == value.dtype and np.array_equal(found[key], value), key


@pytest.mark.parametrize("codec", ["raw", "lossless", "zstd", "gzip"])
def test_exact_codecs_survive_a_pipe(cli, codec):
    packer = cli.start("convert", "w.safetensors", "-", "--codec", codec)
    cli("convert", "-", "back.SafeTensors", stdin=packer.stdout)
    cli.succeeds(packer)
    assert_holds("back.SafeTensors", TENSORS)
    assert shmbuf.load("back.SafeTensors").meta == shmbuf.load("w.safetensors").meta


@pytest.mark.parametrize(
    "spec", ["fp16", "bf16", "fp8e4m3", "int8", "threshold:1", "bitmap:1", "flexible:0.5"]
)
def test_lossy_codecs_decode_as_the_library_does(cli, spec):
    cli("convert", "w.safetensors", "w.shmbuf", "--codec", spec)
    cli("convert", "w.shmbuf", "back.safetensors")
    expected = shmbuf.decode(shmbuf.encode(TENSORS, spec)).numpy()
    assert_holds("back.safetensors", expected)
    assert os.path.getsize("w.shmbuf") < 0.6 * os.path.getsize("w.safetensors")


def test_a_float_dtype_spares_integers_and_may_replace_the_input(cli):
    cli("convert", "w.safetensors", "w.safetensors", "--dtype", "float16")
    halves = {key: value.astype(np.float16) for key, value in TENSORS.items()}
    assert_holds("w.safetensors", halves | {"mask": TENSORS["mask"]})


def test_one_array_goes_through_every_format(cli):
    array = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    np.save("a.npy", array)
    cli("convert", "a.npy", "a.bin")
    cli("convert", "a.bin", "odd name", "--format", "safetensors")
    with open("b.npy", "wb") as output:
        cli.succeeds(cli.start("convert", "odd name", "-", "--format", "npy", stdout=output))
    assert np.array_equal(np.load("b.npy"), array)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.npy", "out.npy"], "absent.npy"),
        (["cut.safetensors", "out.shmbuf"], "cut short"),
        (["pointer.bin", "out.shmbuf"], "Git LFS"),
        (["-", "out.shmbuf"], "standard input"),
        (["w.safetensors", "out.npy"], "4 tensors"),
        (["w.safetensors", "out.pt"], "extension"),
        (["w.safetensors", "out.safetensors", "--codec", "int8"], "cannot hold the codec"),
    ],
)
def test_bad_input_names_the_cause_and_leaves_nothing(cli, arguments, cause):
    Path("cut.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-1])
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    before = sorted(os.listdir())
    assert cause in cli.error("convert", *arguments)
    assert sorted(os.listdir()) == before


def test_a_stream_that_breaks_or_stalls_leaves_nothing(cli):
    half = cli.succeeds(cli.start("convert", "w.safetensors", "-"))[:30000]
    for options, cause in [([], "cut short"), (["--timeout", 0.05], "nothing for 0.05 s")]:
        process = cli.start("convert", "-", "out.shmbuf", *options, stdin=subprocess.PIPE)
        os.write(process.stdin.fileno(), half)
        if options:
            process.wait(60)
        assert cause in cli.fails(process)
    assert os.listdir() == ["w.safetensors"]


def test_a_write_that_fails_is_an_error(cli):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "large" in cli.error("convert", "w.safetensors", "out.shmbuf", preexec_fn=limit_files)
    assert os.listdir() == ["w.safetensors"]
    with open("/dev/full", "wb") as full:
        assert "No space" in cli.error("doctor", stdout=full)


@pytest.mark.parametrize("options", [[], ["--codec", "zstd"], ["--node", 0]])
def test_an_entry_comes_back_as_it_was_put(cli, options):
    cli("put", "my model", "w.safetensors", *options)
    cli("get", "my model", "-o", "back.safetensors")
    cli("get", "my model", "--tensor", "mask", "-o", "mask.npy")
    assert_holds("back.safetensors", TENSORS)
    assert np.array_equal(np.load("mask.npy"), TENSORS["mask"])
    assert np.array_equal(shmbuf.open("my model")["wéight"].numpy(), TENSORS["wéight"])


def test_put_decodes_so_that_readers_can_share(cli):
    packer = cli.start("convert", "w.safetensors", "-", "--codec", "zstd")
    cli("put", "w", "-", stdin=packer.stdout)
    assert {row["codec"] for row in cli.json("inspect", "w")["tensors"]} == {"raw"}


def test_get_reports_a_damaged_entry(cli, store):
    cli("put", "w", "w.safetensors")
    with open(store / "w.shmbuf", "r+b") as entry:
        entry.seek(100_000)
        entry.write(b"damage")
    assert "checksum" in cli.error("get", "w", "-o", "back.safetensors")
    assert os.listdir() == ["w.safetensors"]


def test_rm_goes_on_past_a_missing_entry(cli, store):
    cli("put", "a", "w.safetensors")
    assert "no entry 'b'" in cli.error("rm", "b", "a")
    assert os.listdir(store) == []


@pytest.mark.parametrize("entry", ["../out", "a/../../b", "..", ""])
def test_no_name_reaches_outside_the_store(cli, entry):
    for arguments in (
        ["put", entry, "w.safetensors"],
        ["get", entry, "-o", "x.npy"],
        ["rm", entry],
    ):
        assert "cannot name an entry" in cli.error(*arguments)


def test_inspect_counts_the_messages_of_a_file_and_reads_standard_input(cli):
    frame = cli.succeeds(cli.start("convert", "w.safetensors", "-"))
    Path("one.shmbuf").write_bytes(frame)
    Path("three.shmbuf").write_bytes(3 * frame)
    one, three = (cli.json("inspect", name, "--stats") for name in ("one.shmbuf", "three.shmbuf"))
    assert (one.get("messages"), three["messages"]) == (None, 3)
    assert (three["ratio"], three["tensors"]) == (one["ratio"], one["tensors"])
    assert "several" in cli.error("inspect", "three.shmbuf", "-o", "part.shmbuf")

    with open("one.shmbuf", "rb") as file:
        assert cli.json("inspect", "-", "--stats", stdin=file)["tensors"] == one["tensors"]
    piped = cli.succeeds(cli.start("inspect", "-", stdin=subprocess.PIPE), frame)
    assert b"mask" in piped
    assert "not a pipe" in cli.error("inspect", "-", "--stats", stdin=subprocess.PIPE)


def test_the_timeout_covers_a_fifo_that_no_one_opens(cli, name):
    os.mkfifo("fifo")
    for arguments in (
        ["convert", "fifo", "out.shmbuf"],
        ["convert", "w.safetensors", "fifo"],
        ["send", name, "fifo"],
    ):
        assert "nothing for 0.02 s" in cli.error(*arguments, "--timeout", 0.02)


OPTIONS = [[], ["--dtype", "float16"], ["--dtype", "float32"], ["--format", "shmbuf"]]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("first", "second", "tensors", "cause"),
    [
        ("a.safetensors", "b.safetensors", {"v": np.ones(4, "f4")}, "another tensor, 'v'"),
        ("a.safetensors", "b.safetensors", {"w": np.zeros(4, "f4")}, "other values"),
        ("a.safetensors", "b.shmbuf", {"v": np.ones(4, "f2")}, "another tensor, 'v'"),
        ("a.npy", "b.npy", {"w": np.zeros(4, "f4")}, "other values"),
        ("a.npy", "b.npy", {"w": np.zeros(3, "i8")}, "another shape"),
    ],
)
def test_a_second_input_is_not_taken_for_the_output(cli, first, second, tensors, cause, options):
    shmbuf.save(first, {"w": np.ones(4, "f4")})
    shmbuf.save(second, tensors)
    before = Path(second).read_bytes()
    complaint = cli.error("convert", first, second, *options)
    assert second in complaint and cause in complaint and "--force" in complaint
    assert cause in cli.error("inspect", "-o", second, first)
    assert Path(second).read_bytes() == before
    cli("convert", first, second, *options, "--force")
    assert [tensor.tolist() for tensor in shmbuf.load(second).values()] == [[1, 1, 1, 1]]


def test_an_earlier_result_is_replaced_without_a_flag(cli):
    os.symlink("w.safetensors", "link.safetensors")
    Path("again.shmbuf").write_text("no tensors")
    for arguments in [
        "w.safetensors w.shmbuf",
        "w.safetensors w.shmbuf --codec zstd",
        "w.shmbuf again.shmbuf --codec bf16",
        "w.shmbuf again.shmbuf --codec raw",
        "w.safetensors copy.safetensors",
        "w.safetensors copy.safetensors --dtype float32",
        "w.safetensors copy.safetensors --dtype bfloat16",
        "w.safetensors copy.safetensors --dtype float16",
        "w.safetensors link.safetensors --dtype float16",
    ]:
        cli("convert", *arguments.split())
        cli("convert", *arguments.split())
    assert load_file("copy.safetensors")["scalar"].dtype == np.float16


def test_put_does_not_take_the_first_of_two_files_for_the_name(cli):
    save_file(TENSORS, "x.safetensors")
    assert "NAME" in cli.error("put", "w.safetensors", "x.safetensors")
    cli("put", "w.safetensors", "x.safetensors", "--force")
    cli("put", "x.safetensors", "x.safetensors")


def test_every_dtype_is_completed_listed_and_kept(cli, interpreter):
    dtypes = cli("completion", "--", "convert", "--dtype", "").split()
    assert {"float8_e8m0fnu", "float4_e2m1fn_x2", "int4", "clongdouble"} < set(dtypes)
    owner = interpreter(f"""
        tensors = {{dtype: shmbuf.zeros(8, dtype) for dtype in {dtypes}}}
        shmbuf.save("all.shmbuf", tensors)
    """)
    cli("put", "all", "all.shmbuf")
    cli("get", "all", "-o", "back.shmbuf")
    assert Path("back.shmbuf").read_bytes() == Path("all.shmbuf").read_bytes()
    for target in ("all.shmbuf", "all", owner.pid):
        rows = {row["dtype"]: row for row in cli.json("inspect", target, "--stats")["tensors"]}
        assert rows.keys() == set(dtypes)
        assert all(
            row.get("max") == 0 or dtype in row["stats_error"] for dtype, row in rows.items()
        )
        assert "max" in rows["float8_e5m2"] and "max" not in rows["float8_e8m0fnu"]
        assert "no statistics for complex32" in cli("inspect", target, "--stats")
