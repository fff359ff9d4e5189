"""Delivering a loader's batches on a device."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any, Self

import torch


def _remake(container: Any, contents: Any) -> Any:
    """As in PyTorch's pinning, a type that cannot be made from its contents becomes a plain one."""
    try:
        return type(container)(contents)
    except TypeError:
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
    """With `ahead`, the next batch is on its way to a GPU while the caller works on this one."""

    def __init__(self, batches: Iterator[Any], device: torch.device, ahead: bool) -> None:
        self._batches = batches
        self._device = device
        self._ahead = ahead
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            with torch.cuda.device(device):
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = _copy_stream(self._device.index)
        self._deliver_next: Callable[[], Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        assert isinstance(self._batches, Sized)
        return len(self._batches)

    def __next__(self) -> Any:
        deliver, self._deliver_next = self._deliver_next, None
        batch = (deliver or self._start())()
        if self._ahead:
            self._deliver_next = self._start_or_defer()
        return batch

    def _start_or_defer(self) -> Callable[[], Any]:
        """An exception, the end of the epoch included, waits for its turn."""
        try:
            return self._start()
        except Exception as error:
            errors = [error]

        def deliver() -> None:
            raise errors.pop()

        return deliver

    def _start(self) -> Callable[[], Any]:
        batch = next(self._batches)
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
