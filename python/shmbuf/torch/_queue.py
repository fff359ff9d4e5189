"""A stand-in for PyTorch's multiprocessing Queue."""

import collections
import functools
import os
import queue
import threading
import time
from multiprocessing.util import Finalize
from typing import Generic, TypeVar

from ._native import PickledBatch, RawQueue, Reference, last_error
from ._pickling import pack, unpack_first
from ._storages import SharedStorages

T = TypeVar("T")

_LARGEST_MAXSIZE = 2**31 - 1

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


def _is_sole_user() -> bool:
    """Another thread could end a wait that no process can."""
    return threading.active_count() == 1


class Queue(Generic[T]):
    """A stand-in for `torch.multiprocessing.Queue`, for any number of producers and consumers.

    An item is in the queue once `put` has returned, so its producer may exit or be killed. A wait
    with no timeout raises `shmbuf.PeerDied` when no one is left who could end it.
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        """`ctx` is accepted and not needed: one queue serves every start method."""
        self._maxsize = min(maxsize, _LARGEST_MAXSIZE) if maxsize > 0 else 0
        self._raw: RawQueue | None = RawQueue(self._maxsize)
        self._storages: SharedStorages | None = SharedStorages()

    def _open(self) -> RawQueue:
        if self._raw is None:
            raise ValueError(f"Queue {self!r} is closed")
        return self._raw

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Add a snapshot of `obj`, unless this raises.

        It raises `queue.Full` if no room comes in time, and MemoryError if none can come.
        """
        storages, raw, seconds = self._storages, self._open(), _CHECK_SECONDS
        held: list[Reference] = []

        # With `<<` for a call, no signal handler can raise here once the item is in.
        try:
            if block and timeout is None:
                batch, alone = pack(obj, storages, held), False
                while not raw << (batch, -1 if alone else seconds, alone):
                    alone, seconds = _is_sole_user(), min(2 * seconds, _LONGEST_CHECK_SECONDS)
            else:
                # Packing a pipe opens a descriptor, which only a consumer closes.
                seconds = max(timeout, 0) if block and timeout else 0
                end = time.monotonic() + seconds
                if not raw.has_room(seconds):
                    raise queue.Full(last_error())
                if not raw << (pack(obj, storages, held), max(end - time.monotonic(), 0), False):
                    raise queue.Full(last_error())
            if held:
                held[0].owned = False
        finally:
            if held:
                del held[0]  # a traceback would keep it

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Take the oldest item. Raises `queue.Empty` if none comes in time."""
        storages, raw = self._storages, self._open()
        taken: list[PickledBatch] = []
        try:
            if _undelivered.get(raw):
                taken = _undelivered[raw]
                del _undelivered[raw]
            elif block and timeout is None:
                seconds = _CHECK_SECONDS
                while not raw.get(taken, seconds):
                    seconds = min(2 * seconds, _LONGEST_CHECK_SECONDS)
                    if _is_sole_user():
                        raw.wait_as_sole_user()
            elif not raw.get(taken, max(timeout, 0) if block and timeout else 0):
                raise queue.Empty(last_error()) if block else queue.Empty
            item: T = unpack_first(taken, storages)
        finally:
            if taken:
                _undelivered[raw] += taken
                _requeue_at_exit(os.getpid())
        return item

    def put_nowait(self, obj: T) -> None:
        self.put(obj, block=False)

    def get_nowait(self) -> T:
        return self.get(block=False)

    def qsize(self) -> int:
        raw = self._open()
        return raw.length() + len(_undelivered.get(raw, ()))

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return 0 < self._maxsize <= self.qsize()

    def close(self) -> None:
        """Let go of the queue in this process. Its items stay for the others."""
        if self._raw is not None:
            _requeue(self._raw)
        self._raw = self._storages = None

    def join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing: there is no feeder thread."""
