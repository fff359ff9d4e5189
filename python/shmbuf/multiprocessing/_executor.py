"""A stand-in for `concurrent.futures.ProcessPoolExecutor`."""

import concurrent.futures.process
import logging
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, ParamSpec, TypeVar

from ._scheduler import AtomicCondition, Scheduler, describe_end
from ._worker import Worker
from .pool import default_size

P = ParamSpec("P")
T = TypeVar("T")

_standard: Any = concurrent.futures.process

_started: "set[_Scheduler]" = set()
_exiting = False


def _finish_all() -> None:
    global _exiting
    _exiting = True
    schedulers = list(_started)
    for scheduler in schedulers:
        scheduler.close()
    for scheduler in schedulers:
        scheduler.join()


def _forget_all() -> None:
    global _exiting
    _exiting = False
    _started.clear()


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_all)


class ExecutorWorker(Worker):
    reported = BaseException

    def initialize(self) -> bool:
        try:
            return super().initialize()
        except BaseException:
            logger = logging.getLogger("concurrent.futures")
            logger.critical("Exception in initializer:", exc_info=True)
            return False

    def with_traceback(self, error: BaseException) -> object:
        return _standard._ExceptionWithTraceback(error, error.__traceback__)

    def sending_error(self, error: BaseException, value: object) -> object:
        return self.with_traceback(error)


class Future(concurrent.futures.Future[T]):
    _scheduler: "_Scheduler"
    _tag = 0

    def result(self, timeout: float | None = None) -> T:
        try:
            if self._state == "RUNNING" and not (self._done_callbacks or self._waiters):  # type: ignore[attr-defined]
                self._condition.__class__ = AtomicCondition
                timeout = self._scheduler.await_result(self._tag, timeout)
            return super().result(timeout)
        finally:
            del self  # an exception's traceback has this frame


class _Scheduler(Scheduler[Future[Any]]):
    broken = ""  # why

    def may_start(self, job: Future[Any]) -> bool:
        return job.set_running_or_notify_cancel()

    def complete(self, job: Future[Any], success: bool, value: Any) -> None:
        try:
            if success:
                job.set_result(value)
            else:
                job.set_exception(value)
        except InvalidStateError:  # it is cancelled, or a signal handler cut its completion short
            with job._condition:
                job._condition.notify_all()

    def worker_died(self, process: BaseProcess, state: int) -> None:
        self.receive_pending()
        if not self.aborted:
            self.broken = describe_end(process)
            self.abort()

    def start(self) -> None:
        _started.add(self)

        # A child of multiprocessing joins its own children before it runs threading's functions.
        self._at_exit = Finalize(None, _finish_all, exitpriority=20)
        super().start()

    def stopped(self) -> None:
        if self.aborted:
            self.broken = self.broken or "its workers were ended"
        self.fail_all()

    def fail_all(self) -> None:
        for future in self.take_jobs(True):
            self.complete(future, False, self.error())

    def error(self) -> BrokenProcessPool:
        return BrokenProcessPool(
            f"A process in the process pool was terminated abruptly: {self.broken}"
        )

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            self._at_exit.cancel()
            _started.discard(self)


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """A stand-in for `concurrent.futures.ProcessPoolExecutor`."""

    _worker_class = ExecutorWorker

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if mp_context is None:
            mp_context = multiprocessing.get_context("spawn" if max_tasks_per_child else None)
        forks = mp_context.get_start_method(allow_none=False) == "fork"
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child <= 0:
                raise ValueError("max_tasks_per_child must be >= 1")
            if forks:
                raise ValueError(
                    "max_tasks_per_child is incompatible with the 'fork' multiprocessing start "
                    "method; supply a different mp_context."
                )
        self._max_workers = size = max_workers or default_size()
        self._mp_context = mp_context
        self._start_lock = threading.RLock()
        worker = self._worker_class(size, initializer, initargs, max_tasks_per_child)
        self._scheduler = _Scheduler(mp_context.Process, size, worker)

        # A fork while the scheduler's thread runs could leave a lock held in the child.
        self._scheduler.on_demand = not forks
        weakref.finalize(self, self._scheduler.close).atexit = False

    @property
    def _processes(self) -> dict[int | None, BaseProcess]:  # type: ignore[override]
        return {process.pid: process for process in list(self._scheduler.processes.values())}

    @property
    def _executor_manager_thread(self) -> threading.Thread | None:  # type: ignore[override]
        return self._scheduler.thread

    @property
    def _broken(self) -> str:  # type: ignore[override]
        return self._scheduler.broken

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        scheduler = self._scheduler
        future: Future[T] = Future()
        try:
            scheduler.holds.append(None)
            if scheduler.broken:
                raise scheduler.error()
            if scheduler.closing or _exiting:
                when = "interpreter shutdown" if _exiting else "shutdown"
                raise RuntimeError(f"cannot schedule new futures after {when}")
            if not scheduler.started:
                self._start()
            future._scheduler = scheduler
            future._tag = scheduler.submit(future, (fn, args, kwargs))
        finally:
            scheduler.holds.pop()
        if scheduler.aborted:
            scheduler.fail_all()
        elif len(scheduler.processes) < scheduler.size:
            scheduler.start_workers()
        return future

    def _start(self) -> None:
        with self._start_lock:
            if not self._scheduler.started:
                try:
                    self._scheduler.start_workers()
                finally:
                    self._scheduler.start()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        scheduler = self._scheduler
        scheduler.close()
        if cancel_futures:
            for future in scheduler.take_jobs(False):
                future.cancel()
                future.set_running_or_notify_cancel()
            scheduler.wake()
        if wait:
            scheduler.join()

    def terminate_workers(self) -> None:
        """Cancel the futures that wait, and send SIGTERM to the workers."""
        self.shutdown(wait=False, cancel_futures=True)
        self._scheduler.abort(signal.SIGTERM)

    def kill_workers(self) -> None:
        """The same with SIGKILL."""
        self.shutdown(wait=False, cancel_futures=True)
        self._scheduler.abort(signal.SIGKILL)
