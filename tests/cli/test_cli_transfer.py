"""demo, send and recv."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import shmbuf


def gradients(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {
        "weight": random.standard_normal((700, 513)).astype(dtype),
        "bias": random.standard_normal(33).astype(dtype),
        "scalar": np.array(seed + 0.5, dtype),
        "empty": np.zeros((0, 3), dtype),
        "steps": np.arange(5, dtype=np.int32) * 4 * seed,
        "mask": np.array([True, False]),
        "pixels": np.array([255, 0], np.uint8),
    }


def write_gradients(count, dtype=np.float32):
    inputs = [gradients(seed, dtype) for seed in range(count)]
    for index, tensors in enumerate(inputs):
        save_file(tensors, f"g{index}.safetensors", metadata={"format": "pt"})
    return inputs, [f"g{index}.safetensors" for index in range(count)]


def assert_is_mean(result, inputs, relative_error):
    assert result.keys() == inputs[0].keys()
    for key, got in result.items():
        exact = sum(each[key].astype(np.float64) for each in inputs) / len(inputs)
        magnitude = sum(np.abs(each[key].astype(np.float64)) for each in inputs) / len(inputs)
        assert (got.dtype, got.shape) == (inputs[0][key].dtype, exact.shape)
        assert np.all(np.abs(got - exact) <= relative_error * magnitude), key


def run_job(cli, name, files, sending=(), receiving=(), env=None):
    options = ["--count", len(files), "--reduce", "mean", "-o", "mean.safetensors", *receiving]
    started = [cli.start("send", name, file, *sending, env=env) for file in files]
    for process in [*started, cli.start("recv", name, *options, env=env)]:
        cli.succeeds(process)
    return load_file("mean.safetensors")


def test_demo_verifies_its_result_and_names_the_paths(cli):
    output = cli("demo", "--producers", 2, "--count", 2, env={"SHMBUF_WAIT": "poll"})
    assert "2 producer processes sent 4 messages" in output
    assert "verified" in output and "(50%)" in output and "waits use poll" in output


@pytest.mark.parametrize(
    ("dtype", "codec", "error"),
    [
        (np.float32, "bf16", 2**-8 + 1e-6),
        (np.float32, "raw", 1e-6),
        (np.float32, "lossless", 1e-6),
        (np.float16, "zstd", 2**-10),
        (np.float64, "raw", 1e-15),
    ],
)
def test_mean_of_four_senders_agrees_with_float64(cli, name, dtype, codec, error):
    inputs, files = write_gradients(4, dtype)
    assert_is_mean(run_job(cli, name, files, ["--codec", codec]), inputs, error)
    with safe_open("mean.safetensors", "np") as saved:
        assert saved.metadata() == {"format": "pt"}


@pytest.mark.slow
def test_mean_of_real_gradients_agrees_with_float64(cli, name):
    folder = Path(os.environ.get("SHMBUF_BENCH_DATA", "/absent"))
    files = [folder / f"g{index}.safetensors" for index in range(4)]
    if not files[-1].exists():
        pytest.skip("set SHMBUF_BENCH_DATA to the folder that tools/bench/real_data.py filled")
    for key, got in run_job(cli, name, files, ["--codec", "bf16"]).items():
        inputs = [{key: safe_open(file, "np").get_tensor(key)} for file in files]
        assert_is_mean({key: got}, inputs, 2**-8 + 1e-6)


@pytest.mark.parametrize("codec", ["raw", "int8", "threshold:0.5", "lossless"])
def test_the_result_does_not_depend_on_when_messages_come(cli, name, codec):
    _, files = write_gradients(3)
    files *= 4
    options = ["--count", len(files), "--reduce", "mean", "-o"]

    receiver = cli.listen(name, *options, "together.safetensors")
    cli.stop(receiver.pid)
    cli("send", name, *files, "--codec", codec)
    receiver.send_signal(signal.SIGCONT)
    cli.succeeds(receiver)

    receiver = cli.start("recv", name, *options, "singly.safetensors")
    for file in files:
        cli("send", name, file, "--codec", codec, "--wait")
    cli.succeeds(receiver)
    assert Path("together.safetensors").read_bytes() == Path("singly.safetensors").read_bytes()


def test_reduce_gives_memory_back_although_another_sender_is_silent(cli, name):
    receiver = cli.start("recv", name, "--senders", 2, "--reduce", "sum", "-o", "sum.npy")
    pool = shmbuf.Pool(budget=4 << 20)
    with shmbuf.connect(name), shmbuf.connect(name, pool=pool) as channel:
        for _ in range(3):
            channel.send({"x": np.ones(1 << 20, np.float32)})
            cli.until(lambda: pool.stats().live == 0)
    cli.succeeds(receiver)
    assert np.array_equal(np.load("sum.npy"), np.full(1 << 20, 3, np.float32))


def test_tensors_are_matched_by_name_and_may_be_views(cli, name):
    receiver = cli.start("recv", name, "--senders", 1, "--reduce", "sum", "-o", "sum.safetensors")
    a, b = np.arange(600_000.0).reshape(1000, 600), np.ones(2)
    with shmbuf.connect(name) as channel:
        channel.send({"a": a, "b": b})
        channel.send({"b": b, "a": shmbuf.asarray(a.T).copy().T})
    cli.succeeds(receiver)
    result = load_file("sum.safetensors")
    assert np.array_equal(result["a"], 2 * a) and np.array_equal(result["b"], 2 * b)


@pytest.mark.parametrize(
    ("given", "asked"), [(np.int8(100), "int64"), (np.float16(60000), "float32")]
)
def test_dtype_widens_a_sum_before_it_can_overflow(cli, name, given, asked):
    np.save("x.npy", np.full(3, given))
    receiver = cli.start(
        "recv", name, "--senders", 1, "--reduce", "sum", "--dtype", asked, "-o", "sum.npy"
    )
    cli("send", name, "x.npy", "x.npy", "x.npy")
    cli.succeeds(receiver)
    assert np.load("sum.npy").dtype == asked and np.all(np.load("sum.npy") == 3 * float(given))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"a": np.ones(4), "b": np.ones(1)}, "extra tensor 'b'"),
        ({}, "lacks the tensor 'a'"),
        ({"a": np.ones((2, 2))}, "shape of tensor 'a' is (2, 2), not (4"),
        ({"a": np.ones(4, np.float32)}, "dtype of tensor 'a' is float32, not float64"),
    ],
)
def test_messages_that_disagree_leave_the_old_output(cli, name, second, cause):
    save_file({"a": np.ones(4)}, "first.safetensors")
    save_file(second, "second.safetensors")
    Path("out.shmbuf").write_text("old")
    receiver = cli.start("recv", name, "--count", 2, "--reduce", "sum", "-o", "out.shmbuf")
    cli("send", name, "first.safetensors", "second.safetensors")
    assert cause in cli.fails(receiver)
    assert len(os.listdir()) == 3 and Path("out.shmbuf").read_text() == "old"


def test_a_stream_of_messages_passes_through_recv_and_send(cli, name):
    inputs, files = write_gradients(3)
    first = cli.start("recv", name, "-o", "-")
    relay = cli.start("send", name + "b", "-", stdin=first.stdout)
    last = cli.start("recv", name + "b", "--numbered", "-o", "out.safetensors")
    cli("send", name, *files, "--codec", "zstd")
    for process in (relay, last, first):
        cli.succeeds(process)
    assert sorted(map(str, Path().glob("out*"))) == [f"out.{i}.safetensors" for i in range(3)]
    for index, tensors in enumerate(inputs):
        assert_is_mean(load_file(f"out.{index}.safetensors"), [tensors], 0)


def test_a_second_message_for_a_file_of_one_is_not_dropped_in_silence(cli, name):
    receiver = cli.start("recv", name, "-o", "out.npy")
    with shmbuf.connect(name) as channel:
        channel.send(np.arange(2))
        channel.send(np.arange(3))
    assert "second message" in cli.fails(receiver)
    assert np.load("out.npy").tolist() == [0, 1]


@pytest.mark.parametrize("codec", ["raw", "bf16", "int8", "bitmap:0.5", "threshold:2", "zstd"])
def test_a_result_that_is_written_in_pieces_is_the_librarys(cli, name, codec):
    random = np.random.default_rng(5)
    inputs = [shmbuf.encode(random.standard_normal((1025, 1031), np.float32), codec) for _ in "ab"]
    receiver = cli.start("recv", name, "--count", 2, "--reduce", "mean", "-o", "out.npy")
    with shmbuf.connect(name) as channel:
        for tensor in inputs:
            channel.send(tensor, keep=True)
        cli.succeeds(receiver)
    assert np.array_equal(np.load("out.npy"), shmbuf.accumulate(inputs, op="mean").numpy())


def test_without_an_output_recv_describes_what_comes(cli, name):
    np.save("x.npy", np.ones(1024, np.float32))
    for options, expected in [([], b"4 KiB sent as 2 KiB"), (["--reduce", "sum"], b"float32")]:
        receiver = cli.start("recv", name, "--count", 1, *options)
        cli("send", name, "x.npy", "--codec", "fp16")
        assert expected in cli.succeeds(receiver)


def test_a_bad_last_file_sends_nothing(cli, name):
    _, files = write_gradients(2)
    os.truncate(files[1], 1000)
    Path("junk.npy").write_text("this is no array of any kind")
    with shmbuf.listen(name) as channel:
        for bad, cause in [
            (files[1], "cut short"),
            ("junk.npy", "not a .shmbuf"),
            ("absent.npy", "No such file"),
            (".", "directory"),
        ]:
            complaint = cli.error("send", name, files[0], bad)
            assert bad in complaint and cause in complaint
        assert channel.peers() == []


def test_a_sender_that_fails_halfway_does_not_pass_for_finished(cli, name):
    _, files = write_gradients(1)
    cli("convert", files[0], "damaged.shmbuf")
    damaged = bytearray(Path("damaged.shmbuf").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    Path("damaged.shmbuf").write_bytes(damaged)
    receiver = cli.start("recv", name, "--senders", 1, "--reduce", "mean", "-o", "out.shmbuf")
    assert "damaged.shmbuf" in cli.error("send", name, files[0], "damaged.shmbuf")
    assert "aborted" in cli.fails(receiver)
    assert not Path("out.shmbuf").exists()


def test_a_death_ends_the_wait_and_names_the_peer(cli, name, interpreter):
    receiver = cli.start("recv", name, "--count", 2, "--reduce", "sum", "-o", "out.npy")
    sender = interpreter(f"channel = shmbuf.connect({name!r}); channel.send(shmbuf.zeros(3))")
    sender.kill()
    complaint = cli.fails(receiver)
    assert f"pid {sender.pid}" in complaint and "1 of 2 messages" in complaint
    assert os.listdir() == []


def test_messages_of_killed_senders_still_count(cli, name, interpreter):
    receiver = cli.listen(name, "--count", 3, "--reduce", "sum", "-o", "out.npy")
    cli.stop(receiver.pid)
    for _ in range(3):
        interpreter(f"""
            channel = shmbuf.connect({name!r})
            ones = shmbuf.empty(3)
            ones[...] = 1
            channel.send(ones)
        """).kill()
    receiver.send_signal(signal.SIGCONT)
    cli.succeeds(receiver)
    assert np.load("out.npy").tolist() == [3, 3, 3]


def test_keep_going_outlasts_a_death(cli, name, interpreter):
    np.save("x.npy", np.arange(3))
    receiver = cli.start("recv", name, "--keep-going", "--count", 1, "-o", "out.npy")
    interpreter(f"channel = shmbuf.connect({name!r})").kill()
    assert b"died; going on" in receiver.stderr.readline()
    cli("send", name, "x.npy")
    cli.succeeds(receiver)
    assert np.load("out.npy").tolist() == [0, 1, 2]


def test_wait_reports_messages_that_the_listener_left(cli, name):
    np.save("x.npy", np.arange(3))
    with shmbuf.listen(name) as channel:
        sender = cli.start("send", name, "x.npy", "x.npy", "--wait")
        channel.recv()
        cli.await_channel(sender.pid, waits_for="room")
    assert "1 message not taken" in cli.fails(sender)


def test_timeouts_say_what_was_missing(cli, name):
    np.save("x.npy", np.arange(3))
    assert "no one is listening" in cli.error("send", name, "x.npy", "--timeout", 0.01)
    complaint = cli.error("recv", name, "-n", 2, "-t", 0.01, "--reduce", "sum", "-o", "out.npy")
    assert "timed out" in complaint and "0 of 2 messages" in complaint
    assert os.listdir() == ["x.npy"]


def test_a_name_in_use_is_refused(cli, name):
    with shmbuf.listen(name):
        assert "in use" in cli.error("recv", name, "-o", "out.npy")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["-o", "absent/out.npy"], 1, "No such file"),
        (["-o", "out.txt"], 1, "extension"),
        (["-o", "out.npy", "--codec", "bf16"], 1, "cannot hold the codec"),
        (["-o", "out.npy", "--count", 2], 2, "holds one message"),
        (["--dtype", "int8"], 2, "needs -o"),
        (["--reduce", "mean", "-o", "out.npy"], 2, "--count N or --senders N"),
        (["--reduce", "sum", "-n", 1, "--dtype", "int4", "-o", "out.shmbuf"], 2, "int4"),
    ],
)
def test_a_wrong_output_is_refused_before_listening(cli, name, options, status, cause):
    assert cause in cli.error("recv", name, *options, status=status)
    assert os.listdir() == []


def test_an_interrupt_leaves_no_file_and_no_socket(cli):
    receiver = cli.listen("./socket", "-o", "out.shmbuf")
    assert os.listdir() == ["socket"]
    receiver.terminate()
    assert receiver.wait(60) == -signal.SIGTERM
    assert os.listdir() == []


def test_device_without_a_gpu_is_refused(cli, name):
    np.save("x.npy", np.arange(3))
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for arguments in (["recv", name, "-o", "out.npy"], ["send", name, "x.npy"], ["demo"]):
        complaint = cli.error(*arguments, "--device", 0, env=hidden, stdout=subprocess.DEVNULL)
        assert "no GPU" in complaint or "no CUDA support" in complaint
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize(
    ("sending", "receiving"),
    [([], ["--device", 0]), (["--device", 0], []), (["--device", "cuda:0"], ["--device", 0])],
)
def test_a_gpu_gives_the_same_bits(cli, name, gpu_env, sending, receiving):
    files = ["a.safetensors", "b.safetensors"]
    for seed, file in enumerate(files):
        save_file(gradients(seed) | {"weight": gradients(seed)["weight"][:9]}, file)
    expected = run_job(cli, name, files, ["--codec", "bf16"])
    expected = {key: value.copy() for key, value in expected.items()}
    got = run_job(cli, name, files, ["--codec", "bf16", *sending], receiving, env=gpu_env)
    assert_is_mean(got, [expected], 0)


def test_a_file_of_several_messages_is_sent_as_so_many(cli, name):
    with open("log.shmbuf", "wb") as log:
        for value in (1.0, 2.0, 6.0):
            shmbuf.save(log, np.full(3, value))
    receiver = cli.start("recv", name, "--senders", 1, "--reduce", "mean", "-o", "mean.npy")
    cli("send", name, "log.shmbuf")
    cli.succeeds(receiver)
    assert np.load("mean.npy").tolist() == [3, 3, 3]


def test_senders_waits_for_one_that_is_late(cli, name):
    reducer = cli.start("recv", name, "--senders", 2, "--reduce", "mean", "-o", "mean.npy")
    saver = cli.start("recv", name + "b", "--senders", 2, "--numbered", "-o", "out.npy")
    for value in (1.0, 3.0):
        np.save("x.npy", np.full(2, value))
        cli("send", name, "x.npy", "--wait")
        cli("send", name + "b", "x.npy", "--wait")
    cli.succeeds(reducer)
    cli.succeeds(saver)
    assert np.load("mean.npy").tolist() == [2, 2] and np.load("out.1.npy").tolist() == [3, 3]


@pytest.mark.parametrize(
    ("options", "cause", "written"),
    [
        ("--count 2 --reduce sum -o out.npy", "more than 2 messages", []),
        ("--count 2 --senders 3 --reduce sum -o out.npy", "more than 2 messages", []),
        ("--count 4 --senders 3 --reduce sum -o out.npy", "3 of 4 messages", []),
        ("--senders 2 --reduce mean -o out.npy", "more than 2 senders", []),
        ("--count 2", "more than 2 messages", []),
        ("--count 1 -o out.npy", "more than 1 message", ["out.npy"]),
        ("--count 2 -o out.shmbuf", "more than 2 messages", ["out.shmbuf"]),
        ("--count 2 --numbered -o out.npy", "more than 2 messages", ["out.0.npy", "out.1.npy"]),
    ],
)
def test_no_message_is_left_out_in_silence(cli, name, options, cause, written):
    receiver = cli.listen(name, *options.split())
    cli.stop(receiver.pid)
    for _ in range(3):
        with shmbuf.connect(name) as channel:
            channel.send(np.ones(2))
    receiver.send_signal(signal.SIGCONT)
    assert cause in cli.fails(receiver)
    assert sorted(os.listdir()) == written


def test_an_interrupted_sender_aborts(cli, name):
    np.save("x.npy", np.arange(3))
    with shmbuf.listen(name) as channel:
        sender = cli.start("send", name, "x.npy", "-", stdin=subprocess.PIPE)
        channel.recv()
        sender.terminate()
        with pytest.raises(shmbuf.PeerDied, match="aborted"):
            channel.recv()
    assert sender.wait(60) == -signal.SIGTERM


def reduce_rows(cli, name, rows, dtype, options):
    """Starts `recv`, and sends each row. Nine or more take two passes, since eight are held."""
    receiver = cli.start("recv", name, "-n", len(rows), "-o", "out.shmbuf", *options.split())
    with shmbuf.connect(name) as channel:
        for row in rows:
            narrow = dtype in ("bfloat16", "float8_e4m3fn")  # which NumPy lacks
            channel.send(shmbuf.cast(np.array(row), dtype) if narrow else np.array(row, dtype))
    return receiver


INTEGERS = [np.iinfo(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
INF, NAN, TOP = np.inf, np.nan, 2**63 - 1


@pytest.mark.parametrize(
    ("rows", "dtype", "options"),
    [
        *(([info.max, 1], info.dtype, "") for info in INTEGERS),
        ([-128, -1], "i1", ""),
        ([TOP] * 9, "i8", ""),
        ([True, True], "?", ""),
        ([1, 1], "i4", "--dtype bool"),
        ([100, 100], "i4", "--dtype int8"),
        ([1, -2], "i4", "--dtype uint32"),
        ([40000, 40000], "i4", "--dtype float16"),
        ([40000, 40000], "f2", ""),
        ([[INF, 40000], [1, 40000]], "f2", ""),
        ([[NAN, -40000], [1, -40000]], "f2", ""),
        ([256, 256], "float8_e4m3fn", ""),
        ([3e38, 3e38], "bfloat16", ""),
        ([3e38, 3e38], "f4", ""),
        ([3e38, 3e38, *[0] * 7, 1], "f4", ""),
        ([1e308, 1e308], "f8", ""),
        ([3e38, 3e38], "f8", "--dtype float32"),
        ([200, 200], "f4", "--dtype uint8"),
        ([NAN, 1], "f4", "--dtype int32"),
    ],
)
def test_a_sum_that_does_not_fit_is_refused(cli, name, rows, dtype, options):
    complaint = cli.fails(reduce_rows(cli, name, rows, dtype, f"--reduce sum {options}"))
    assert "does not fit" in complaint and "--dtype" in complaint
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("rows", "dtype", "options", "expected"),
    [
        ([200, 55], "u1", "sum", 255),
        ([200, 200], "u1", "mean", 200),
        ([[True, False], [False, False]], "?", "sum", [1, 0]),
        ([True, True], "?", "sum --dtype int32", 2),
        ([TOP] * 9, "i8", "mean", TOP),
        ([*[TOP] * 8, *[-TOP] * 8, 5], "i8", "sum", 5),
        ([2**62] * 9, "i8", "sum --dtype float64", 9 * 2.0**62),
        ([65000, 504], "f2", "sum", 65504),
        ([60000, 60000], "f2", "mean", 60000),
        ([40000, 40000], "f2", "sum --dtype int32", 80000),
        ([-100, -28], "f4", "sum --dtype int8", -128),
        ([[INF, NAN, 1], *[[1, 1, 1]] * 9], "f2", "sum", [INF, NAN, 10]),
    ],
)
def test_a_result_that_fits_is_exact(cli, name, rows, dtype, options, expected):
    cli.succeeds(reduce_rows(cli, name, rows, dtype, f"--reduce {options}"))
    [result] = shmbuf.load("out.shmbuf").values()
    np.testing.assert_equal(result.numpy().tolist(), expected)


@pytest.mark.parametrize("size", [1 << 16, 1])
@pytest.mark.parametrize("file", ["x.npy", "x.shmbuf"])
def test_a_file_that_is_rewritten_under_a_sender_is_sent_old_or_new(cli, name, file, size):
    shmbuf.save(file, np.zeros(1 << 16))
    shmbuf.save("new" + file, np.ones(size))
    sender = cli.start("send", name, file)
    cli.await_channel(sender.pid, waits_for="peers")
    with open("new" + file, "rb") as new, open(file, "wb") as old:
        old.write(new.read())
    with shmbuf.listen(name) as channel:
        assert channel.recv(30).tensor.tolist() in ([0] * (1 << 16), [1] * size)
    cli.succeeds(sender)


@pytest.mark.parametrize("codec", ["bf16", "int8", "threshold:1", "lossless", "raw"])
def test_a_file_is_encoded_as_if_it_had_been_loaded_whole(cli, name, codec):
    values = np.random.default_rng(0).standard_normal((3, 700_001), np.float32)
    np.save("fortran.npy", np.asfortranarray(values))
    shmbuf.save("pieces.shmbuf", {"w": values, "ids": np.arange(3), "b": values[0, :9]}, "fp16")
    shmbuf.save("plain.safetensors", {"w": values.astype(np.float64)})
    files = ["fortran.npy", "pieces.shmbuf", "plain.safetensors"]
    with shmbuf.listen(name) as channel:
        sender = cli.start("send", name, *files, "--codec", codec, "--dtype", "float32")
        for file in files:
            got = channel.recv(60, decode=False)
            for key, tensor in shmbuf.load(file, dtype="float32").items():
                if codec == "lossless" or (key != "ids" and codec != "raw"):
                    tensor = shmbuf.encode(tensor, codec)
                assert (got[key].codec, got[key].shape) == (tensor.codec, tensor.shape)
                assert bytes(got[key].payload) == bytes(tensor.payload)
    cli.succeeds(sender)


def test_a_cast_that_cannot_be_made_is_refused_before_connecting(cli, name):
    np.save("x.npy", np.zeros(4, np.complex64))
    assert "cannot be cast" in cli.error("send", name, "x.npy", "--dtype", "float32")


@pytest.mark.parametrize("options", [[], ["--numbered"], ["--reduce", "sum"]])
def test_a_npy_takes_the_tensor_of_a_message_with_meta(cli, name, options):
    shmbuf.save("x.safetensors", {"w": np.arange(5)}, meta={"format": "pt"})
    receiver = cli.listen(name, "--count", 1, "-o", "y.npy", *options)
    cli("send", name, "x.safetensors")
    assert b"holds no meta" in receiver.communicate(timeout=60)[1] and not receiver.returncode
    assert np.load("y.0.npy" if "--numbered" in options else "y.npy").tolist() == list(range(5))


def test_recv_taps_a_broadcast_and_leaves_it_running(cli, name):
    with shmbuf.listen(name) as publisher, shmbuf.connect(name) as subscriber:
        tap = cli.start("recv", name, "--connect", "--count", 1, "-o", "x.npy")
        publisher.wait_peers(2, timeout=60)
        for step in range(2):
            publisher.send(np.full(3, step))
        cli.succeeds(tap)
        publisher.send(np.full(3, 2))
        assert [subscriber.recv(timeout=60).tensor.tolist()[0] for _ in range(3)] == [0, 1, 2]
        assert np.load("x.npy").tolist() == [0, 0, 0]


def test_a_tap_ends_with_the_stream(cli, name):
    tap = cli.start("recv", name, "--connect")
    with shmbuf.listen(name) as publisher:
        for _ in range(2):
            publisher.send(np.ones(3), timeout=60)
    assert cli.succeeds(tap).count(b"message ") == 2
    assert "--senders" in cli.error("recv", name, "--connect", "--senders", 1, status=2)


def test_a_tap_takes_no_job_from_a_work_queue(cli, name):
    with shmbuf.listen(name, mode="share"):
        assert "from its workers" in cli.error("recv", name, "--connect")
    with shmbuf.listen("./jobs", mode="share"):
        assert "from its workers" in cli.error("recv", "../work/jobs", "--connect")


def test_a_tap_refuses_a_work_queue_that_starts_after_it(cli, name):
    assert "no one is listening" in cli.error("recv", name, "--connect", "--timeout", 0.01)
    tap = cli.start("recv", name, "--connect")
    time.sleep(0.3)
    with shmbuf.listen(name, mode="share"):
        assert "from its workers" in cli.fails(tap)


@pytest.mark.parametrize(
    "source", ["files", "one file", "stream", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_send_waits_at_the_budget(cli, name, source, request):
    """Each message has two tensors, so that the pool also fills in the middle of one."""
    env, options, files = {"SHMBUF_BUDGET": "8M"}, ["--codec", "bf16"], []
    for step in range(8):
        files.append(f"{step}.shmbuf")
        shmbuf.save(files[-1], {key: np.full(600_000, step, np.float32) for key in "ab"})
    with open("all.shmbuf", "wb") as joined:
        for file in files:
            with open(file, "rb") as part:
                joined.write(part.read())
    gpu = request.getfixturevalue("gpu_env") if source == "gpu" else {}
    options += ["--device", 0] if gpu else []
    files = {"one file": ["all.shmbuf"], "stream": ["-"]}.get(source, files)

    def send(*more):
        with open("all.shmbuf", "rb") as stream:
            return cli.start("send", name, *files, *options, *more, env=env | gpu, stdin=stream)

    receiver = cli.listen(name, "--senders", 1, "--numbered", "-o", "x.safetensors", env=gpu)
    cli.stop(receiver.pid)
    assert "waiting for memory" in cli.fails(send("--timeout", 0.2))
    receiver.kill()
    receiver.wait()

    receiver = cli.listen(name, "--senders", 1, "--numbered", "-o", "x.safetensors", env=gpu)
    cli.stop(receiver.pid)
    sender = send()
    cli.until(lambda: cli.json("ls", "--pid", sender.pid)["totals"]["live"] >= 4_800_000)
    os.kill(receiver.pid, signal.SIGCONT)
    cli.succeeds(sender)
    cli.succeeds(receiver)
    for step in range(8):
        loaded = shmbuf.load(f"x.{step}.safetensors")
        assert all((np.asarray(loaded[key]) == step).all() for key in "ab")
