"""A loader's worker process. PyTorch's own loop runs in it, on this transport."""

import gc
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

import shmbuf

from . import _native
from ._pickling import is_dense, is_from_signal_handler, pack, unpack_first

# How often an idle worker checks whether the trainer is still there.
_CHECK_SECONDS = 0.2


def _collate_into_pool(batch: Any, *, collate_fn_map: Any = None) -> Any:
    sample = batch[0]
    if type(sample) is not torch.Tensor and is_dense(sample):
        sample = sample.as_subclass(torch.Tensor)
    stacked = _native.stack(sample, tuple(batch))
    if stacked is None:
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    out, filled = stacked
    return out if filled else torch.stack(batch, 0, out=out)


class Worker:
    """What PyTorch's loop takes for its index queue, its result queue and its "done" event."""

    def __init__(
        self,
        number: int,
        channel_name: str,
        depth: int,
        tasks: _native.RawQueue,
        spill: _native.RawQueue,
    ) -> None:
        self._number = number
        self._channel_name = channel_name
        self._depth = depth
        self._tasks = tasks
        self._spill = spill
        self._done = False

    def run(self, loop: Callable[..., None], arguments: list[Any]) -> None:
        # Garbage that came with the fork is the trainer's to finalize.
        gc.freeze()
        shmbuf.set_num_threads(1)

        # This reaches default_collate wherever it is called from, a user's collate function too.
        if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = _collate_into_pool
        try:
            self._channel = shmbuf.connect(self._channel_name, depth=self._depth, timeout=0)
        except (TimeoutError, ConnectionError, EOFError) as error:
            if is_from_signal_handler(error):
                raise
            return  # the trainer has finished already
        with self._channel:
            loop(*arguments)

    def get(self, timeout: float) -> Any:
        """The next task, or None for the end."""
        if self._done:
            return None
        taken: list[Any] = []
        if self._tasks.get(taken, min(timeout, _CHECK_SECONDS)):
            task = unpack_first(taken)
        elif _native.receive(self._channel, taken, 0, -1):
            raise queue.Empty
        else:
            task = None  # the trainer has gone
        self._done = task is None
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        try:
            self._send(result)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            where = f"in DataLoader worker process {self._number}, sending a batch"
            self._send((result[0], ExceptionWrapper(where=where)))

    def _send(self, result: tuple[Any, Any]) -> None:
        if not _native.send(self._channel, pack(result), self._spill, self._number):
            self._done = True

    def is_set(self) -> bool:
        return self._done

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
