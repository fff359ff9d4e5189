"""A stand-in for `multiprocessing.Pool`. The other names are `multiprocessing.pool`'s."""

import functools
import multiprocessing
import multiprocessing.pool
import os
import queue
import threading
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from .. import PeerDied
from ._scheduler import AtomicCondition, Scheduler, describe_end
from ._worker import FIRST_TAG, STARTING, Worker

_standard: Any = multiprocessing.pool

# After this many deaths in a row for each worker, none of them past its initializer, tasks fail.
_STARTS_TRIED = 3

# Tasks from the standard class, and for `imap` the function that is told how many there were.
_Tasks = Iterable[tuple[int, int, Callable[..., Any], Any, Any]]
_SetLength = Callable[[int], None]


def __getattr__(name: str) -> Any:
    return getattr(_standard, name)


def default_size() -> int:
    count: int | None = getattr(os, "process_cpu_count", os.cpu_count)()
    return count or 1


class _Worker(Worker):
    def with_traceback(self, error: BaseException) -> object:
        return _standard.ExceptionWithTraceback(error, error.__traceback__)

    def sending_error(self, error: BaseException, value: object) -> object:
        return _standard.MaybeEncodingError(error, value)


def _peer_died(process: BaseProcess, when: str) -> PeerDied:
    error = PeerDied(f"{describe_end(process)} {when}")
    error.pid = process.pid
    return error


class _ApplyResult(multiprocessing.pool.ApplyResult[Any]):
    """Its `wait` receives the result itself."""

    _cache: dict[int, Any]
    _event: Any
    _job: int
    _scheduler: "_Scheduler"
    _tag = 0  # stays 0 if it has a callback, which must run in the scheduler's thread

    def wait(self, timeout: float | None = None) -> None:
        self._event._cond.__class__ = AtomicCondition
        timeout = self._scheduler.await_result(self._tag, timeout)
        if not self._event.is_set():
            self._event.wait(timeout)


class _Scheduler(Scheduler[tuple[Any, int]]):
    """A job is one of the standard library's result objects, and an index into it."""

    replaces_the_dead = True
    small_tasks_ahead = 1024

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._claims: dict[int, BaseProcess] = {}  # dead workers, by their last state
        self._failed_starts = 0

    def complete(self, job: tuple[Any, int], success: bool, value: Any) -> None:
        result, index = job
        if type(result) is _ApplyResult and result.ready():  # a signal handler cut this short
            result._event.set()
            result._cache.pop(result._job, None)
        else:
            result._set(index, (success, value))

    def worker_died(self, process: BaseProcess, state: int) -> None:
        self._failed_starts = self._failed_starts + 1 if state == STARTING else 0
        if state % 2**32 >= FIRST_TAG:
            self._claims[state] = process
        elif self._failed_starts >= _STARTS_TRIED * self.size and set(self._states()) <= {STARTING}:
            self.fail_queued(_peer_died(process, "as it started, like those before it"))

    def _states(self) -> list[int]:
        return [self.worker.states.word(number)[0] for number in list(self.processes)]

    def check_workers(self) -> None:
        """A claim is made before its task is taken, so a dead worker may not have got that task."""
        super().check_workers()
        for claim, process in list(self._claims.items()):
            position, tag = divmod(claim, 2**32)
            was_taken = 0 < (self.worker.tasks.taken() - position) % 2**32 < 2**31
            if was_taken and tag in self._running and claim in self._states():
                continue  # this worker either has it, or is about to withdraw its claim
            del self._claims[claim]
            if was_taken:
                self.receive_pending()
                self.finish(tag, False, _peer_died(process, "during this task"))


class _TaskQueue:
    """Takes the tasks from the standard class's methods."""

    def __init__(self, scheduler: _Scheduler, results: dict[int, Any]) -> None:
        self.caller = threading.local()  # `waits` is set while it waits for these results anyway
        self._scheduler = scheduler
        self._results = results
        self._lazy: queue.SimpleQueue[tuple[_Tasks, _SetLength] | None] = queue.SimpleQueue()
        self._feeder_unstarted = threading.Lock()

    def put(self, item: tuple[_Tasks, _SetLength | None]) -> None:
        tasks, set_length = item
        if set_length is None:
            self._submit(tasks, vars(self.caller).pop("waits", False))
            return
        self._scheduler.holds.append(None)
        self._lazy.put((tasks, set_length))
        if self._feeder_unstarted.acquire(blocking=False):
            threading.Thread(target=self._feed, name="shmbuf imap", daemon=True).start()

    def _submit(self, tasks: _Tasks, block: bool) -> int:
        scheduler, index = self._scheduler, -1
        for number, index, function, arguments, keywords in tasks:
            if scheduler.aborted:
                break
            job = self._results[number], index
            if function is _standard._helper_reraises_exception:  # the iterable has raised
                scheduler.enqueue(job, arguments[0])
            else:
                scheduler.submit(job, (function, arguments, keywords), block)
        return index + 1

    def _feed(self) -> None:
        """The iterable of an `imap` may be endless, or wait for the caller."""
        while item := self._lazy.get():
            try:
                item[1](self._submit(item[0], True))
            finally:
                del item
                self._scheduler.holds.pop()
                self._scheduler.wake()

    def close(self) -> None:
        self._lazy.put(None)


def _terminate(scheduler: _Scheduler, tasks: _TaskQueue) -> None:
    scheduler.abort()
    tasks.close()
    scheduler.join()


def _make_process(make: Callable[..., BaseProcess], context: Any, **options: Any) -> BaseProcess:
    process = make(context, **options)
    process.name = process.name.replace("Process", "PoolWorker")
    process.daemon = True
    return process


class Pool(multiprocessing.pool.Pool):
    """A stand-in for `multiprocessing.Pool`. A task whose worker dies raises `shmbuf.PeerDied`."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        self._state = _standard.INIT
        size = self._processes = default_size() if processes is None else processes
        if size < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._ctx = context or multiprocessing.get_context()
        self._cache: dict[int, Any] = {}
        self._scheduler = scheduler = _Scheduler(
            functools.partial(_make_process, self.Process, self._ctx),
            size,
            _Worker(size, initializer, initargs, maxtasksperchild),
        )
        self._taskqueue = _TaskQueue(scheduler, self._cache)
        self._terminate = Finalize(self, _terminate, (scheduler, self._taskqueue), exitpriority=15)
        try:
            scheduler.start_workers()
            scheduler.start()
        except BaseException:
            self._terminate()
            raise
        self._state = _standard.RUN

    @property
    def _pool(self) -> list[BaseProcess]:
        with self._scheduler.processes_lock:
            return list(self._scheduler.processes.values())

    def _repopulate_pool(self) -> None:
        self._scheduler.wake()

    def _run_now(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._taskqueue.caller.waits = True
            result = method(*arguments)
        finally:
            vars(self._taskqueue.caller).clear()
        return result.get()

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Any = (),
        kwds: Any = {},  # noqa: B006
        callback: Callable[[Any], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> _ApplyResult:
        self._check_running()  # type: ignore[attr-defined]
        result = _ApplyResult(self, callback, error_callback)
        result._scheduler = self._scheduler
        tag = self._scheduler.submit((result, 0), (func, args, kwds))
        if callback is None and error_callback is None:
            result._tag = tag
        return result

    def map(self, func: Callable[..., Any], iterable: Any, chunksize: int | None = None) -> Any:
        return self._run_now(self.map_async, func, iterable, chunksize)

    def starmap(self, func: Callable[..., Any], iterable: Any, chunksize: int | None = None) -> Any:
        return self._run_now(self.starmap_async, func, iterable, chunksize)

    def close(self) -> None:
        if self._state == _standard.RUN:
            self._state = _standard.CLOSE
            self._taskqueue.close()
            self._scheduler.close()

    def join(self) -> None:
        if self._state == _standard.RUN:
            raise ValueError("Pool is still running")
        self._scheduler.join()
