"""The trainer's side of a loader: a multiprocessing context for PyTorch's own iterator.

Indices go to each worker by a queue, which takes them before the worker has started and never
blocks. Batches come back by one channel, which lends the workers' pool memory.
"""

import os
import queue
import secrets
import time
from collections.abc import Callable
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.pin_memory import pin_memory

import shmbuf

from . import _native
from ._parcel import pack_task, unpack
from ._worker import Worker

# How often a waiting trainer looks whether its workers are still there.
_CHECK_SECONDS = 0.2

_LEAST_DEPTH = 16
_GREATEST_DEPTH = 16384

# The prefetch factor is what bounds the queues of indices and of spilled batches.
_NO_BUDGET = 2**62
_SPILL_CACHE = 256 * 2**20


class _Tasks:
    """One worker's index queue."""

    process: BaseProcess

    def __init__(self) -> None:
        self.indices = _native.RawQueue(0, _NO_BUDGET)
        self.spill = _native.RawQueue(0, _NO_BUDGET, _SPILL_CACHE)
        self.dismissed = False
        self._trainer = os.getpid()

    def put(self, task: object) -> None:
        # A forked child that finalizes its copy of the iterator must not dismiss the worker.
        if task is None and os.getpid() != self._trainer:
            return
        self.dismissed = task is None
        self.indices.put(pack_task(task), 0)

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        if os.getpid() == self._trainer:
            del self.indices, self.spill


class _Results:
    """The result queue, and the event that tells the workers to stop."""

    def __init__(self, depth: int) -> None:
        self.name = f"loader-{os.getpid()}-{secrets.token_hex(6)}"
        self.workers: list[_Tasks] = []
        self.pin_ordinal = -1
        self._channel = shmbuf.listen(self.name, depth=depth, stay_open=True)
        self._done = False
        self._woken = False

    def get(self, timeout: float) -> tuple[Any, Any]:
        parts = self._receive(timeout) or self._wait(timeout - _CHECK_SECONDS)
        result: tuple[Any, Any] = unpack(parts)
        return result if self.pin_ordinal < 0 else (result[0], self._pin(result[1]))

    def _receive(self, timeout: float) -> list[Any] | None:
        timeout = timeout if timeout < _CHECK_SECONDS else _CHECK_SECONDS
        try:
            parts = _native.receive(self._channel, timeout, self.pin_ordinal)
        except (TimeoutError, shmbuf.PeerDied):
            return None
        return self.workers[parts].spill.get(0, True) if isinstance(parts, int) else parts

    def _wait(self, timeout: float) -> list[Any]:
        end = time.monotonic() + timeout
        while not self._woken:
            for worker in self.workers:
                if not worker.dismissed and not worker.process.is_alive():
                    pid, code = worker.process.pid, worker.process.exitcode
                    raise shmbuf.PeerDied(f"the worker with pid {pid} ended with status {code}")
            if (left := end - time.monotonic()) <= 0:
                break
            if parts := self._receive(left):
                return parts
        raise queue.Empty

    def _pin(self, batch: object) -> object:
        """Large tensors are pinned already. This reaches the small ones, and custom batch types."""
        try:
            with torch.cuda.device(self.pin_ordinal):
                return pin_memory(batch)
        except Exception:
            return ExceptionWrapper(where=f"while pinning for device {self.pin_ordinal}")

    def put(self, _: object) -> None:
        """Wakes the thread with which PyTorch pins memory for accelerators other than CUDA."""
        self._woken = True

    def set(self) -> None:
        self._done = True
        self._channel.close()

    def is_set(self) -> bool:
        return self._done

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass


class Transport(BaseContext):
    """PyTorch asks for the result queue first, and then for each worker a queue and a process."""

    def __init__(self, context: Any, prefetch_factor: int) -> None:
        self._context = context
        self._depth = min(max(prefetch_factor + 2, _LEAST_DEPTH), _GREATEST_DEPTH)
        self._results = _Results(self._depth)
        self._gave_results = False

    def pin_for(self, ordinal: int) -> None:
        self._results.pin_ordinal = ordinal

    def Queue(self, maxsize: int = 0) -> Any:
        if not self._gave_results:
            self._gave_results = True
            return self._results
        self._results.workers.append(_Tasks())
        return self._results.workers[-1]

    def Event(self) -> Any:
        return self._results

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> BaseProcess:
        results = self._results
        tasks, number = results.workers[-1], len(results.workers) - 1
        worker = Worker(number, results.name, self._depth, tasks.indices, tasks.spill)
        arguments = [worker if each is results or each is tasks else each for each in args]
        process: BaseProcess = self._context.Process(target=worker.run, args=(target, arguments))
        tasks.process = process
        return process
