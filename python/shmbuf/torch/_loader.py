"""A stand-in for PyTorch's DataLoader."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ._device import DeviceIterator
from ._iterator import mark_only_when_profiled
from ._transport import Transport

T_co = TypeVar("T_co", covariant=True)


class _Settings:
    """A loader as its iterator sees it. A copy would run a subclass's `__del__` and other hooks."""

    def __init__(self, loader: object, transport: Transport, pin_memory: bool) -> None:
        self._loader = loader
        self.multiprocessing_context = transport
        self.pin_memory = pin_memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """PyTorch's DataLoader, whose workers collate into shared memory that is used again and again.

    It takes the same arguments and yields the same batches. With `device`, it yields them there.
    """

    # Lightning reads this signature to rebuild a loader, so the positional arguments are named.
    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        device: torch.device | str | int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            **kwargs,
        )
        self.__device = None if device is None else torch.device(device)
        if device is not None:
            self.device = device  # for Lightning to read; many subclasses have their own
        if self.__gpu() and not torch.cuda.is_available():
            raise ValueError(f"device is '{device}', but PyTorch finds no GPU")

    def __gpu(self) -> torch.device | None:
        return self.__device if self.__device and self.__device.type == "cuda" else None

    def __iter__(self) -> Any:
        batches = mark_only_when_profiled(super().__iter__())
        return batches if self.__device is None else DeviceIterator(batches, self.__device)

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return super()._get_iterator()
        gpu = self.__gpu()
        pins = bool(gpu) or (self.pin_memory and torch.cuda.is_available())
        context = self.multiprocessing_context or torch.multiprocessing
        transport = Transport(context, self.prefetch_factor or 0)

        settings: Any = _Settings(self, transport, self.pin_memory and not pins)
        self.check_worker_number_rationality()
        iterator = _MultiProcessingDataLoaderIter(settings)

        # Only now, as this starts CUDA, which workers that are forked afterwards cannot use.
        if pins:
            with torch.cuda.device(gpu):
                transport.pin_for(torch.cuda.current_device())
        return iterator
