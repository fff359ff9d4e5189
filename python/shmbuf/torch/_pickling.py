"""Turns any picklable object into a pickled batch, with its tensors beside the pickle, and back."""

import copyreg
import io
import itertools
import pickle
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import shmbuf

from ._native import LARGEST_INLINE, PickledBatch, RawQueue, Reference
from ._private import private
from ._storages import SharedStorages, descriptor_of, load_storages, reduce_storage

_STATE, _LAZY = "send a tensor's subclass or attributes", "send a conjugate or negated view"
_get_state = private("torch._utils._get_obj_state", _STATE)
_set_state = private("torch._utils._set_obj_state", _STATE)
_get_lazy_bits = private("torch._utils.get_tensor_metadata", _LAZY)
_set_lazy_bits = private("torch._utils.set_tensor_metadata", _LAZY)

# That of PyTorch's queues. It decides the flags and the byte order in which an array arrives.
_PROTOCOL = pickle.DEFAULT_PROTOCOL

# No pickle starts with these. The first stands for the object that is part 0. After the second
# comes a pickle of what finds the shared storages, and then the object's.
_FIRST_PART, _HAS_STORAGES = b"\1", b"\2"

_SCALARS = {type(None), bool, int, float, str, bytes}
_LARGEST_SNAPSHOT = 256 * 2**20
_SMALLEST_SHARED_IN_BATCH = 256 * 2**10  # a worker copies a smaller tensor sooner than it shares it
_NEVER = 2**63
_PICKLE_BYTES_PER_TENSOR = 150  # past this, a persistent_id costs more than it saves
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A ForkingPickler would copy this table, which takes longer than pickling a batch does.
_REDUCERS: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]

# Otherwise "cuda" tensors are left to PyTorch. Its ROCm builds use that name too.
_CUDA = shmbuf.cuda.is_built() and not torch.version.hip

# PyTorch has imported NumPy, if that is installed.
_NDARRAY: Any = getattr(sys.modules.get("numpy"), "ndarray", None)


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler may raise anything, anywhere. Python calls it with the frame it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if value is caller or (type(value) is tuple and any(v is caller for v in value)):
                return True
    return not isinstance(error, Exception)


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


def _part(number: int) -> Any:
    """_Unpickler puts a batch's own function in place of this one."""
    raise pickle.UnpicklingError(f"part {number} of a batch is missing")


def _rebuild_small_array(shape: tuple[int, ...], dtype: Any, data: bytes) -> Any:
    return _NDARRAY(shape, dtype, data).copy()


def _reduce_array(array: Any, batch: PickledBatch) -> Any:
    """What NumPy's own pickling gives, in less time, and without copies of a large array."""
    dtype, flags = array.dtype, array.flags
    if _PROTOCOL >= 5 and not (flags.writeable and flags.forc):
        return NotImplemented
    if array.nbytes <= LARGEST_INLINE:
        if dtype.isbuiltin == 1 and dtype.kind in "biufc" and flags.c_contiguous and array.size:
            return _rebuild_small_array, (array.shape, dtype, array.tobytes())
        return NotImplemented
    if dtype.hasobject or not dtype.isnative:
        return NotImplemented
    order = "F" if flags.fnc else "C"
    data = _Call(_part, batch.add(pickle.PickleBuffer(array.ravel(order).view("uint8"))))
    return _NDARRAY, (array.shape, dtype, data, 0, None, order)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _rebuild_sparse(parts: Any, shape: Any, layout: torch.layout, coalesced: bool) -> torch.Tensor:
    options: dict[str, Any] = {"device": parts[0].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, **options)
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, **options
    )


def _reduce_sparse(tensor: torch.Tensor) -> _Call:
    layout = tensor.layout
    if layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    coalesced = layout == torch.sparse_coo and tensor.is_coalesced()
    return _Call(_rebuild_sparse, parts, tensor.shape, layout, coalesced)


def _has_own_pickling(kind: type) -> bool:
    if kind in (torch.Tensor, torch.nn.Parameter):
        return False
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")
    registered = kind in copyreg.dispatch_table or kind in _REDUCERS
    return registered or any(getattr(kind, h) is not getattr(torch.Tensor, h) for h in hooks)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


_hints = types.SimpleNamespace(mostly_tensors=True)


class _Pickler(pickle.Pickler):
    """The batch takes the plain tensors. This reduces the other kinds to plain ones.

    A `persistent_id` hands a tensor over in half the time that `reducer_override` takes, but it is
    called for each number in a list too. So one is set only if the last object was mostly tensors.
    """

    batch: PickledBatch
    for_queue: bool
    smallest_shared: int
    has_mailboxes: bool
    shared_storages: dict[int, _Call]  # by address
    mailed: dict[int, torch.UntypedStorage]  # by the number of the part that stands in for each

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _NDARRAY and kind not in _REDUCERS and kind not in copyreg.dispatch_table:
            return _reduce_array(obj, self.batch)
        if kind is torch.Tensor or kind is shmbuf.Tensor:
            number = self.batch.add(obj)
            if number is not None:
                return _part, (number,)
        is_tensor = isinstance(obj, torch.Tensor)
        if is_tensor and self._carries(obj.device) and not _has_own_pickling(kind):
            return self._reduce_tensor(obj)
        if kind is torch.UntypedStorage and self._carries(obj.device):
            return _rebuild_storage, (self._carry(_view_of(obj, torch.uint8)),)
        if reduce := _REDUCERS.get(kind):
            return reduce(obj)
        return NotImplemented

    def _carries(self, device: torch.device) -> bool:
        return device.type == "cpu" or (self.for_queue and device.type == "cuda" and _CUDA)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        is_subclass = kind not in _REDUCERS
        if not is_subclass and tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a tensor that is part of an autograd graph cannot go to another process; "
                "detach() it first"
            )
        if not is_dense(tensor):
            if is_subclass or tensor.is_quantized or tensor.is_mkldnn or tensor.is_nested:
                return tensor.__reduce_ex__(_PROTOCOL)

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
        if is_bare and isinstance(dense, _Call):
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
        return _Call(_rebuild_dense, carried, data.dtype, axes, lazy_bits)

    def _carry(self, data: torch.Tensor) -> object:
        """What to pickle for a plain tensor, or None if the batch cannot take it."""
        if not (data.is_cpu and data.is_shared() and data.nbytes >= self.smallest_shared):
            return data if self.batch.add(data) is not None else None
        storage, layout = data.untyped_storage(), _layout_of(data)
        if self.has_mailboxes and descriptor_of(storage) >= 0:
            return _Call(_view_of, self._once(storage, self._mail), data.dtype, *layout)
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
        fetched = self._once(storage, lambda each: _Call(_fetch_storage, *reduce_storage(each)))
        return _Call(_rebuild_shared, fetched, data.dtype, layout, snapshot)

    def _once(self, storage: torch.UntypedStorage, reduce: Callable[[Any], _Call]) -> _Call:
        if (address := storage.data_ptr()) not in self.shared_storages:
            self.shared_storages[address] = reduce(storage)
        return self.shared_storages[address]

    def _mail(self, storage: torch.UntypedStorage) -> _Call:
        number = self.batch.add(pickle.PickleBuffer(b""))
        assert number is not None
        self.mailed[number] = storage
        return _Call(_part, number)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == __name__:
            return self.persistent_load
        return super().find_class(module, name)


def pack(
    obj: object, storages: SharedStorages | None = None, held: list[Reference] | None = None
) -> PickledBatch:
    """With `storages`, tensors in PyTorch's shared memory stay shared; for a loader, large ones.

    A queue passes `held`. It gets the reference to their mailbox, to disown once the item is in.
    """
    for_queue = held is not None
    smallest_shared = 0 if for_queue else _SMALLEST_SHARED_IN_BATCH if storages else _NEVER
    batch = PickledBatch(for_queue, smallest_shared)

    # A pickler of our own costs more than the rest of a put, and the commonest items need none.
    if type(obj) in _SCALARS:
        batch.finish(pickle.dumps(obj, _PROTOCOL))
        return batch
    if type(obj) is torch.Tensor and batch.add(obj) is not None:
        batch.finish(_FIRST_PART)
        return batch

    file = io.BytesIO()
    pickler = _Pickler(file, _PROTOCOL)
    pickler.batch, pickler.for_queue, pickler.smallest_shared = batch, for_queue, smallest_shared
    pickler.has_mailboxes, pickler.shared_storages, pickler.mailed = bool(storages), {}, {}
    if _hints.mostly_tensors:
        pickler.persistent_id = batch.add  # type: ignore[method-assign]
    pickler.dump(obj)
    data = file.getvalue()
    if storages and pickler.mailed:
        stored = storages.store(list(pickler.mailed.values()))
        if stored is None:
            return pack(obj, None, held)
        reference, ticket = stored
        data = _HAS_STORAGES + pickle.dumps((ticket, list(pickler.mailed)), _PROTOCOL) + data
        if held is None:
            reference.owned = False
        else:
            held.append(reference)
    _hints.mostly_tensors = batch.finish(data) * _PICKLE_BYTES_PER_TENSOR > len(data)
    return batch


def pack_task(task: object) -> PickledBatch:
    """The usual task, a number and a list of integers, needs no pickler of our own either."""
    indices = task[1] if type(task) is tuple else None
    if type(indices) is not list or not indices or type(indices[0]) is not int:
        return pack(task)
    batch = PickledBatch(False)
    batch.finish(pickle.dumps(task, _PROTOCOL))
    return batch


def unpack_first(
    taken: list[Any],
    storages: SharedStorages | None = None,
    copy: bool = False,
    finish: Callable[[Any], Any] | None = None,
) -> Any:
    """Unpickle a list's first batch, and remove it unless another try could succeed.

    Python runs signal handlers only at calls and loops, so none runs once the batch is removed.
    With `copy`, the result refers to none of shmbuf's shared memory.
    """
    reference = None
    try:
        parts = taken[0].parts(copy)
        if len(parts) == 1:
            result = pickle.loads(parts[0])
        elif len(parts) == 2 and type(parts[1]) is bytearray and parts[1] == _FIRST_PART:
            result = parts[0]
        else:
            file = io.BytesIO(parts[len(parts) - 1])
            if storages and file.read(1) == _HAS_STORAGES:
                ticket, numbers = pickle.load(file)
                reference = storages.find(ticket)
                parts.update(zip(numbers, load_storages(reference, ticket), strict=True))
            else:
                file.seek(0)
            unpickler = _Unpickler(file)
            unpickler.persistent_load = parts.__getitem__  # type: ignore[method-assign]
            result = unpickler.load()
        if finish:
            result = finish(result)
    except Exception as error:
        if not isinstance(error, MemoryError) and not is_from_signal_handler(error):
            del taken[0]
            if reference is not None:
                reference.owned = True
                reference = None  # the traceback keeps this frame
        raise
    del taken[0]
    if reference is not None:
        reference.owned = True
    return result


def _attach_queue(memory: Any, gpu: Any) -> RawQueue:
    return RawQueue(fd=memory.detach(), gpu_fd=gpu.detach() if gpu else -1)


def _reduce_queue(queue: RawQueue) -> Any:
    return _attach_queue, tuple(DupFd(fd) if fd >= 0 else None for fd in queue.descriptors())


ForkingPickler.register(RawQueue, _reduce_queue)
