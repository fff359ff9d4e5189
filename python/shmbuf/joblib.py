"""Importing this registers the joblib backend "shmbuf": workers like loky's, on shared memory."""

# mypy: disable-error-code="import-untyped, import-not-found"

import functools
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from typing import Any

import joblib
from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    LokyBackend,
    ParallelBackendBase,
    SequentialBackend,
)
from joblib.externals.loky.backend import get_context
from joblib.externals.loky.process_executor import TerminatedWorkerError

from .multiprocessing._executor import ExecutorWorker, ProcessPoolExecutor
from .multiprocessing._pickling import Packing, is_from_signal_handler

try:
    from joblib.externals import cloudpickle
except ImportError:  # since joblib 1.6
    import cloudpickle

__all__ = ["ShmbufBackend"]

_IDLE_SECONDS = 300  # as loky's


class _Pickler(Packing, cloudpickle.Pickler):  # type: ignore[misc]
    standard_protocol = 5
    idle = None  # it remembers the globals of the functions that it has pickled

    def reducer_override(self, obj: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and type(obj) in (numpy.ndarray, numpy.memmap):
            # As with loky, a worker's writes to a memory-mapped file reach that file.
            mapped = _get_backing_memmap(obj)
            if isinstance(mapped, numpy.memmap) and mapped.filename and mapped.mode != "c":
                return _reduce_memmap_backed(obj, mapped)
        if type(obj) is not types.MethodType:  # whose function may have no name to be found by
            reduced = self.reduce(obj)
            if reduced is not NotImplemented:
                return reduced
        return super().reducer_override(obj)


class _TaskPickler(_Pickler):
    def dump(self, obj: object) -> None:
        try:
            super().dump(obj)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            message = f"could not pickle the task to send it to a worker: {error!r}"
            raise pickle.PicklingError(message) from error


class _Worker(ExecutorWorker):
    pickler: Any = _TaskPickler

    def run(self, number: int) -> None:
        self.pickler = _Pickler
        super().run(number)


class _Executor(ProcessPoolExecutor):
    _worker_class = _Worker


class _Workers:
    """The executor that outlasts a call, so that the next need not start processes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executor: _Executor | None = None
        self._settings: object = None

    def get(self, count: int, env: dict[str, str], options: dict[str, Any]) -> _Executor:
        initializer, initargs = options.get("initializer"), options.get("initargs", ())
        idle_seconds = options.get("idle_worker_timeout") or _IDLE_SECONDS
        settings = count, env, idle_seconds, initializer, [*map(id, initargs)]
        with self._lock:
            executor = self._executor
            if executor is None or settings != self._settings or executor._scheduler.aborted:
                base = get_context("loky")
                context = types.SimpleNamespace(
                    Process=functools.partial(base.Process, env=env),
                    get_start_method=base.get_start_method,
                )
                executor = _Executor(count, context, initializer, initargs)
                executor._scheduler.worker.idle_seconds = idle_seconds
                self._executor, self._settings = executor, settings
            return executor


_workers = _Workers()
os.register_at_fork(after_in_child=_workers.__init__)  # type: ignore[misc]


class ShmbufBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """It takes loky's options. Those that control memory mapping have no effect."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs
    _workers: Any = None

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        n_jobs = self.effective_n_jobs(n_jobs)
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self._options = getattr(self, "backend_kwargs", {}) | options
        self._workers = _workers.get(n_jobs, self._prepare_worker_env(n_jobs), self._options)
        self.parallel = parallel
        return n_jobs

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        future: Future[Any] = self._workers.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Any) -> Any:
        try:
            return future.result()
        except (BrokenExecutor, CancelledError) as error:
            if not future._scheduler.aborted and not future.cancelled():
                raise  # the task's own
            if not future._scheduler.closing:
                raise TerminatedWorkerError(str(error)) from None
            raise RuntimeError(
                "The executor underlying Parallel was ended by another call that shares its "
                "workers: that call failed, or its generator was dropped before its end"
            ) from None

    def terminate(self) -> None:
        self._workers = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.kill_workers()
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel, **self._options)


joblib.register_parallel_backend("shmbuf", ShmbufBackend)
