"""Any picklable object as a parcel: a pickle, with its tensors beside it."""

import copyreg
import io
import pickle
import warnings
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.dlpack import from_dlpack

from ._native import Parcel, RawQueue

_PROTOCOL = 5
_LARGEST_SNAPSHOT = 256 * 2**20
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A ForkingPickler would copy this table, which takes longer than pickling a batch does.
_REDUCERS: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]


def _rebuild_tensor(
    data: torch.Tensor, dtype: torch.dtype, kind: type[torch.Tensor], requires_grad: bool
) -> torch.Tensor:
    data = data.view(dtype)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(data, requires_grad)
    return data.as_subclass(kind).requires_grad_(requires_grad)


def _rebuild_storage(data: torch.Tensor) -> torch.UntypedStorage:
    return data.untyped_storage()


def _fetch_storage(
    rebuild: Callable[..., torch.UntypedStorage], arguments: tuple[Any, ...]
) -> torch.UntypedStorage | None:
    """PyTorch fetches the descriptor of shared memory from the process that sent it."""
    try:
        return rebuild(*arguments)
    except (ConnectionError, EOFError, FileNotFoundError):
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
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _has_own_pickling(kind: type) -> bool:
    if kind in (torch.Tensor, torch.nn.Parameter):
        return False
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")
    return kind in copyreg.dispatch_table or any(
        getattr(kind, hook) is not getattr(torch.Tensor, hook) for hook in hooks
    )


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


class _Pickler(pickle.Pickler):
    """The parcel takes the plain tensors. This reduces the other kinds to plain ones."""

    parcel: Parcel
    leave_shared: bool
    shared_storages: dict[int, _Call]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and obj.is_cpu and not _has_own_pickling(type(obj)):
            return self._reduce_tensor(obj)
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            return _rebuild_storage, (self._carry(_view_of(obj, torch.uint8)),)
        reduce = _REDUCERS.get(type(obj))
        return reduce(obj) if reduce else NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a tensor that is part of an autograd graph cannot go to another process; "
                "detach() it first"
            )
        if is_dense(tensor):
            data = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
            data = data.view(_INTEGER_OF_SIZE.get(data.element_size(), data.dtype))
            if (carried := self._carry(data)) is not None:
                arguments = (carried, tensor.dtype, type(tensor), tensor.requires_grad)
                return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes
        return tensor.__reduce_ex__(_PROTOCOL)

    def _carry(self, data: torch.Tensor) -> object:
        """What to pickle for a plain tensor, or None if the parcel cannot take it."""
        if not (self.leave_shared and data.is_shared()):
            return data if self.parcel.persistent_id(data) is not None else None

        # Only this view is copied, since it may be one row of a large buffer.
        # By way of DLPack, the same bytes no longer count as shared.
        snapshot = from_dlpack(data) if data.nbytes <= _LARGEST_SNAPSHOT else None
        if snapshot is not None and self.parcel.persistent_id(snapshot) is None:
            return None
        storage = data.untyped_storage()
        if (address := storage.data_ptr()) not in self.shared_storages:
            self.shared_storages[address] = _Call(_fetch_storage, *reduce_storage(storage))
        layout = data.storage_offset(), tuple(data.shape), data.stride()
        return _Call(_rebuild_shared, self.shared_storages[address], data.dtype, layout, snapshot)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Unpickler(pickle.Unpickler):
    """Python 3.13.0 lets only a subclass's instance be given a `persistent_load`."""


def pack(obj: object, leave_shared: bool = False) -> Parcel:
    """With `leave_shared`, tensors in PyTorch's shared memory go its way, and so stay shared."""
    file = io.BytesIO()
    pickler = _Pickler(file, _PROTOCOL)
    pickler.parcel = parcel = Parcel(leave_shared)
    pickler.leave_shared = leave_shared
    pickler.shared_storages = {}
    pickler.persistent_id = parcel.persistent_id  # type: ignore[method-assign]
    pickler.dump(obj)
    parcel.finish(file.getvalue())
    return parcel


def pack_task(task: object) -> Parcel:
    """The usual task, a number and a list of integers, needs none of `pack`'s preparations."""
    indices = task[1] if type(task) is tuple else None
    if type(indices) is not list or not indices or type(indices[0]) is not int:
        return pack(task)
    parcel = Parcel(False)
    parcel.finish(pickle.dumps(task, _PROTOCOL))
    return parcel


def unpack(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return pickle.loads(parts[0])
    unpickler = _Unpickler(io.BytesIO(parts[-1]))
    unpickler.persistent_load = parts.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def _attach_queue(descriptor: Any) -> RawQueue:
    return RawQueue.attach(descriptor.detach())


ForkingPickler.register(RawQueue, lambda queue: (_attach_queue, (DupFd(queue.fileno()),)))
