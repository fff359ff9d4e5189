"""Stand-ins for the classes of `multiprocessing.queues`."""

import collections
import functools
import os
import queue
import threading
import time
from multiprocessing.util import Finalize
from typing import Generic, TypeVar

from ._mailboxes import Mailboxes
from ._native import PickledBatch, RawQueue, last_error
from ._pickling import pack, unpack_first

__all__ = ["JoinableQueue", "Queue", "SimpleQueue"]

Empty, Full = queue.Empty, queue.Full

T = TypeVar("T")

_LARGEST_MAXSIZE = 2**31 - 1

# A pipe or a SimpleQueue holds about this many unread bytes, or two items if they are larger.
_PIPE_CAPACITY = 64 * 2**20
_LEAST_ITEM_COST = 2**10

# A wait with no timeout asks, after this long, whether anyone is left to end it. While other
# threads might, it asks less and less often, so that `shmbuf ls` sees one long wait.
_CHECK_SECONDS = 0.25
_LONGEST_CHECK_SECONDS = 8

# Items that a `get` had taken when an exception cut it short. The next one returns them.
_undelivered: dict[RawQueue, list[PickledBatch]] = collections.defaultdict(list)
os.register_at_fork(after_in_child=_undelivered.clear)


def _requeue(*queues: RawQueue) -> None:
    """Leave the undelivered items of these queues, or of all, to other consumers."""
    for raw in queues or list(_undelivered):
        while _undelivered.get(raw):
            raw.requeue(_undelivered[raw][0])
            del _undelivered[raw][0]
        _undelivered.pop(raw, None)


@functools.cache
def _requeue_at_exit(pid: int) -> None:
    Finalize(None, _requeue, exitpriority=0)  # atexit's functions do not run in a child


def most_unread(batch: PickledBatch) -> int:
    """How many items may be ahead of this one in a pipe."""
    return _PIPE_CAPACITY // (batch.nbytes + _LEAST_ITEM_COST) or 1


def _is_sole_user() -> bool:
    """Another thread could end a wait that no process can."""
    return threading.active_count() == 1


class _Base(Generic[T]):
    def __init__(self, maxsize: int) -> None:
        self._raw: RawQueue | None = RawQueue(maxsize)
        self._mailboxes: Mailboxes | None = Mailboxes()

    def _closed(self) -> RawQueue:
        raise ValueError(f"Queue {self!r} is closed")

    def _get(self, block: bool, timeout: float | None) -> T:
        mailboxes, raw = self._mailboxes, self._raw or self._closed()
        taken: list[PickledBatch] = []
        try:
            if _undelivered and _undelivered.get(raw):
                taken = _undelivered[raw]
                del _undelivered[raw]
            elif block and timeout is None:
                seconds = _CHECK_SECONDS
                while not raw.get(taken, seconds):
                    seconds = min(2 * seconds, _LONGEST_CHECK_SECONDS)
                    if _is_sole_user():
                        raw.wait_as_sole_user()
            elif not raw.get(taken, max(timeout, 0) if block and timeout else 0):
                raise Empty(last_error()) if block else Empty
            item: T = unpack_first(taken, mailboxes)
        finally:
            if taken:
                _undelivered[raw] += taken
                _requeue_at_exit(os.getpid())
        return item

    def _length(self) -> int:
        raw = self._raw or self._closed()
        return raw.length() + len(_undelivered.get(raw, ()))

    def empty(self) -> bool:
        return not self._length()

    def close(self) -> None:
        """Let go of the queue in this process. Its items stay for the others."""
        if self._raw is not None:
            _requeue(self._raw)
        self._raw = self._mailboxes = None


class Queue(_Base[T]):
    """A stand-in for `multiprocessing.Queue`, for any number of producers and consumers.

    An item is in the queue once `put` has returned, so its producer may exit or be killed. A wait
    with no timeout raises `shmbuf.PeerDied` when no one is left who could end it.
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        """`ctx` is accepted and not needed: one queue serves every start method."""
        self._maxsize = min(maxsize, _LARGEST_MAXSIZE) if maxsize > 0 else 0
        super().__init__(self._maxsize)

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Add a snapshot of `obj`, unless this raises.

        It raises `queue.Full` if no room comes in time, and MemoryError if the unread items fill
        the budget and no one can take them. One item may be larger than the budget.
        """
        mailboxes, raw, seconds = self._mailboxes, self._raw or self._closed(), _CHECK_SECONDS

        # With `<<` for a call, no signal handler can raise here once the item is in.
        if block and timeout is None:
            batch, alone = pack(obj, mailboxes), False
            try:
                while not raw << (batch, -1 if alone else seconds, alone):
                    alone, seconds = _is_sole_user(), min(2 * seconds, _LONGEST_CHECK_SECONDS)
            finally:
                del batch  # a traceback would keep its mailbox full
            return

        # Packing a pipe opens a descriptor, which only a consumer closes.
        seconds = max(timeout, 0) if block and timeout else 0
        end = time.monotonic() + seconds
        if self._maxsize and not raw.await_length(self._maxsize - 1, seconds):
            raise Full(last_error())
        if not raw << (pack(obj, mailboxes), max(end - time.monotonic(), 0), False):
            raise Full(last_error())

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Take the oldest item. Raises `queue.Empty` if none comes in time."""
        return self._get(block, timeout)

    def put_nowait(self, obj: T) -> None:
        self.put(obj, False)

    def get_nowait(self) -> T:
        return self.get(False)

    def qsize(self) -> int:
        return self._length()

    def full(self) -> bool:
        return 0 < self._maxsize <= self._length()

    def join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""


class JoinableQueue(Queue[T]):
    """A stand-in for `multiprocessing.JoinableQueue`."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        super().__init__(maxsize)

        # It has an item for each unfinished task, and unlike a semaphore needs no lock or name.
        self._unfinished = RawQueue(gpu_fd=-1)

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        self._unfinished.requeue(_TOKEN)
        try:
            super().put(obj, block, timeout)
        except BaseException:
            self._unfinished.get([], 0)
            raise

    def task_done(self) -> None:
        if not self._unfinished.get([], 0):
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        self._unfinished.await_length(0, -1)


_TOKEN = pack(None)


class SimpleQueue(_Base[T]):
    """A stand-in for `multiprocessing.SimpleQueue`. Like a pipe, it holds only so much."""

    def __init__(self, *, ctx: object = None) -> None:
        super().__init__(0)

    def _closed(self) -> RawQueue:
        raise OSError("handle is closed")

    def put(self, obj: T) -> None:
        mailboxes, raw = self._mailboxes, self._raw or self._closed()
        batch = pack(obj, mailboxes)
        raw.await_length(most_unread(batch), -1)
        raw.requeue(batch)

    def get(self) -> T:
        return self._get(True, None)
