"""The calls for files, streams and the named store. The formats themselves are tested in C."""

import errno
import gzip
import io
import os
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmbuf

WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(3, 4).T, "ids": np.arange(5)}


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize("extension", ["shmbuf", "safetensors"])
def test_tensors_and_meta_survive_loading_and_saving_again(tmp_path, extension):
    path = tmp_path / f"é.{extension}"
    shmbuf.save(path, WEIGHTS, meta={"format": "pt"})
    shmbuf.save(bytes(path), shmbuf.load(str(path)))
    loaded = shmbuf.load(path, dtype="bfloat16")
    assert as_lists(loaded) == as_lists(WEIGHTS)
    assert (loaded["w"].dtype, loaded["ids"].dtype) == ("bfloat16", "int64")
    assert b'"pt"' in loaded.meta


@pytest.mark.parametrize("mmap", [None, True, False])
def test_npy_files_agree_with_numpy(tmp_path, mmap):
    shmbuf.save(tmp_path / "ours", WEIGHTS["w"], format="npy")
    assert np.array_equal(np.load(tmp_path / "ours"), WEIGHTS["w"])
    np.save(tmp_path / "theirs.npy", WEIGHTS["ids"])
    shmbuf.load(tmp_path / "theirs.npy", mmap=mmap).tensor[:] = 9
    assert shmbuf.load(tmp_path / "theirs.npy", mmap=mmap).tensor.tolist() == list(range(5))


def test_a_converted_file_is_described_and_loads_encoded(tmp_path):
    source, target = tmp_path / "a.safetensors", tmp_path / "b.shmbuf"
    shmbuf.save(source, WEIGHTS)
    stats = shmbuf.convert(source, target, "fp16")
    info = shmbuf.describe(target)
    assert (stats.tensors, stats.bytes_written) == (2, info.size)
    assert (info.format, info.size) == ("shmbuf", target.stat().st_size)
    assert info.tensors["w"][:5] == ("float32", (4, 3), "fp16", True, 48)
    assert shmbuf.load(target, decode=False)["w"].codec == "fp16"


def test_bad_files_raise_what_python_would(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        shmbuf.load(tmp_path / "absent.npy")
    with pytest.raises(ValueError, match=r"\.txt"):
        shmbuf.save(tmp_path / "a.txt", WEIGHTS)
    shmbuf.save(tmp_path / "a.shmbuf", WEIGHTS)
    os.truncate(tmp_path / "a.shmbuf", 100)
    with pytest.raises(shmbuf.FormatError, match=r"a\.shmbuf"):
        shmbuf.load(tmp_path / "a.shmbuf")


def test_messages_follow_each_other_on_a_socket():
    big = np.arange(1 << 20)
    left, right = socket.socketpair()
    with left, right, ThreadPoolExecutor(1) as thread:
        with pytest.raises(TimeoutError):
            shmbuf.load(right, timeout=0.01)
        for tensors in (big, WEIGHTS):
            thread.submit(shmbuf.save, left, tensors, "lossless")
        thread.submit(left.close)
        assert np.array_equal(shmbuf.load(right).tensor, big)
        assert as_lists(shmbuf.load(right.fileno())) == as_lists(WEIGHTS)
        with pytest.raises(EOFError):
            shmbuf.load(right)
        with pytest.raises(BrokenPipeError):
            shmbuf.save(right, big)


def test_a_buffered_file_keeps_its_place():
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"before")
        shmbuf.save(file, WEIGHTS)
        file.write(b"after")
        file.seek(0)
        assert file.read(6) == b"before"
        assert as_lists(shmbuf.load(file)) == as_lists(WEIGHTS)
        assert file.read() == b"after"


def test_what_a_buffered_stream_has_read_ahead_is_not_lost(tmp_path):
    large = np.arange(3000)
    left, right = socket.socketpair()
    with left, right, right.makefile("rb") as stream:
        with pytest.raises(TimeoutError):
            shmbuf.load(stream, timeout=0)
        left.sendall(b"first\n")
        shmbuf.save(left, WEIGHTS)
        left.sendall(b"second\n")
        shmbuf.save(left, large)
        left.sendall(b"third\n")
        shmbuf.save(left, large)
        left.close()
        assert stream.readline() == b"first\n"
        assert as_lists(shmbuf.load(stream)) == as_lists(WEIGHTS)
        assert stream.readline() == b"second\n"
        assert np.array_equal(shmbuf.load(stream).tensor, large)
        assert stream.readline() == b"third\n"
        shmbuf.convert(stream, tmp_path / "x.npy")
        assert np.array_equal(np.load(tmp_path / "x.npy"), large)
        with right.makefile("r") as text, pytest.raises(TypeError, match="buffer"):
            shmbuf.load(text)


def test_a_npy_takes_the_tensor_of_a_message_but_refuses_a_meta_argument(tmp_path):
    source = tmp_path / "a.safetensors"
    shmbuf.save(source, WEIGHTS["ids"], meta={"format": "pt"})
    shmbuf.save(tmp_path / "saved.npy", shmbuf.load(source))
    shmbuf.convert(source, tmp_path / "converted.npy")
    left, right = socket.socketpair()
    with left, right:
        shmbuf.convert(source, left)
        left.close()
        shmbuf.convert(right, tmp_path / "streamed.npy")
    for name in ("saved", "converted", "streamed"):
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), WEIGHTS["ids"])
    for options in ({"file": tmp_path / "b.bin"}, {"file": tmp_path / "b", "format": "npy"}):
        with pytest.raises(ValueError, match="holds no meta"):
            shmbuf.save(tensors=WEIGHTS["ids"], meta="step 7", **options)
        assert not options["file"].exists()


def test_a_file_that_transforms_its_bytes_is_refused(tmp_path):
    with gzip.open(tmp_path / "a.gz", "wb") as compressed:
        for file in (compressed, io.BytesIO(), None):
            with pytest.raises(TypeError, match="plain file"):
                shmbuf.save(file, WEIGHTS)


def test_an_entry_outlives_its_process_and_its_readers_outlive_it(store, run_python):
    run_python("import shmbuf; shmbuf.put('a b', {'x': b'old'}, meta='v1')")
    old = shmbuf.open("a b")
    shmbuf.put("a b", WEIGHTS, "lossless", node="interleave")
    assert (bytes(old["x"]), old.meta) == (b"old", b"v1")
    assert as_lists(shmbuf.open("a b", verify=True)) == as_lists(WEIGHTS)
    [entry] = shmbuf.store_entries()
    assert entry.name == "a b" and 0 < entry.time <= time.time() + 1
    assert shmbuf.store_info().directory == str(store)
    shmbuf.remove("a b")
    for call in (shmbuf.open, shmbuf.remove):
        with pytest.raises(FileNotFoundError):
            call("a b")
    with pytest.raises(ValueError):
        shmbuf.put("../escape", WEIGHTS)


def test_a_write_to_an_opened_tensor_does_not_change_the_entry(store):
    shmbuf.put("zeros", np.zeros(1 << 18))
    np.from_dlpack(shmbuf.open("zeros").tensor)[:] = 1
    assert not shmbuf.open("zeros").tensor.numpy().any()


def test_an_open_file_gets_the_format_of_its_name(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        shmbuf.save(file, WEIGHTS["w"])
    assert np.array_equal(np.load(tmp_path / "x.npy"), WEIGHTS["w"])
    for name, expected in [("x.safetensors", "safetensors"), ("log.bin", "shmbuf")]:
        with open(tmp_path / name, "wb") as file:
            shmbuf.convert(tmp_path / "x.npy", file)
        assert shmbuf.describe(tmp_path / name).format == expected


def test_a_reader_that_has_gone_is_a_broken_pipe(tmp_path):
    shmbuf.save(tmp_path / "x.shmbuf", WEIGHTS)
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours:
        with pytest.raises(BrokenPipeError) as raised:
            shmbuf.save(ours, WEIGHTS)
        assert raised.value.errno == errno.EPIPE
        with pytest.raises(BrokenPipeError):
            shmbuf.convert(tmp_path / "x.shmbuf", ours)


def test_a_fifo_is_waited_for_as_any_stream_is(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with pytest.raises(TimeoutError, match="gave nothing"):
        shmbuf.load(fifo, timeout=0.01)
    with pytest.raises(TimeoutError, match="took nothing"):
        shmbuf.save(fifo, WEIGHTS, timeout=0.01)

    # A handler that raises nothing must not end the wait.
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    main = threading.get_ident()

    def write():
        for _ in range(3):
            time.sleep(0.01)
            signal.pthread_kill(main, signal.SIGUSR1)
        shmbuf.save(fifo, WEIGHTS, timeout=30)

    try:
        with ThreadPoolExecutor() as pool:
            writing = pool.submit(write)
            assert as_lists(shmbuf.load(fifo)) == as_lists(WEIGHTS)
            writing.result()
    finally:
        signal.signal(signal.SIGUSR1, before)
