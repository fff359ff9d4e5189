"""How an item becomes a record of a table, and how a table is pickled."""

import copyreg
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NoReturn

from ._native import PeerDied, _RecordTable, asarray

# A smaller array stays in the pickle, as a copy of it costs less than a mapping.
_SMALLEST_MAPPED = 256 * 1024


def _rebuild_dense(data: Any, dtype: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    torch = sys.modules["torch"]  # unpickling the dtype has imported it
    if data is None:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    else:
        tensor = torch.frombuffer(data, dtype=dtype).as_strided(shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_sparse(parts: Any, shape: Any, options: Any) -> Any:
    torch = sys.modules["torch"]
    make = torch.sparse_compressed_tensor if "layout" in options else torch.sparse_coo_tensor
    return make(*parts, shape, device="cpu", check_invariants=False, **options)


def _reduce_sparse(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """After PyTorch's own unpickling, it keeps the tensor for ever, for torch.load to check."""
    data, options = tensor.detach(), {"requires_grad": tensor.requires_grad}
    if data.layout == torch.sparse_coo:
        parts = [data._indices(), data._values()]
        options["is_coalesced"] = data.is_coalesced()
    else:
        if data.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [data.crow_indices(), data.col_indices(), data.values()]
        else:
            parts = [data.ccol_indices(), data.row_indices(), data.values()]
        options["layout"] = data.layout
    return _rebuild_sparse, (parts, tuple(data.shape), options)


def _reduce_dense(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """PyTorch's own pickle holds the whole storage, which for one row is the whole dataset."""
    data = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    data = data.detach().resolve_conj().resolve_neg()
    buffer = None
    if count := data.numel():
        axes = zip(data.shape, data.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in axes)
        if span > count:
            data, span = data.clone(), count
        buffer = pickle.PickleBuffer(asarray(data.as_strided((span,), (1,)).view(torch.uint8)))
    layout = tuple(data.shape), data.stride()
    return _rebuild_dense, (buffer, data.dtype, *layout, tensor.requires_grad)


def _has_own_pickling(torch: Any, kind: type) -> bool:
    hooks = ("__reduce_ex__", "__torch_dispatch__")
    overrides = any(getattr(kind, hook) is not getattr(torch.Tensor, hook) for hook in hooks)
    return overrides or kind in copyreg.dispatch_table


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    kind = type(tensor)
    if kind is not torch.Tensor and _has_own_pickling(torch, kind):
        return NotImplemented
    if not tensor.is_cpu or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
        return NotImplemented
    reduce = _reduce_dense if tensor.layout == torch.strided else _reduce_sparse
    rebuild, arguments = reduce(torch, tensor)
    state = torch._utils._get_obj_state(tensor)
    if kind is torch.Tensor and not state:
        return rebuild, arguments
    return torch._tensor._rebuild_from_type_v2, (rebuild, kind, arguments, state)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(obj, getattr(torch, "Tensor", ())):
            return _reduce_tensor(torch, obj)
        return NotImplemented


def _to_records(items: Iterable[object], first: int = 0) -> Iterator[list[Any]]:
    """Each item's pickle, and then the memory of its large arrays. One pickler serves them all."""
    file = io.BytesIO()
    mapped: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes < _SMALLEST_MAPPED:
            return True
        mapped.append(memory)
        return False

    pickler = _Pickler(file, 5, buffer_callback=stays_in_pickle)
    for index, item in enumerate(items, first):
        try:
            pickler.dump(item)
        except Exception as error:
            error.add_note(f"while pickling item {index} into shared memory")
            raise
        yield [file.getvalue(), *mapped]
        pickler.memo = {}  # clear_memo() would keep, and clear again, the largest item's table
        mapped.clear()
        file.seek(0)
        file.truncate()


def to_record(item: object, index: int) -> list[Any]:
    return next(_to_records([item], index))


def open_list(
    items: Iterable[object], name: str | None = None, timeout: float | None = None
) -> _RecordTable:
    return _RecordTable.open_list(_to_records(items), name, timeout)


def open_cache(
    length: int, budget: int, name: str | None = None, timeout: float | None = None
) -> _RecordTable:
    return _RecordTable.open_cache(length, budget, name, timeout)


class _LostTable:
    """Fails when it is used, as an exception in unpickling makes a pool wait for ever."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def load(self, *_: object) -> NoReturn:
        error = PeerDied(f"pid {self._pid} ended before the SharedList that it sent was received")
        error.pid = self._pid
        raise error

    info = load


def _attach(descriptor: Any, sender: int, info: dict[str, int]) -> _RecordTable | _LostTable:
    try:
        fd = descriptor.detach()
    except (ConnectionError, EOFError, FileNotFoundError):
        if info["is_cache"]:
            return open_cache(info["length"], info["budget"])
        return _LostTable(sender)
    return _RecordTable.attach(fd)


def reduce_by_reference(table: _RecordTable, share: Callable[[int], object] = DupFd) -> Any:
    info = table.info()
    return _attach, (share(info["fd"]), os.getpid(), info)


def _reduce_by_value(table: _RecordTable) -> Any:
    """Any other pickle may be loaded later, or on another machine."""
    info = table.info()
    if info["is_cache"]:
        return open_cache, (info["length"], info["budget"])
    return open_list, ([table.load(index) for index in range(info["length"])],)


ForkingPickler.register(_RecordTable, reduce_by_reference)
copyreg.pickle(_RecordTable, _reduce_by_value)
