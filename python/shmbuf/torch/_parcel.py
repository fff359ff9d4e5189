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


def _rebuild_shared_storage(
    rebuild: Callable[..., torch.UntypedStorage], arguments: tuple[Any, ...], snapshot: torch.Tensor
) -> torch.UntypedStorage:
    """PyTorch fetches the descriptor of shared memory from the process that sent it."""
    try:
        return rebuild(*arguments)
    except (ConnectionError, EOFError, FileNotFoundError):
        message = "a tensor in PyTorch's shared memory arrives as a copy, as its producer has ended"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return snapshot.untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage, stays_shared: bool) -> Any:
    # By way of DLPack, the same bytes no longer count as shared.
    data = from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
    if not stays_shared:
        return _rebuild_storage, (data,)
    if data.numel() > _LARGEST_SNAPSHOT:
        return reduce_storage(storage)
    return _rebuild_shared_storage, (*reduce_storage(storage), data)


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

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and not self._is_left_to_pytorch(obj):
            return self._reduce_tensor(obj)
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            return _reduce_storage(obj, self.leave_shared and obj.is_shared())
        reduce = _REDUCERS.get(type(obj))
        return reduce(obj) if reduce else NotImplemented

    def _is_left_to_pytorch(self, tensor: torch.Tensor) -> bool:
        if tensor.device.type != "cpu" or _has_own_pickling(type(tensor)):
            return True
        return self.leave_shared and is_dense(tensor) and bool(tensor.is_shared())

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a tensor that is part of an autograd graph cannot go to another process; "
                "detach() it first"
            )
        if is_dense(tensor):
            data = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
            data = data.view(_INTEGER_OF_SIZE.get(data.element_size(), data.dtype))
            if self.parcel.persistent_id(data) is not None:
                arguments = (data, tensor.dtype, type(tensor), tensor.requires_grad)
                return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes
        return tensor.__reduce_ex__(_PROTOCOL)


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
