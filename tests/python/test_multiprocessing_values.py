"""What arrives through the queues, pipes and pools of shmbuf.multiprocessing."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import pickle
import queue
import socket
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import shmbuf.multiprocessing as mp
from pool_tasks import MIB, echo, fill, is_shared, relay, wait_for_file
from waiting import wait_until

import shmbuf

FORK = mp.get_context("fork")


def start(function, *arguments, context=FORK):
    process = context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def join(process):
    process.join()
    assert process.exitcode == 0


@pytest.fixture(params=["Queue", "SimpleQueue", "Pipe", "Pool", "executor"])
def carry(request):
    """A function that sends a value by one of the ways, and gives what arrives."""
    if request.param == "Pool":
        with FORK.Pool(1) as pool:
            yield lambda value: pool.apply(echo, (value,))
    elif request.param == "executor":
        with mp.ProcessPoolExecutor(1, FORK) as executor:
            yield lambda value: executor.submit(echo, value).result()
    elif request.param == "Pipe":
        reader, writer = mp.Pipe(duplex=False)
        with reader, writer:
            yield lambda value: writer.send(value) or reader.recv()
    else:
        items = getattr(mp, request.param)()
        yield lambda value: items.put(value) or items.get()


def odd_arrays(rows):
    base = np.arange(rows * 24.0).reshape(rows, 4, 6)
    frozen = base.copy()
    frozen.flags.writeable = False
    return [
        base,
        np.asfortranarray(base),
        base[::-1, :, ::2],
        base.transpose(1, 0, 2),
        base.astype("complex128")[:, ::2],
        base.astype(">f4"),
        base.astype("datetime64[ms]")[::2],
        base.astype("U5"),
        base.astype(np.dtype("f8", metadata={"unit": "m"})),
        base.view([("a", "i4"), ("b", "f4")]),
        base[:9].astype(object),
        np.broadcast_to(base[0], base.shape),
        np.frombuffer(bytearray(base.nbytes + 1), "f8", offset=1),
        np.ma.masked_less(base, 5),
        frozen,
        base[:0],
        np.array(3, "q"),
    ]


def traits(array):
    flags = array.flags
    layout = array.shape, array.strides, flags.writeable, flags.aligned
    return type(array), array.dtype.str, array.dtype.metadata, layout


@pytest.mark.parametrize("rows", [2, 1000])
def test_arrays_arrive_as_the_standard_librarys_pickling_gives_them(carry, rows):
    arrays = odd_arrays(rows)
    for got, want in zip(carry(arrays), pickle.loads(ForkingPickler.dumps(arrays)), strict=True):
        assert traits(got) == traits(want)
        assert np.array_equal(got, want)


def test_any_picklable_object_arrives(carry):
    noise, array = os.urandom(MIB), np.ones(MIB)
    values = [None, "text", b"", noise, bytearray(noise), "é" * MIB, [*range(200_000)], 2**100]
    values.append({"head": 1, "body": noise, "more": [*range(50_000)], "tail": noise[1:]})
    for value in values:
        got = carry(value)
        assert (type(got), got) == (type(value), value)
    first, second, call = carry((array, array, functools.partial(max, 3)))
    assert (first is second, is_shared(first), call(2)) == (True, True, 3)


def test_frames_and_tables_arrive_in_shared_memory(carry):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    numbers = np.arange(20_000)
    columns = {"x": numbers / 2, "at": numbers.astype("datetime64[s]"), "s": numbers.astype(str)}
    frame, table = carry((pd.DataFrame(columns), pa.table(columns)))
    pd.testing.assert_frame_equal(frame, pd.DataFrame(columns))
    assert table.equals(pa.table(columns))
    assert is_shared(frame["x"].to_numpy())
    assert is_shared(table["x"].chunk(0).to_numpy())
    frame.loc[3, "x"] = -1


def test_a_result_is_private_even_across_a_fork(carry):
    results = [carry(np.zeros(size)) for size in (10, 10_000, MIB)]
    near, far = mp.Pipe()

    def write_and_check():
        far.recv()
        for result in results:
            assert not result.any()
            result[1] = 2

    child = start(write_and_check)
    for result in results:
        result[0] = 1
    near.send("written")
    join(child)
    assert [result[:2].tolist() for result in results] == [[1, 0]] * 3
    del results[:], result

    # Their blocks are shared again, and serve other messages.
    for number in range(6):
        assert (carry(np.full(MIB, number)) == number).all()


def test_a_result_outlives_its_pool_and_stays_private():
    with FORK.Pool(1) as pool:
        result = pool.apply(np.zeros, (MIB,))
    join(start(result.fill, 1))
    assert not result.any()


def test_a_small_result_keeps_no_shared_memory(carry):
    large, small = carry((np.ones(MIB), np.ones(100)))
    assert (is_shared(large), is_shared(small)) == (True, False)


@pytest.mark.parametrize("way", ["apply_async", "map_async", "submit"])
def test_a_task_has_its_arguments_as_they_were_when_it_was_given(way, tmp_path):
    array, gate, results = np.zeros((300, 200)), tmp_path / "gate", []
    with FORK.Pool(1) as pool, mp.ProcessPoolExecutor(1, FORK) as executor:
        pool.apply_async(wait_for_file, (gate,))
        executor.submit(wait_for_file, gate)
        for number in range(12):
            array[299, 198] = number // 2
            view = array[:, ::2] if number % 3 else array
            if way == "submit":
                results.append(executor.submit(np.sum, view).result)
            else:
                results.append(getattr(pool, way)(np.sum, [view]).get)
        gate.touch()
        assert [np.sum(result()) for result in results] == [number // 2 for number in range(12)]


def test_waiting_tasks_share_the_snapshot_of_one_array(tmp_path):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    array, gate = np.ones(MIB // 2), tmp_path / "gate"
    with mp.ProcessPoolExecutor(1, FORK) as executor:
        executor.submit(wait_for_file, gate)
        before = resident()
        futures = [executor.submit(len, array) for _ in range(50)]
        grown = resident() - before
        gate.touch()
        assert {future.result() for future in futures} == {len(array)}
    assert grown < 12 * array.nbytes


def test_tasks_and_results_may_be_larger_than_the_budget(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "4M")
    with FORK.Pool(2) as pool:
        huge = pool.apply(np.negative, (np.ones(MIB),))
        kept = pool.starmap(np.full, [(MIB // 8, number) for number in range(16)], 1)
    assert (huge.sum(), is_shared(huge)) == (-MIB, False)
    assert [set(each) for each in kept] == [{number} for number in range(16)]
    assert sum(map(is_shared, kept)) <= 2
    reader, writer = mp.Pipe()
    writer.send(huge)
    assert reader.recv().sum() == -MIB


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_an_item_may_be_larger_than_the_budget(kind, monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "4M")
    items, values = getattr(mp, kind)(), [1, np.ones(MIB), 2, np.ones(MIB), 3]
    for value in values:
        items.put(value)
    assert [np.sum(items.get()) for _ in values] == [1, MIB, 2, MIB, 3]
    producer = start(lambda: [items.put(value) for value in values * 2])
    assert [np.sum(items.get()) for _ in values * 2] == [1, MIB, 2, MIB, 3] * 2
    join(producer)


def test_items_past_the_budget_go_one_at_a_time_while_there_is_a_consumer(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "4M")
    items, (near, far) = mp.Queue(), mp.Pipe()
    consumer = start(lambda: far.recv() and far.send(items.get().sum()))
    items.put_nowait(np.ones(MIB))
    with pytest.raises(queue.Full):
        items.put(np.ones(MIB), timeout=0.01)
    near.send("go")
    assert near.recv() == MIB
    join(consumer)


def test_blocks_that_a_consumer_keeps_do_not_hold_up_an_empty_queue(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "5M")
    items, (near, far) = mp.Queue(), mp.Pipe()

    def consume():
        kept = items.get()
        far.send(is_shared(kept))
        far.send(far.recv() and len(items.get()))

    consumer = start(consume)
    items.put(np.ones(MIB // 8))
    assert near.recv()
    items.put(np.ones(MIB // 2))
    near.send("go")
    assert near.recv() == MIB // 2
    join(consumer)


def test_a_tensor_and_a_shared_list_go_by_reference(carry):
    tensor, items = shmbuf.zeros((4, 6), "int32"), shmbuf.SharedList(range(1000))
    view, twin = carry((tensor.T[1::2], items[10:]))
    view[2, 3] = 7
    assert (tensor[3, 5].item(), twin[5]) == (7, 15)
    assert twin._table.info()["nbytes"] == items.nbytes


def test_a_tensor_that_cannot_be_shared_refuses_writes(carry):
    twin = carry(shmbuf.asarray(np.arange(6.0).reshape(2, 3).T))
    assert (twin.readonly, twin.tolist()) == (True, [[0, 3], [1, 4], [2, 5]])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_fill_one_output_in_place(method):
    out, context = shmbuf.zeros((7,), "int64"), mp.get_context(method)
    with context.Pool(1) as pool:
        rests = pool.starmap(fill, [(out, index, index + 1) for index in range(6)], 2)
    assert rests[2].address == out[2:].address
    join(start(fill, out, 6, 7, context=context))
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_more_tensors_may_wait_than_there_are_mailboxes():
    tensors = [shmbuf.zeros((1,), "int64") for _ in range(400)]
    with mp.ProcessPoolExecutor(2, FORK) as executor:
        for number, tensor in enumerate(tensors):
            executor.submit(fill, tensor, 0, number)
    assert [tensor.item() for tensor in tensors] == [*range(400)]


def test_a_lent_block_is_not_used_again_until_its_last_borrower_has_gone():
    first, second, (near, far) = mp.Queue(), mp.Queue(), mp.Pipe()
    pool = shmbuf.Pool()
    middle = start(lambda: second.put(first.get()))
    last = start(lambda: (lambda held: far.recv() and far.send(held.tolist()))(second.get()))
    first.put(shmbuf.zeros((3,), "int8", pool=pool))
    join(middle)
    pool.trim()
    shmbuf.empty((3,), "int8", pool=pool)[:] = 1
    near.send("look")
    assert near.recv() == [0, 0, 0]
    join(last)
    wait_until(lambda: not pool.stats().live)


def test_a_tensor_outlives_the_worker_that_made_it():
    with FORK.Pool(1, maxtasksperchild=1) as pool:
        tensors = pool.map(functools.partial(shmbuf.cast, dtype="int8"), np.eye(3) * 7, 1)
    tensors[0][1] = 1
    assert [sum(tensor.tolist()) for tensor in tensors] == [8, 7, 7]


@pytest.mark.parametrize("duplex", [False, True])
def test_queues_and_connections_cross_processes(duplex):
    items, (near, far) = mp.JoinableQueue(), mp.Pipe(duplex)
    child = start(relay, items, far, context=mp.get_context("spawn"))
    items.put(np.ones(MIB))
    assert near.recv().sum() == MIB
    join(child)
    with FORK.Pool(1) as pool:
        items.put(np.ones(MIB) * 2)
        pool.apply(relay, (items, far))
    assert near.recv().sum() == 2 * MIB


def test_a_joinable_queue_counts_what_was_put():
    items = mp.JoinableQueue(1)
    items.put(1)
    with pytest.raises(queue.Full):
        items.put_nowait(2)
    child = start(lambda: (items.get(), items.task_done()))
    items.join()
    join(child)
    with pytest.raises(ValueError, match="too many times"):
        items.task_done()


def test_a_pipe_can_be_polled_and_reports_its_end():
    reader, writer = mp.Pipe(duplex=False)
    assert not reader.poll()
    join(start(lambda: [writer.send(value) for value in (1, np.ones(MIB), 3)]))
    writer.close()
    assert mp.connection.wait([reader]) == [reader]
    assert [np.sum(reader.recv()) for _ in range(3)] == [1, MIB, 3]
    with pytest.raises(EOFError):
        reader.recv()


def test_a_one_way_pipe_holds_as_many_small_messages_as_the_standard_one():
    def capacity(reader, writer):
        with reader, writer:
            os.set_blocking(writer.fileno(), False)
            for count in itertools.count():
                try:
                    writer.send(count)
                except BlockingIOError:
                    assert [reader.recv() for _ in range(count)] == [*range(count)]
                    return count

    assert capacity(*mp.Pipe(False)) == capacity(*multiprocessing.Pipe(False))


@pytest.mark.parametrize("duplex", [False, True])
def test_a_pipe_holds_many_small_tensors(duplex):
    torch = pytest.importorskip("torch")
    reader, writer = mp.Pipe(duplex)
    for number in range(30):
        writer.send({"loss": torch.full((2,), number)})
    assert [reader.recv()["loss"].tolist() for _ in range(30)] == [[n, n] for n in range(30)]


@pytest.mark.parametrize("duplex", [False, True])
def test_a_pipe_keeps_the_order_of_each_of_its_senders(duplex):
    def send(sender):
        for number in range(60):
            writer.send((sender, number, np.ones(number % 2 * 10_000)))

    reader, writer = mp.Pipe(duplex)
    senders = [start(send, sender) for sender in range(3)]
    received = sorted((reader.recv()[:2] for _ in range(180)), key=lambda each: each[0])
    assert received == [*itertools.product(range(3), range(60))]
    for sender in senders:
        join(sender)


@pytest.mark.parametrize("duplex", [False, True])
def test_a_connection_that_does_not_block_says_so(duplex):
    reader, _writer = mp.Pipe(duplex)
    os.set_blocking(reader.fileno(), False)
    with pytest.raises(BlockingIOError):
        reader.recv()


@pytest.mark.parametrize("duplex", [False, True])
def test_a_pipe_mixes_objects_and_bytes(duplex):
    far, near = mp.Pipe(duplex)
    for data in (b"", b"small", os.urandom(MIB)):
        near.send_bytes(b"x" + data, 1)
        near.send(data)
        near.send_bytes(pickle.dumps(data))
        assert [far.recv_bytes(), pickle.loads(far.recv_bytes()), far.recv()] == [data] * 3


def test_a_connection_may_be_made_of_any_pipe():
    reader, writer = map(mp.connection.Connection, os.pipe())
    sender = start(lambda: [writer.send(value) for value in (1, np.ones(MIB))])
    assert (reader.recv(), reader.recv().sum()) == (1, MIB)
    join(sender)


@pytest.mark.parametrize("duplex", [False, True])
def test_a_sender_waits_for_its_reader_and_learns_when_that_has_gone(duplex):
    reader, writer = mp.Pipe(duplex)
    threading.Timer(0.05, reader.close).start()
    with pytest.raises(ConnectionError):
        for _ in range(20):
            writer.send(np.ones(MIB // 8))


def test_a_message_whose_notice_was_never_sent_is_skipped(monkeypatch):
    near, far = mp.Pipe()
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendmsg", lambda *_: (_ for _ in ()).throw(TimeoutError))
        with pytest.raises(TimeoutError):
            near.send(np.zeros(MIB))
    near.send(np.ones(MIB))
    assert far.recv().all()


def test_the_other_names_are_the_standard_librarys():
    from shmbuf.multiprocessing import shared_memory
    from shmbuf.multiprocessing.managers import BaseManager
    from shmbuf.multiprocessing.pool import ThreadPool

    assert set(multiprocessing.__all__) <= set(mp.__all__)
    assert (mp.Process, mp.TimeoutError) == (multiprocessing.Process, multiprocessing.TimeoutError)
    assert shared_memory is multiprocessing.shared_memory
    assert (BaseManager, ThreadPool) == (
        multiprocessing.managers.BaseManager,
        multiprocessing.pool.ThreadPool,
    )
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as standard:
        assert standard.submit(echo, 1).result() == 1


def test_it_needs_no_other_library_and_leaves_no_resource_to_track(run_python):
    run_python("""
        import sys
        sys.modules["numpy"] = sys.modules["torch"] = None
        import shmbuf.multiprocessing as mp
        from multiprocessing import resource_tracker

        resource_tracker.register = None
        context = mp.get_context("spawn")
        queues = context.Queue(), context.SimpleQueue(), context.JoinableQueue(), context.Pipe()
        with context.Pool(1) as pool, mp.ProcessPoolExecutor(1, context) as executor:
            assert pool.apply(len, (bytes(2**20),)) == executor.submit(abs, 2**20).result()
        assert "/dev/shm" not in open("/proc/self/maps").read()
    """)
