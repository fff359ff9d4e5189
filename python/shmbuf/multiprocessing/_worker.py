"""A pool's worker process: it takes tasks from one queue, and puts their results in another."""

import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import DupFd
from typing import Any

from ._mailboxes import Mailboxes
from ._native import PickledBatch, RawQueue, create_memfd, die_with
from ._pickling import Call, Pickler, pack, reduce_queue, unpack_first

# A worker's state is one of these, or the position and the tag of the last task that it took.
STARTING, IDLE, RETIRED = 0, 1, 2
FIRST_TAG = 3

# As a task it ends a worker, and as a result it wakes the scheduler. Its tag is 0.
NOTHING = pack(None)

_CACHE_LINE = 64
_PATIENCE = range(128)  # a few microseconds

# A pipe that only this process can write, so that it hangs up when this process ends.
_lifeline: list[int] = []


def _forget_lifeline() -> None:
    while len(_lifeline) > 1:
        os.close(_lifeline.pop())
    _lifeline.clear()


os.register_at_fork(after_in_child=_forget_lifeline)


def _detach(descriptor: Any) -> int:
    fd: int = descriptor.detach()
    os.set_inheritable(fd, False)
    return fd


def _flush_output() -> None:
    """`terminate`, and so the end of a `with`, would lose what finished tasks have printed."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except Exception:  # a task may have closed or replaced it
            pass


class States:
    """A word of shared memory for each worker."""

    def __init__(self, count: int, fd: int = -1) -> None:
        self._count = count
        self._fd = create_memfd(count * _CACHE_LINE) if fd < 0 else fd
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._words = memoryview(mmap.mmap(self._fd, 0)).cast("Q")

    def __reduce__(self) -> Any:
        return States, (self._count, Call(_detach, DupFd(self._fd)))

    def word(self, number: int) -> memoryview:
        start = number % self._count * _CACHE_LINE // self._words.itemsize
        return self._words[start : start + 1]


class Worker:
    """What the workers of one pool have in common. A subclass says how failures are reported."""

    pickler: Any = Pickler
    reported: type[BaseException] = Exception  # any other exception of a task's ends the worker
    idle_seconds: float = -1  # after which it retires

    def __init__(
        self,
        count: int,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        most_tasks: int | None,
    ) -> None:
        if not _lifeline:
            _lifeline.extend(os.pipe())
        self.tasks, self.results, self.mailboxes = RawQueue(), RawQueue(), Mailboxes()
        self.states = States(count + 1)

        # The last word has the tag that a caller waits for. That result goes straight to it.
        self.awaited = self.states.word(-1)
        self.awaited_result = RawQueue()
        self._lifeline = _lifeline[0]
        self._initializer = initializer
        self._initargs = initargs
        self._most_tasks = most_tasks

    def __getstate__(self) -> dict[str, Any]:
        """joblib starts its processes without the standard library's reducers."""
        state = vars(self) | {"_lifeline": Call(_detach, DupFd(self._lifeline)), "awaited": None}
        for name in ("tasks", "results", "awaited_result"):
            attach, descriptors = reduce_queue(getattr(self, name))
            state[name] = Call(attach, *descriptors)
        return state

    def run(self, number: int) -> None:
        die_with(self._lifeline)
        if not self.initialize():
            return
        _flush_output()
        state, tasks = self.states.word(number), self.tasks
        self.awaited = self.states.word(-1)
        state[0] = IDLE
        tasks.record_claims(state)
        taken: list[PickledBatch] = []
        for _ in range(self._most_tasks) if self._most_tasks else itertools.repeat(0):
            if not tasks.get(taken, self.idle_seconds) or not (tag := taken[0].tag):
                break
            self._serve(taken, tag)
        state[0] = RETIRED
        self.results.requeue(NOTHING)

    def _serve(self, taken: list[PickledBatch], tag: int) -> None:
        try:
            function, arguments, keywords = unpack_first(taken, self.mailboxes, retry=False)
            result = True, function(*arguments, **keywords)
        except self.reported as error:
            result = False, self.with_traceback(error)
        _flush_output()
        try:
            self._send(result, tag)
        except self.reported as error:
            self._send((False, self.sending_error(error, result[1])), tag)
        del result  # an exception's traceback has this frame

    def _send(self, result: tuple[bool, object], tag: int) -> None:
        batch = pack(result, self.mailboxes, tag, True, self.pickler)

        # A caller that waited for the task before this one is probably about to wait again.
        for _ in _PATIENCE:
            if self.awaited[0] != tag - 1:
                break
        if self.awaited[0] != tag:
            self.results.requeue(batch)
            return
        self.awaited_result.requeue(batch)
        if self.awaited[0] != tag and self.awaited_result.length():  # the caller has left
            self.results.requeue(NOTHING)

    def initialize(self) -> bool:
        if self._initializer is not None:
            self._initializer(*self._initargs)
        return True

    def with_traceback(self, error: BaseException) -> object:
        """What to send for an exception of a task's."""
        raise NotImplementedError

    def sending_error(self, error: BaseException, value: object) -> object:
        """What to send in place of a value that cannot be sent."""
        raise NotImplementedError
