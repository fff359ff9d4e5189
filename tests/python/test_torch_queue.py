"""shmbuf.torch.Queue."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import queue
import random
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import Queue  # noqa: E402
from torch_helpers import (  # noqa: E402
    FORK,
    Record,
    assert_same,
    in_child,
    join,
    lies_in,
    mappings,
    odd_tensors,
    start,
)
from waiting import wait_until  # noqa: E402

import shmbuf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIB = 2**20


def filled(value, size=MIB):
    return torch.from_numpy(np.full(size // 4, value, "int32"))


def holds(tensor, value):
    return bool((tensor.numpy() == value).all())


def queue_files():
    paths = Path("/proc/self/fd").iterdir()
    return {path for path in paths if "shmbuf-queue" in os.path.realpath(path)}


@pytest.fixture
def measured():
    """Makes a queue, and a function that gives the bytes of memory that it has."""

    def make(maxsize=0):
        before = queue_files()
        items = Queue(maxsize)
        (path,) = queue_files() - before
        return items, lambda: path.stat().st_blocks * 512

    gc.collect()
    return make


def test_any_picklable_object_arrives():
    items = Queue()
    objects = [None, "text", Record("r", [1, {2: 3.0}]), odd_tensors(), torch.nn.Linear, range(4)]
    for each in objects:
        items.put(each)
    assert_same([items.get() for _ in objects], objects)


def test_a_module_arrives_with_its_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    model[1].weight = model[0].weight
    items = Queue()
    items.put(model)
    twin = items.get()
    assert twin[0].weight is twin[1].weight
    assert_same(twin.state_dict(), model.state_dict())


def test_random_views_arrive_with_their_values():
    rng, items = random.Random(1), Queue()
    for _ in range(300):
        shape = [rng.choice([0, 1, 2, 5, 40]) for _ in range(rng.randrange(4))]
        dtype = rng.choice([torch.uint8, torch.bfloat16, torch.int64, torch.complex128])
        view = (
            (torch.rand(shape) * 100).to(dtype).permute(rng.sample(range(len(shape)), len(shape)))
        )
        view = view[tuple(slice(rng.randrange(2), None, rng.choice([1, 1, 2])) for _ in shape)]
        items.put(view)
        assert_same(items.get(), view)


def test_an_item_is_a_snapshot_that_is_the_consumers_to_edit():
    items, tensor = Queue(), filled(1)
    items.put((tensor, tensor))
    tensor.fill_(2)
    first, second = items.get()
    assert first is second
    assert lies_in(first, "shmbuf-queue")
    assert holds(first.add_(4), 5)
    assert holds(tensor, 2)


def test_a_tensor_that_was_shared_on_purpose_stays_shared():
    items, weights = Queue(), torch.nn.Parameter(torch.zeros(4)).share_memory_()
    counts = torch.zeros(3).share_memory_()

    def update():
        for tensor in items.get():
            tensor.detach().add_(1)

    items.put((weights, counts[1:]))
    join(start(update))
    assert (weights.tolist(), counts.tolist()) == ([1] * 4, [0, 1, 1])


def test_tensors_arrive_alike_whatever_was_sent_before():
    items, tensors = Queue(), odd_tensors()
    for earlier in ([*range(1000)], [torch.ones(1)]):
        items.put(earlier)
        items.put((tensors, tensors["scalar"]))
        _, (twins, scalar) = items.get(), items.get()
        assert_same(twins, tensors)
        assert scalar is twins["scalar"]


def shared_files():
    """How many files of PyTorch's shared memory this process has open."""
    links = [link.resolve().name for link in Path("/proc/self/fd").iterdir()]
    return sum(name.startswith("torch_") for name in links)


@pytest.mark.parametrize("count", [1, 3, 300])
def test_shared_tensors_stay_shared_after_their_producer_is_killed(count):
    items, before = Queue(), shared_files()

    def produce():
        tensors = [torch.full((2,), number).share_memory_() for number in range(count)]
        items.put(tensors)
        items.put([tensor[1:] for tensor in tensors])
        os.kill(os.getpid(), signal.SIGKILL)

    def consume():
        for view in items.get():
            view.neg_()

    start(produce).join()
    tensors = items.get()
    join(start(consume))
    assert [tensor.tolist() for tensor in tensors] == [[n, -n] for n in range(count)]
    del tensors
    assert shared_files() <= before


def test_a_shared_tensor_is_not_copied_however_long_the_backlog(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", str(4 * MIB))
    items, weights = Queue(), filled(0, 8 * MIB).share_memory_()
    for _ in range(400):
        items.put(weights)
    assert {items.get().data_ptr() for _ in range(400)} == {weights.data_ptr()}


def test_past_the_room_for_descriptors_a_shared_tensor_outlives_its_producer_as_a_copy():
    items = Queue()

    def produce():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        for number in range(40):
            items.put(filled(number, 400).share_memory_()[3:])

    for _ in range(2):  # the room comes back
        join(start(produce))
        with pytest.warns(RuntimeWarning, match="as a copy"):
            tensors = [items.get() for _ in range(40)]
        assert_same(tensors, [filled(number, 400)[3:] for number in range(40)])
        assert [tensor.is_shared() for tensor in tensors] == [True] * 33 + [False] * 7


def test_a_put_that_fails_leaves_no_descriptor_in_the_queue(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", str(2 * MIB))
    items, large = Queue(), filled(0)
    items.put(large)
    for _ in range(300):
        with pytest.raises(MemoryError):
            items.put((torch.ones(1).share_memory_(), large))
    join(start(lambda: items.put(torch.ones(1).share_memory_())))
    assert holds(items.get(), 0)
    assert items.get().is_shared()


def test_a_row_of_a_shared_buffer_costs_only_that_row(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", str(4 * MIB))
    items, buffer = Queue(), filled(0, 8 * MIB).view(128, -1).clone().share_memory_()
    for row in range(10):
        items.put(buffer[row, ::2])
    for row in range(10):
        items.get().fill_(row)
    assert buffer[:10, :2].tolist() == [[row, 0] for row in range(10)]


def test_every_kind_of_tensor_arrives_from_shared_memory():
    items, tensors = Queue(), odd_tensors()
    del tensors["meta"], tensors["arrays"], tensors["bytes"], tensors["sparse"], tensors["nested"]
    for kind in tensors.values():
        for tensor in kind if isinstance(kind, list) else [kind]:
            tensor.share_memory_()
    items.put((tensors, tensors["scalar"].untyped_storage()))
    twins, storage = items.get()
    assert_same(twins, tensors)
    assert storage.is_shared()


def test_a_put_that_finds_no_room_keeps_no_descriptor():
    items, tensor = Queue(1), torch.ones(3).share_memory_()
    items.put(None)
    gc.collect()
    before = set(Path("/proc/self/fd").iterdir())
    for wait in ({"block": False}, {"timeout": 0.001}):
        with pytest.raises(queue.Full):
            items.put(tensor, **wait)
    assert set(Path("/proc/self/fd").iterdir()) <= before


def test_a_backlog_of_small_items_gives_the_budget_back(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", str(2 * MIB))
    items = Queue()
    for _ in range(2):
        with contextlib.suppress(MemoryError):
            for number in itertools.count():
                items.put((number, bytes(1500)))
        assert [items.get()[0] for _ in range(items.qsize())] == [*range(number)]
        assert number > 800
        items.put(filled(3))
        assert holds(items.get(), 3)


def test_what_cannot_be_sent_is_refused_and_takes_no_room():
    items = Queue(1)
    with pytest.raises(TypeError, match="pickle"):
        items.put([filled(1), threading.Lock()])
    with pytest.raises(RuntimeError, match="detach"):
        items.put(torch.ones(1, requires_grad=True) * 2)
    assert items.empty()


def test_sizes_and_timeouts():
    items = Queue(2)
    for wait in ({"block": False}, {"timeout": 0.02}, {"timeout": -1}):
        with pytest.raises(queue.Empty):
            items.get(**wait)
    items.put_nowait(1)
    items.put(2, timeout=1)
    assert (items.qsize(), items.full(), items.empty()) == (2, True, False)
    for wait in ({"block": False}, {"timeout": 0.02}):
        with pytest.raises(queue.Full):
            items.put(3, **wait)
    assert [items.get_nowait(), items.get(), items.qsize()] == [1, 2, 0]
    items.close()
    items.join_thread()
    with pytest.raises(ValueError, match="closed"):
        items.put(1)


def test_an_unbounded_put_never_blocks():
    items = Queue()
    for number in range(30000):
        items.put(number)
    assert items.qsize() == 30000
    assert [items.get() for _ in range(30000)] == [*range(30000)]


def test_items_outlive_producers_that_exit_or_are_killed():
    items = Queue()

    def produce(number):
        items.put((number, filled(number)))
        if number % 2:
            os.kill(os.getpid(), signal.SIGKILL)

    for number in range(4):
        start(produce, number).join()
    for number in range(4):
        got, tensor = items.get_nowait()
        assert got == number
        assert holds(tensor, number)


def echo(requests):
    tensor, replies = requests.get()
    replies.put(tensor + 1)


def test_a_queue_goes_to_a_spawned_child_and_through_another_queue():
    requests, replies = Queue(), Queue()
    child = start(echo, requests, context=multiprocessing.get_context("spawn"))
    requests.put((filled(1), replies))
    join(child)
    assert holds(replies.get(), 2)


@pytest.mark.parametrize("maxsize", [0, 3])
def test_many_producers_and_consumers_see_each_item_once_and_in_order(maxsize):
    items, results = Queue(maxsize), Queue()

    def produce(producer):
        for number in range(300):
            items.put((producer, number, filled(number, 40000 if number % 3 else 400)))

    def consume():
        results.put([(p, n) for p, n, tensor in iter(items.get, None) if holds(tensor, n)])

    consumers = [start(consume) for _ in range(3)]
    producers = [start(produce, producer) for producer in range(2)]
    thread = threading.Thread(target=produce, args=(2,))
    thread.start()
    thread.join()
    join(*producers)
    for _ in consumers:
        items.put(None)
    join(*consumers)
    seen = [results.get() for _ in consumers]
    assert sorted(pair for pairs in seen for pair in pairs) == [
        (producer, number) for producer in range(3) for number in range(300)
    ]
    for pairs in seen:
        assert sorted(pairs) == sorted(pairs, key=lambda pair: pair[0])


def test_a_wait_that_no_one_can_end_names_the_last_peer():
    def check():
        items = Queue(1)

        def produce():
            items.put("last")
            time.sleep(0.4)
            items.put("after a pause")
            os.kill(os.getpid(), signal.SIGKILL)

        producer = start(produce)
        assert [items.get(), items.get()] == ["last", "after a pause"]
        with pytest.raises(shmbuf.PeerDied, match=f"no producer .* pid {producer.pid}"):
            items.get()
        items.put(1)
        with pytest.raises(shmbuf.PeerDied, match="full"):
            items.put(2)
        assert items.get() == 1

    in_child(check)


@pytest.mark.parametrize("role", ["producers", "consumers"])
def test_waiters_of_one_kind_do_not_wait_for_each_other(role):
    outcomes = Queue()

    def wait(items):
        with pytest.raises(shmbuf.PeerDied):
            while True:
                items.put(0) if role == "producers" else items.get()
        outcomes.put("told")

    def lead():
        items = Queue(1)
        for _ in range(3):
            start(wait, items)
        time.sleep(0.5)
        outcomes.put("leaving")
        os.kill(os.getpid(), signal.SIGKILL)

    leader = start(lead)
    assert [outcomes.get() for _ in range(4)] == ["leaving", "told", "told", "told"]
    leader.join()


ROUNDS = [25, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]


def numbered_item(number):
    return number, filled(number, 40000 if number % 2 else 400)


def kill_soon(process, rng):
    threading.Timer(rng.random() / 500, process.kill).start()


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_producer_killed_at_any_moment_leaves_whole_items_once_and_in_order(rounds, measured):
    rng, (items, memory) = random.Random(2), measured(8)
    finished = FORK.RawValue("i")

    def produce():
        for number in itertools.count():
            items.put(numbered_item(number))
            finished.value = number + 1

    for _ in range(rounds):
        producer, count = start(produce), 0
        while producer.is_alive() or not items.empty():
            with contextlib.suppress(queue.Empty):
                number, tensor = items.get(timeout=0.001)
                assert number == count
                assert holds(tensor, number)
                count += 1
                if count == 10:
                    kill_soon(producer, rng)
        assert count - finished.value in (0, 1)
    assert memory() < 8 * MIB


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_consumer_killed_at_any_moment_takes_one_item_with_it_at_most(rounds, measured):
    rng, (items, memory) = random.Random(3), measured(8)
    finished = FORK.RawValue("i")

    def consume():
        while (item := items.get())[0] == finished.value and holds(item[1], item[0]):
            finished.value += 1

    for _ in range(rounds):
        finished.value = 0
        consumer, count = start(consume), 0
        while consumer.is_alive():
            with contextlib.suppress(queue.Full):
                items.put(numbered_item(count), timeout=0.001)
                count += 1
                if count == 20:
                    kill_soon(consumer, rng)
        assert consumer.exitcode == -signal.SIGKILL
        left = [items.get_nowait() for _ in range(items.qsize())]
        assert [number for number, _ in left] == [*range(count - len(left), count)]
        assert all(holds(tensor, number) for number, tensor in left)
        assert count - len(left) - finished.value in (0, 1)
        del left
    assert memory() < 8 * MIB


def test_a_stopped_process_delays_no_one():
    rng, items = random.Random(4), Queue()

    def churn():
        while True:
            items.put(numbered_item(1))
            items.get()

    other = start(churn)
    for _ in range(100):
        time.sleep(rng.random() / 1000)
        os.kill(other.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, other.pid, os.WSTOPPED)
        items.put(numbered_item(3))
        number, tensor = items.get_nowait()
        assert holds(tensor, number)
        os.kill(other.pid, signal.SIGCONT)
    other.kill()
    other.join()


def test_memory_is_used_again(measured):
    items, memory = measured()
    for number in range(100):
        items.put(filled(number))
        assert holds(items.get(), number)
    assert memory() < 2 * MIB


def test_what_a_killed_consumer_held_comes_back(measured):
    items, memory = measured()

    def hold_and_die():
        held = items.get()
        os.kill(os.getpid(), signal.SIGKILL)
        return held

    for number in range(6):
        items.put(filled(number))
        start(hold_and_die).join()
    assert memory() < 2 * MIB


def test_a_tensor_is_not_reused_while_a_forked_child_has_it(measured):
    items, memory = measured()
    items.put(filled(1))
    held, go = [items.get()], FORK.Event()
    child = start(lambda: os._exit(not (go.wait() and holds(held[0], 1))))
    held.clear()
    items.put(filled(2))
    second = items.get()
    go.set()
    join(child)
    items.put(filled(3))
    assert holds(items.get(), 3)
    assert holds(second, 2)
    assert memory() < 3 * MIB


def test_passing_the_budget_is_an_error_that_loses_nothing(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "9M")
    items = Queue()
    for number in range(8):
        items.put(filled(number))
    with pytest.raises(MemoryError, match=r"allocate 2.* MiB.*budget is 9.*free.*8 unread items"):
        items.put(filled(8, 2 * MIB))
    assert all(holds(items.get(), number) for number in range(8))
    items.put(filled(9, 8 * MIB))
    assert holds(items.get(), 9)


def test_a_put_at_the_budget_waits_for_a_consumer_and_a_timeout_names_it(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "2600K")
    items, taken, go = Queue(), FORK.Event(), FORK.Event()

    def consume():
        first = items.get()
        taken.set()
        go.wait()
        del first
        assert all(holds(items.get(), number) for number in range(20))

    items.put(filled(0))
    consumer = start(consume)
    taken.wait()
    with pytest.raises(queue.Full, match=f"is free.* with pid {consumer.pid}"):
        items.put(filled(0, 2 * MIB), timeout=0.01)
    go.set()
    for number in range(20):
        items.put(filled(number))
    join(consumer)
    with pytest.raises(queue.Empty, match=f"empty.* pid {os.getpid()}"):
        items.get(timeout=0.001)


def test_a_consumer_may_keep_more_than_the_budget(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "3M")
    items = Queue()

    def consume():
        kept = list(iter(items.get, None))
        assert [holds(tensor, n) for n, (tensor,) in enumerate(kept)] == [True] * 12

    consumer = start(consume)
    for number in range(12):
        items.put([filled(number)])
    items.put(None)
    join(consumer)


def test_idle_memory_past_the_cache_limit_is_given_back(monkeypatch, measured):
    monkeypatch.setenv("SHMBUF_CACHE", "2M")
    items, memory = measured()
    for number in range(16):
        items.put(filled(number))
    assert memory() > 16 * MIB
    assert all(holds(items.get(), number) for number in range(16))
    assert memory() < 3 * MIB


def test_a_tensor_outlives_the_queue_and_then_nothing_is_left():
    gc.collect()
    before = queue_files(), mappings("shmbuf-queue")
    items = Queue()
    items.put(filled(1))
    tensor = items.get()
    items.close()
    assert holds(tensor, 1)
    del tensor
    assert (queue_files(), mappings("shmbuf-queue")) == before


def test_ctrl_c_ends_a_wait():
    items, waiting = Queue(), FORK.Event()

    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            waiting.set()
            items.get(timeout=1000)

    child = start(wait)
    wait_until(waiting.is_set)
    os.kill(child.pid, signal.SIGINT)
    join(child)
