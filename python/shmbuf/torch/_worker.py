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
from ._parcel import is_dense, pack, unpack

# How often an idle worker looks whether the trainer is still there.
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
        except (TimeoutError, ConnectionError, EOFError):
            return  # the trainer has finished already
        with self._channel:
            loop(*arguments)

    def get(self, timeout: float) -> Any:
        """The next task, or None for the end."""
        if self._done:
            return None
        parts = self._tasks.get(min(timeout, _CHECK_SECONDS))
        if parts is None and self._trainer_is_there():
            raise queue.Empty
        task = None if parts is None else unpack(parts)
        self._done = task is None
        return task

    def _trainer_is_there(self) -> bool:
        try:
            self._channel.recv(timeout=0)
        except TimeoutError:
            pass
        except (EOFError, shmbuf.PeerDied):
            return False
        return True

    def put(self, result: tuple[Any, Any]) -> None:
        try:
            self._send(result)
        except Exception:
            where = f"in DataLoader worker process {self._number}, sending a batch"
            self._send((result[0], ExceptionWrapper(where=where)))

    def _send(self, result: tuple[Any, Any]) -> None:
        parcel = pack(result)
        try:
            try:
                _native.send_parcel(self._channel, parcel)
            except MemoryError:
                # The trainer keeps the whole pool. It copies what is spilled to its own memory.
                self._spill.put(parcel, 0)
                _native.send_notice(self._channel, self._number)
        except (EOFError, shmbuf.PeerDied):
            self._done = True

    def is_set(self) -> bool:
        return self._done

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
