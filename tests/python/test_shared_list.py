"""shmbuf.SharedList."""

import collections.abc
import copy
import gc
import multiprocessing
import operator
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import shmbuf

ITEMS = [{"id": 0, "boxes": [[1.5, 2.0]]}, None, "text", b"\0" * 5000, (1, 2), frozenset([3]), 7]
LARGE = 1 << 18


def tables(pid="self"):
    """The inodes of the record tables that a process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [int(line.split()[4]) for line in lines if "shmbuf-records" in line]


@pytest.fixture(autouse=True)
def _nothing_is_left():
    gc.collect()
    before = tables()
    yield
    gc.collect()
    assert tables() == before


def never():
    raise AssertionError("the iterable was read")
    yield


def test_it_reads_as_the_list_does():
    shared = shmbuf.SharedList(iter(ITEMS))
    assert isinstance(shared, collections.abc.Sequence)
    assert len(shared) == len(ITEMS)
    assert list(shared) == ITEMS == shared
    assert shared != ITEMS[:-1]
    assert list(reversed(shared)) == ITEMS[::-1]
    assert [shared[i] for i in range(-7, 7)] == ITEMS * 2
    assert shared[np.int64(2)] == "text"
    assert ("text" in shared, shared.index(7), shared.count(None)) == (True, 6, 1)
    assert random.choice(shared) in ITEMS
    for part in (slice(2, 5), slice(None, None, -2), slice(9, 99), slice(-3, None)):
        assert list(shared[part]) == ITEMS[part]
        assert shared[part][1:] == ITEMS[part][1:]
    assert repr(shared[:2]) == "<shmbuf.SharedList of 2 items>"
    assert 5000 < shared.nbytes < 6000


def test_an_empty_list():
    shared = shmbuf.SharedList([])
    assert (len(shared), bool(shared), list(shared), list(shared[:])) == (0, False, [], [])
    with pytest.raises(IndexError):
        shared[0]


def test_bad_arguments_are_named():
    shared = shmbuf.SharedList(ITEMS)
    for index in (7, -8, 2**70):
        with pytest.raises(IndexError, match="out of range for 7 items"):
            shared[index]
    with pytest.raises(TypeError, match="integers or slices, not str"):
        shared["id"]
    with pytest.raises(TypeError, match="assignment"):
        shared[0] = 1
    with pytest.raises(TypeError, match="not iterable"):
        shmbuf.SharedList(5)
    with pytest.raises(TypeError, match="name must be a str"):
        shmbuf.SharedList([], name=5)
    with pytest.raises(ValueError, match="empty"):
        shmbuf.SharedList([], name="")
    with pytest.raises(TypeError, match="pickle") as caught:
        shmbuf.SharedList([1, threading.Lock()])
    assert "item 1" in caught.value.__notes__[0]


def test_it_is_built_as_a_stream():
    def items():
        reused = np.zeros(LARGE, np.uint8)
        for number in range(5):
            reused[:] = number
            yield reused

    assert [array[-1] for array in shmbuf.SharedList(items())] == [0, 1, 2, 3, 4]


def test_a_generator_that_raises_frees_the_memory_and_the_name(name):
    def items():
        yield 1
        raise KeyError("mine")

    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(KeyError, match="mine") as caught:
        shmbuf.SharedList(items(), name)
    assert os.listdir("/proc/self/fd") == descriptors
    assert caught.traceback  # it is still held, and holds nothing
    assert shmbuf.SharedList([2], name, timeout=0) == [2]


def test_past_the_budget_is_a_memory_error(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "1M")
    with pytest.raises(MemoryError, match="budget"):
        shmbuf.SharedList(bytes(1000) for _ in range(2000))


@pytest.mark.parametrize("size", [0, 12, LARGE])
def test_arrays_arrive_whole_and_a_write_stays_private(size):
    flat = np.arange(size, dtype=np.float64)
    arrays = [flat, flat.reshape(4, -1).T if size else flat, flat[::2], flat.astype(">i2")]
    arrays += [flat.astype("M8[s]"), flat[:12].astype(object)]
    shared = shmbuf.SharedList([arrays, "neighbour"])
    first = shared[0]
    for got, want in zip(first, pickle.loads(pickle.dumps(arrays, 5)), strict=True):
        assert (got.dtype, got.strides, got.flags.aligned) == (want.dtype, want.strides, True)
        assert np.array_equal(got, want)
        got[...] = 0
    assert all(map(np.array_equal, shared[0], arrays))
    assert shared[1] == "neighbour"


def test_a_large_array_is_a_view_that_outlives_the_list():
    array = shmbuf.SharedList([np.arange(LARGE)])[0]
    assert len(tables()) > 1
    assert array.ctypes.data % 64 == 0
    assert np.array_equal(array, np.arange(LARGE))


def test_more_arrays_can_be_kept_than_a_process_has_mappings():
    shared = shmbuf.SharedList([np.full(LARGE, 9, np.uint8)])
    kept = [shared[0] for _ in range(16400)]
    assert len(tables()) < 16400
    assert kept[0][-1] == kept[-1][-1] == 9


def describe(shared):
    return list(shared), set(tables())


def report(shared, pipe):
    pipe.send(describe(shared))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_and_pools_get_the_same_memory(method):
    context = multiprocessing.get_context(method)
    reader, writer = context.Pipe(duplex=False)
    with context.Pool(1) as pool:
        shared = shmbuf.SharedList(ITEMS)
        inodes = set(tables())
        assert pool.apply(describe, (shared[1:],)) == (ITEMS[1:], inodes)
        child = context.Process(target=report, args=(shared, writer))
        child.start()
        writer.close()
        assert reader.recv() == (ITEMS, inodes)
        child.join()
        assert pool.starmap(operator.getitem, [(shared, i) for i in range(7)], 1) == ITEMS
        assert pool.apply(shmbuf.SharedList, (ITEMS,)) == ITEMS


def test_a_list_whose_sender_has_ended_fails_when_it_is_read():
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    sender = context.Process(target=lambda: writer.send(shmbuf.SharedList(ITEMS)))
    sender.start()
    sender.join()
    shared = reader.recv()
    for read in (list, lambda lost: lost[0], lambda lost: lost[1:][0]):
        with pytest.raises(shmbuf.PeerDied, match=f"pid {sender.pid} ended"):
            read(shared)


def test_a_plain_pickle_holds_the_items_and_a_copy_does_not():
    shared = shmbuf.SharedList(ITEMS)[1:]
    before = tables()
    copies = [copy.copy(shared), copy.deepcopy(shared)]
    assert copies == [ITEMS[1:]] * 2
    assert tables() == before
    pickled = pickle.dumps(shared)
    del shared, copies
    assert pickle.loads(pickled) == ITEMS[1:]


RANK = """
    import sys, shmbuf

    def items():
        print("building", flush=True)
        yield sys.argv[2]
        input()

    print("starting", flush=True)
    shared = shmbuf.SharedList(items(), sys.argv[1])
    print(shared[0], flush=True)
    assert "numpy" not in sys.modules and "torch" not in sys.modules
    input()
"""


def start_rank(start_python, name, value, *lines):
    rank = start_python(RANK, name, value)
    for line in ("starting", *lines):
        assert rank.stdout.readline() == line + "\n"
    return rank


def proceed(rank):
    print(file=rank.stdin, flush=True)


def test_a_name_outlives_its_builder_and_goes_with_its_last_holder(start_python, name):
    builder = start_rank(start_python, name, "first", "building")
    waiter = start_rank(start_python, name, "second")
    with pytest.raises(TimeoutError, match=f"pid {builder.pid} is still building"):
        shmbuf.SharedList(never(), name, timeout=0.01)
    proceed(builder)
    assert builder.stdout.readline() == waiter.stdout.readline() == "first\n"
    builder.kill()
    builder.wait()
    assert shmbuf.SharedList(never(), name) == ["first"]
    waiter.kill()
    waiter.wait()
    assert shmbuf.SharedList(["new"], name) == ["new"]


def test_a_waiter_takes_over_from_a_killed_builder(start_python, name):
    builder = start_rank(start_python, name, "first", "building")
    waiter = start_rank(start_python, name, "second")
    builder.kill()
    assert waiter.stdout.readline() == "building\n"
    proceed(waiter)
    assert shmbuf.SharedList(never(), name) == ["second"]


def test_ctrl_c_ends_the_wait(start_python, name):
    start_rank(start_python, name, "first", "building")
    waiter = start_rank(start_python, name, "second")
    waiter.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiter.stderr.read()


def test_threads_share_a_name(name):
    built, lists = [], []

    def items():
        built.append(1)
        yield from range(1000)

    threads = [
        threading.Thread(target=lambda: lists.append(shmbuf.SharedList(items(), name)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (built, [one[-1] for one in lists]) == ([1], [999] * 4)
