"""Delivering a loader's batches on a device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any, Self

import torch

from ..multiprocessing._pickling import is_from_signal_handler
from ._transport import Results


def _remake(container: Any, contents: Any) -> Any:
    """As in PyTorch's pinning, a type that cannot be made from its contents becomes a plain one."""
    try:
        return type(container)(contents)
    except TypeError as error:
        if is_from_signal_handler(error):
            raise
        return contents


def move(batch: Any, device: torch.device) -> Any:
    """`batch` with its tensors on `device`. An object with a `to` method moves itself."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(type(batch), "to", None)):
        moved = batch.to(device)
        return batch if moved is None else moved
    if isinstance(batch, Mapping):
        items = {key: move(value, device) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return _remake(batch, items)
        moved = copy.copy(batch)
        moved.update(items)
        return moved
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                object.__setattr__(record, field.name, move(getattr(batch, field.name), device))
        return record
    if isinstance(batch, list):
        moved = copy.copy(batch)
        moved[:] = [move(value, device) for value in batch]
        return moved
    if isinstance(batch, tuple):
        values = [move(value, device) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else _remake(batch, values)
    return batch


@functools.cache
def _copy_stream(ordinal: int) -> torch.cuda.Stream:
    """PyTorch caches freed memory by stream, so a new one each epoch would strand its batches."""
    return torch.cuda.Stream(ordinal)


class DeviceIterator(Iterator[Any]):
    """The next batch, if a worker has sent it, goes to the GPU while the caller uses this one."""

    def __init__(self, batches: Iterator[Any], device: torch.device) -> None:
        self._batches = batches
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            with torch.cuda.device(device):
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = _copy_stream(self._device.index)
        self._fetched: list[Any] = []  # the batch whose delivery a signal handler cut short
        self._ahead: tuple[Any, Callable[[], Any]] | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        assert isinstance(self._batches, Sized)
        return len(self._batches)

    def __next__(self) -> Any:
        if self._stream is not None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("cannot deliver a batch while a CUDA graph is being captured")
        if not self._fetched:
            self._fetched = [self._batches.__next__()]  # after next(), a handler could run
        try:
            batch, ahead = self._fetched[0], self._ahead
            moved = (ahead[1] if ahead and ahead[0] is batch else self._start(batch))()
        except Exception as error:
            if not is_from_signal_handler(error):
                self._fetched = []
            raise
        self._start_next()
        self._fetched = []
        return moved

    def _start_next(self) -> None:
        """Bypass PyTorch's iterator: advancing it would run the sampler a batch early."""
        self._ahead = None
        batches: Any = self._batches
        results = getattr(batches, "_data_queue", None)
        if not isinstance(results, Results) or batches._shutdown:
            return
        index = batches._rcvd_idx if getattr(batches, "_in_order", True) else None
        early = batches._task_info.get(index, ())[1:]
        batch = early[0] if early else results.peek(index)
        try:
            self._ahead = batch, self._start(batch)
        except Exception as error:  # it is raised again in that batch's turn
            if is_from_signal_handler(error):
                raise

    def _start(self, batch: Any) -> Callable[[], Any]:
        if self._stream is None:
            moved = move(batch, self._device)
            return lambda: moved

        # The copy may reuse the memory of an earlier batch, which queued work may still read.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            moved = move(batch, self._device)
        arrived = self._stream.record_event()

        def deliver() -> Any:
            torch.cuda.current_stream(self._device).wait_event(arrived)
            return moved

        return deliver
