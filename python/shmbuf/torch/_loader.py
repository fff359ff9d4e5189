"""A stand-in for PyTorch's DataLoader."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.utils.data

from ._context import context_property
from ._device import DeviceIterator
from ._iterator import mark_only_when_profiled

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """PyTorch's DataLoader, whose workers collate into shared memory that is used again and again.

    It takes the same arguments and yields the same batches. With `device`, it yields them there.

    `device` reaches tensors in mappings, lists, tuples and dataclasses, and calls `to(device)` on
    any object that has it. Asking for such a batch while a CUDA graph is being captured raises
    RuntimeError. With `pin_memory`, tensors of 32 KiB or less are copied to PyTorch's pinned
    memory.

    In a `collate_fn`, `torch.stack(tensors)` of 128 KiB or more of contiguous tensors writes
    straight to shared memory, from a worker's second batch on. A tensor of 256 KiB or more in
    PyTorch's shared memory stays shared unless batches are pinned, so an edit reaches the dataset,
    as with PyTorch's loader. A small tensor that overlaps a larger one stays in that one's memory.

    A view with wide gaps is contiguous only where it was, and shares memory with others only if a
    tensor that fills the gaps comes with it. Unlike PyTorch's loader, this keeps the values of a
    lazily conjugated, negated or quantized tensor, a tensor's Python attributes, and a sparse
    tensor's `requires_grad`.

    A signal handler that raises inside the sampler or the count of batches, which are PyTorch's
    code, can cost a batch, as it does there.
    """

    # A library that rebuilds the loader from its attributes, as Accelerate does, copies this too.
    multiprocessing_context = context_property(installed=False)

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
        if self.__device and self.__device.type == "cuda":
            if not torch.cuda.is_available():
                raise ValueError(f"device is '{device}', but PyTorch finds no GPU")
            self._shmbuf_gpu = self.__device  # the context pins for it

    def __iter__(self) -> Any:
        batches = mark_only_when_profiled(super().__iter__())
        return batches if self.__device is None else DeviceIterator(batches, self.__device)
