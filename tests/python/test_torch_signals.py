"""An exception from a signal handler reaches the user, and costs no batch or item."""

import contextlib
import functools
import os
import queue
import signal
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import DataLoader, Queue  # noqa: E402
from torch_helpers import FORK, Samples, in_child, join, start  # noqa: E402
from waiting import wait_until  # noqa: E402

import shmbuf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = [
    TimeoutError,
    EOFError,
    queue.Empty,
    queue.Full,
    OSError,
    ConnectionError,
    MemoryError,
    TypeError,
    RuntimeError,
    shmbuf.PeerDied,
    KeyboardInterrupt,
]


def signal_sleeping_parent():
    stat = Path(f"/proc/{os.getppid()}/stat")
    for _ in range(2):
        time.sleep(0.005)
        wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S")
    os.kill(os.getppid(), signal.SIGUSR1)


@contextlib.contextmanager
def interrupted_by(kind, once_asleep=False):
    """The block must end with the very exception that the handler of SIGUSR1 raises."""
    error = kind("from the handler")

    def handler(_, *__):
        raise error

    previous = signal.signal(signal.SIGUSR1, functools.partial(handler))
    sender = once_asleep and start(signal_sleeping_parent)
    try:
        with pytest.raises(kind) as caught:
            yield
        assert caught.value is error
    finally:
        if sender:
            sender.join()
        signal.signal(signal.SIGUSR1, previous)


pending = set()  # the steps that have yet to raise a signal


def signal_once(step, result):
    if step in pending:
        pending.remove(step)
        signal.raise_signal(signal.SIGUSR1)
    return result


class Signalling:
    """Arrives as its value. Its pickling and its unpickling raise the signal, if pending."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return signal_once("pickle", (signal_once, ("unpickle", self.value)))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_wait_for_a_batch(device):
    go = FORK.Event()
    dataset = Samples(3, lambda index: go.wait() and index)
    batches = iter(DataLoader(dataset, num_workers=1, device=device))
    for kind in KINDS:
        with interrupted_by(kind, once_asleep=True):
            next(batches)
    go.set()
    assert [batch.item() for batch in batches] == [0, 1, 2]


@pytest.mark.parametrize("budget", ["1G", "1M"], ids=["lent", "spilled"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_unpickling_of_a_batch(device, budget, monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", budget)
    turn = FORK.Semaphore(0)

    def collate(indices):
        turn.acquire()
        return Signalling(torch.full((2**19,), indices[0]))

    loader = DataLoader(range(len(KINDS)), num_workers=1, collate_fn=collate, device=device)
    batches = iter(loader)
    for number, kind in enumerate(KINDS):
        pending.add("unpickle")
        turn.release()
        with interrupted_by(kind):
            next(batches)
        assert next(batches)[-1].item() == number
    assert not list(batches)


class Movable:
    def __init__(self, indices):
        self.index = indices[0]

    def to(self, _):
        return signal_once(f"move {self.index}", self.index)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_move_of_this_batch_or_the_next_to_a_device(workers):
    count, got, raised = len(KINDS), [], []
    batches = iter(DataLoader(range(count), num_workers=workers, collate_fn=Movable, device="cpu"))
    for number, kind in enumerate(KINDS):
        pending.add(f"move {number + 1}")
        if number + 1 < count:
            with interrupted_by(kind):
                got.extend(batches)
            raised.append(kind)
    pending.clear()
    assert ([*got, *batches], raised) == ([*range(count)], KINDS[:-1])


@pytest.mark.parametrize("timeout", [None, 1000])
def test_a_wait_of_a_queue(timeout):
    items, done = Queue(1), FORK.Event()
    bystander = start(done.wait)
    for kind in [*KINDS, StopIteration]:
        with interrupted_by(kind, once_asleep=True):
            items.get(timeout=timeout)
        items.put(kind)
        with interrupted_by(kind, once_asleep=True):
            items.put("no room", timeout=timeout)
        assert items.get() is kind
    done.set()
    join(bystander)


@pytest.mark.parametrize("kind", KINDS)
def test_the_pickling_and_unpickling_of_an_item(kind):
    items = Queue()
    pending.update(["pickle", "unpickle"])
    with interrupted_by(kind):
        items.put(Signalling("refused"))
    items.put(Signalling("first"))
    items.put("second")
    with interrupted_by(kind):
        items.get()
    assert [items.qsize(), items.get(), items.get(), items.qsize()] == [2, "first", "second", 0]


@pytest.mark.parametrize("closes", [False, True])
def test_an_interrupted_consumer_that_leaves_gives_its_item_back(closes):
    items = Queue(1)
    items.put(Signalling(torch.ones(2**14)))

    def consume():
        pending.add("unpickle")
        with interrupted_by(KeyboardInterrupt):
            items.get()
        join(start(lambda: os._exit(items.qsize())))
        items.put("fills it")
        if closes:
            items.close()
            os._exit(0)

    join(start(consume))
    assert [items.get_nowait(), items.get_nowait().sum(), items.qsize()] == ["fills it", 2**14, 0]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_an_item_that_cannot_be_unpickled_raises_once():
    items = Queue()
    items.put(Unloadable())
    items.put("next")
    with pytest.raises(ValueError, match="no number"):
        items.get()
    assert items.get() == "next"


def test_a_storm_of_signals_loses_and_repeats_no_item():
    def run():
        items, count, got, sent, raised = Queue(), 5000, [], 0, 0
        armed, tensor = False, torch.ones(3)

        def handler(*_):
            nonlocal armed
            if armed:
                armed = False
                raise TimeoutError

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while sent < count or not items.empty():
            try:
                armed = True
                if sent < count:
                    items.put((sent, tensor))
                    sent += 1
                got += [items.get()[0]]
                armed = False
            except TimeoutError:
                raised += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert raised
        assert got == [*range(count)]

    in_child(run)
