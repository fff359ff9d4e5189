"""The trainer's side of a loader: the queues and the event that its iterator is given.

Indices go to each worker by a queue, which takes them before the worker has started and never
blocks. Batches come back by one channel, which lends the workers' pool memory.
"""

import os
import queue
import secrets
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch

import shmbuf

from ..multiprocessing._mailboxes import Mailboxes
from ..multiprocessing._native import RawQueue
from ..multiprocessing._pickling import is_from_signal_handler, pack, unpack_first
from . import _native
from ._private import private
from ._worker import Worker, with_error

pin_memory = private("torch.utils.data._utils.pin_memory.pin_memory", "pin batches in place")

# How often a waiting trainer checks whether its workers are still there.
_CHECK_SECONDS = 0.2

_LEAST_DEPTH = 16
_GREATEST_DEPTH = 16384

# The prefetch factor is what bounds the queues of indices and of spilled batches.
_NO_BUDGET = 2**62


class _Tasks:
    """One worker's index queue."""

    process: BaseProcess

    def __init__(self) -> None:
        self.indices = RawQueue(0, _NO_BUDGET, gpu_fd=-1)
        self.spill = RawQueue(0, _NO_BUDGET, gpu_fd=-1)
        self.dismissed = False
        self._trainer = os.getpid()

    def put(self, task: object) -> None:
        # A forked child that finalizes its copy of the iterator must not dismiss the worker.
        if task is None and os.getpid() != self._trainer:
            return
        self.dismissed = task is None
        self.indices.requeue(pack(task, for_queue=False))

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        if os.getpid() == self._trainer:
            del self.indices, self.spill


def _raise_when_unpacked(error: Exception) -> Iterator[Any]:
    raise error
    yield


class Results:
    """The result queue, and the event that tells the workers to stop.

    A batch is in one of its lists at every point where a signal handler could raise.
    """

    def __init__(self, prefetch_factor: int, collate: object, pin_ordinal: int) -> None:
        self.name = f"loader-{os.getpid()}-{secrets.token_hex(6)}"
        self.workers: list[_Tasks] = []
        self.pin_ordinal = pin_ordinal
        self._depth = min(max(prefetch_factor + 2, _LEAST_DEPTH), _GREATEST_DEPTH)
        self._collate = collate
        self._with_state = False

        # Pinning would copy a shared tensor anyway, and a worker's copy is pinned in place.
        self._mailboxes = Mailboxes() if pin_ordinal < 0 else None
        self._channel = shmbuf.listen(self.name, depth=self._depth, stay_open=True)
        self._received: list[Any] = []  # a pickled batch, or the number of a worker that spilled
        self._spilled: list[Any] = []
        self._ready: list[tuple[Any, Any]] = []
        self._done = False
        self._woken = False

    def add_worker(self) -> _Tasks:
        self.workers.append(_Tasks())
        return self.workers[-1]

    def make_process(
        self, make: Callable[..., BaseProcess], loop: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> BaseProcess:
        """The newest worker's process, in which `loop` runs on the other ends of the queues."""
        tasks, number = self.workers[-1], len(self.workers) - 1
        self._with_state = getattr(loop, "__module__", "").startswith("torchdata.")
        worker = Worker(
            number,
            self.name,
            self._depth,
            tasks.indices,
            tasks.spill,
            self._mailboxes,
            self._with_state,
        )
        own = [worker if each is self or each is tasks else each for each in arguments]
        places = [place for place, each in enumerate(own) if each is self._collate]
        tasks.process = make(worker.run, (loop, own, places[0] if len(places) == 1 else None))
        return tasks.process

    def get(self, timeout: float) -> Any:
        try:
            if self._ready or self._fetch(timeout) or self._wait(timeout):
                result = self._ready[0]
                del self._ready[0]
                return result
        except queue.Empty as error:
            # A signal handler's. PyTorch would take it for a timeout, but not once it has a result.
            return _raise_when_unpacked(error)
        raise queue.Empty

    def peek(self, index: int | None) -> Any:
        """The batch with this index, or for None the next, if it has arrived."""
        while self._fetch(0):
            pass
        return next((batch for at, batch in self._ready if index in (at, None)), None)

    def _fetch(self, timeout: float) -> bool:
        received, spilled = self._received, self._spilled
        if not received and not spilled:
            timeout = timeout if timeout < _CHECK_SECONDS else _CHECK_SECONDS
            _native.receive(self._channel, received, timeout, self.pin_ordinal)
        if received and isinstance(received[0], int):
            if not spilled:
                self.workers[received[0]].spill.get(spilled, 0)
            del received[0]
        if not received and not spilled:
            return False
        pin = self._pin if self.pin_ordinal >= 0 else None
        self._ready += [unpack_first(spilled or received, self._mailboxes, bool(spilled), pin)]
        return True

    def _wait(self, timeout: float) -> bool:
        end = time.monotonic() + timeout - _CHECK_SECONDS
        while not self._woken:
            for worker in self.workers:
                if not worker.dismissed and not worker.process.is_alive():
                    pid, code = worker.process.pid, worker.process.exitcode
                    raise shmbuf.PeerDied(f"the worker with pid {pid} ended with status {code}")
            left = end - time.monotonic()
            if left <= 0:
                break
            if self._fetch(left):
                return True
        return False

    def _pin(self, result: tuple[Any, Any]) -> tuple[Any, Any]:
        """Large tensors are pinned already. This reaches the small ones, and custom batch types."""
        index, batch = result
        try:
            with torch.cuda.device(self.pin_ordinal):
                return index, pin_memory(batch)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            where = f"while pinning for device {self.pin_ordinal}"
            return with_error(result, where, self._with_state)

    def put(self, _: object) -> None:
        """Wakes the thread with which PyTorch pins memory for accelerators other than CUDA."""
        self._woken = True

    def set(self) -> None:
        self._done = True
        self._channel.close()
        self._mailboxes = None

    def is_set(self) -> bool:
        return self._done

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
