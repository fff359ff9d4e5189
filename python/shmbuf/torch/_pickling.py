"""Reduces every kind of PyTorch tensor to plain ones, which a pickled batch takes."""

import copyreg
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import shmbuf

from ..multiprocessing._pickling import (
    REDUCERS,
    STANDARD_PROTOCOL,
    Call,
    Packing,
    is_from_signal_handler,
    part,
)
from ._private import private

_STATE, _LAZY = "send a tensor's subclass or attributes", "send a conjugate or negated view"
_get_state = private("torch._utils._get_obj_state", _STATE)
_set_state = private("torch._utils._set_obj_state", _STATE)
_get_lazy_bits = private("torch._utils.get_tensor_metadata", _LAZY)
_set_lazy_bits = private("torch._utils.set_tensor_metadata", _LAZY)

_SHARED = "keep a tensor in PyTorch's shared memory"
_reduce_storage, _cache, _WeakReference, _from_cache, _from_fd = (
    private(f"torch.multiprocessing.reductions.{name}", _SHARED)
    for name in (
        "reduce_storage",
        "shared_cache",
        "StorageWeakRef",
        "storage_from_cache",
        "rebuild_storage_fd",
    )
)

_LARGEST_SNAPSHOT = 256 * 2**20
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Otherwise "cuda" tensors are left to PyTorch. Its ROCm builds use that name too.
_CUDA = shmbuf.cuda.is_built() and not torch.version.hip


def _descriptor_of(storage: torch.UntypedStorage) -> int:
    """-1 if it has none, as under the "file_system" strategy."""
    if not (_WeakReference and _from_cache and _from_fd) or not storage.nbytes():
        return -1
    try:
        return int(storage._get_shared_fd())  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError) as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
            raise
        return -1


def _load_storage(key: tuple[int, int], size: int, descriptor: Any) -> Any:
    storage = _from_cache(torch.UntypedStorage, key)
    return _from_fd(torch.UntypedStorage, descriptor, size) if storage is None else storage


def _rebuild_dense(data: torch.Tensor, dtype: torch.dtype, axes: Any, lazy_bits: Any) -> Any:
    """`axes` are the shape and the strides, if `data` is only the tensor's bytes."""
    offset = data.storage_offset() * data.itemsize // dtype.itemsize
    tensor = _view_of(data.untyped_storage(), dtype, offset, *(axes or _layout_of(data)[1:]))
    if lazy_bits:
        _set_lazy_bits(tensor, lazy_bits)
    return tensor


def _finish_tensor(tensor: torch.Tensor, kind: Any, requires_grad: bool) -> torch.Tensor:
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    return tensor.requires_grad_(requires_grad)


def _rebuild_storage(data: torch.Tensor) -> torch.UntypedStorage:
    return data.untyped_storage()


def _fetch_storage(
    rebuild: Callable[..., torch.UntypedStorage], arguments: tuple[Any, ...]
) -> torch.UntypedStorage | None:
    """PyTorch fetches the descriptor of shared memory from the process that sent it."""
    try:
        return rebuild(*arguments)
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        if is_from_signal_handler(error):
            raise
        return None


def _rebuild_shared(
    storage: torch.UntypedStorage | None,
    dtype: torch.dtype,
    layout: tuple[Any, ...],
    snapshot: torch.Tensor | None,
) -> torch.Tensor:
    if storage is not None:
        return _view_of(storage, dtype, *layout)
    if snapshot is None:
        raise ConnectionError("the producer of a large tensor in PyTorch's shared memory has ended")
    message = "a tensor in PyTorch's shared memory arrives as a copy, as its producer has ended"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return snapshot


def _view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _span_of(tensor: torch.Tensor) -> int:
    """Elements of the storage from the tensor's first to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0


def _rebuild_sparse(parts: Any, shape: Any, layout: torch.layout, coalesced: bool) -> torch.Tensor:
    options: dict[str, Any] = {"device": parts[0].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, **options)
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, **options
    )


def _reduce_sparse(tensor: torch.Tensor) -> Call:
    layout = tensor.layout
    if layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    coalesced = layout == torch.sparse_coo and tensor.is_coalesced()
    return Call(_rebuild_sparse, parts, tensor.shape, layout, coalesced)


def _has_own_pickling(kind: type) -> bool:
    if kind in (torch.Tensor, torch.nn.Parameter):
        return False
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")
    registered = kind in copyreg.dispatch_table or kind in REDUCERS
    return registered or any(getattr(kind, h) is not getattr(torch.Tensor, h) for h in hooks)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


class TensorReducer:
    """Serves the pickling of one object."""

    def __init__(self, packing: Packing) -> None:
        self.batch = packing.batch
        self.for_queue = packing.for_queue
        self.smallest_shared = packing.smallest_shared
        self.mail = packing.mail
        self.shared_storages: dict[int, Call] = {}  # by address

    def reduce(self, obj: torch.Tensor | torch.UntypedStorage) -> Any:
        if (number := self.batch.add(obj)) is not None:
            return part, (number,)
        if not self._carries(obj.device):
            return NotImplemented
        if isinstance(obj, torch.UntypedStorage):
            return _rebuild_storage, (self._carry(_view_of(obj, torch.uint8)),)
        return NotImplemented if _has_own_pickling(type(obj)) else self._reduce_tensor(obj)

    def _carries(self, device: torch.device) -> bool:
        return device.type == "cpu" or (self.for_queue and device.type == "cuda" and _CUDA)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        is_subclass = kind not in REDUCERS
        if not is_subclass and tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a tensor that is part of an autograd graph cannot go to another process; "
                "detach() it first"
            )
        if not is_dense(tensor):
            if is_subclass or tensor.is_quantized or tensor.is_mkldnn or tensor.is_nested:
                return tensor.__reduce_ex__(STANDARD_PROTOCOL)

            # That way, the receiver would keep a sparse tensor for ever, for torch.load to check.
            return _finish_tensor, (_reduce_sparse(tensor.detach()), kind, tensor.requires_grad)
        torch.utils.hooks.warn_if_has_hooks(tensor)

        # As with PyTorch's queues, only a subclass arrives lazily conjugated or negated.
        is_bare = kind is torch.Tensor and not tensor.requires_grad and not vars(tensor)
        data = tensor if is_bare else tensor.as_subclass(torch.Tensor).detach()
        lazy_bits = _get_lazy_bits(data) if data.is_conj() or data.is_neg() else {}
        if lazy_bits and not is_subclass:
            values = data.as_strided((_span_of(data),), (1,)).resolve_conj().resolve_neg()
            data, lazy_bits = values.as_strided(data.shape, data.stride()), {}

        dense = None if lazy_bits else self._carry(data)
        if dense is None:
            dense = self._carry_bits(data, lazy_bits)
        if is_bare and isinstance(dense, Call):
            return dense.__reduce__()
        arguments = dense, kind, tensor.requires_grad
        state = _get_state(tensor) if is_subclass or vars(tensor) else None
        if not state:
            return _finish_tensor, arguments
        return _finish_tensor, arguments, state, None, None, _set_state

    def _carry_bits(self, data: torch.Tensor, lazy_bits: Any) -> object:
        """Carry a tensor as integers of its dtype's size, or failing that as a run of bytes."""
        storage, size, axes = data.untyped_storage(), data.itemsize, None
        offset, *layout = _layout_of(data)
        bits = _view_of(storage, _INTEGER_OF_SIZE.get(size, data.dtype), offset, *layout)
        carried = self._carry(bits)
        if carried is None:  # it has too many axes
            raw = _view_of(storage, torch.uint8, offset * size, (_span_of(data) * size,))
            carried, axes = self._carry(raw), layout
        return Call(_rebuild_dense, carried, data.dtype, axes, lazy_bits)

    def _carry(self, data: torch.Tensor) -> object:
        """What to pickle for a plain tensor, or None if the batch cannot take it."""
        if not (data.is_cpu and data.is_shared() and data.nbytes >= self.smallest_shared):
            return data if self.batch.add(data) is not None else None
        storage, layout = data.untyped_storage(), _layout_of(data)
        if self.mail is not None and _descriptor_of(storage) >= 0:
            return Call(_view_of, self._once(storage, self._mail), data.dtype, *layout)
        if _INTEGER_OF_SIZE.get(data.itemsize, data.dtype) != data.dtype:
            return None  # DLPack lacks some dtypes

        # It goes PyTorch's way, which needs the producer; a loader's worker stays. Only this view
        # is copied, since it may be one row of a large buffer. By way of DLPack, the same bytes no
        # longer count as shared.
        by_name = torch.multiprocessing.get_sharing_strategy() == "file_system"
        copied = data.nbytes <= _LARGEST_SNAPSHOT if self.for_queue else not by_name
        snapshot = from_dlpack(data) if copied else None
        if snapshot is not None and self.batch.add(snapshot) is None:
            return None
        if copied and not self.for_queue:
            return snapshot
        fetched = self._once(storage, lambda each: Call(_fetch_storage, *_reduce_storage(each)))
        return Call(_rebuild_shared, fetched, data.dtype, layout, snapshot)

    def _once(self, storage: torch.UntypedStorage, reduce: Callable[[Any], Call]) -> Call:
        if (address := storage.data_ptr()) not in self.shared_storages:
            self.shared_storages[address] = reduce(storage)
        return self.shared_storages[address]

    def _mail(self, storage: torch.UntypedStorage) -> Call:
        assert self.mail is not None
        fd = _descriptor_of(storage)
        status = os.fstat(fd)
        key = status.st_ino, status.st_dev

        # As with PyTorch's queues, a storage that comes back to this process is not mapped again.
        known = _cache.get(key)
        if known is None or known.expired():
            _cache[key] = _WeakReference(storage)
        return Call(_load_storage, key, storage.nbytes(), self.mail.add(fd, storage))
