"""What the extension module leaves to Python: other libraries' conventions."""

from __future__ import annotations

import importlib
import operator
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Tensor

_DLPACK_VERSION = (1, 3)
_PYTHON_DTYPES: dict[object, str] = {int: "int64", float: "float64", complex: "complex128"}


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type):
        numpy = sys.modules.get("numpy")
        if numpy and issubclass(dtype, numpy.generic):
            return str(numpy.dtype(dtype))
        return _PYTHON_DTYPES.get(dtype, dtype.__name__)
    return str(dtype).removeprefix("torch.")


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def device_ordinal(device: Any) -> int:
    """-1 for the host. A plain "cuda" is the current device of PyTorch or CuPy."""
    number = getattr(device, "id", device)
    if hasattr(number, "__index__") and number >= 0:
        return operator.index(number)
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]+))?", str(device))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or N, not {device!r}")
    if not match[1]:
        return -1
    if match[2]:
        return int(match[2])
    if torch := _torch_with_cuda():
        return int(torch.cuda.current_device())
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.runtime.getDevice()) if cupy else 0


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")


def current_stream(ordinal: int) -> int:
    """The stream that PyTorch, or else CuPy, has made current; 0 is the default one."""
    torch = _torch_with_cuda()
    if torch and (handle := torch.cuda.current_stream(ordinal).cuda_stream):
        return int(handle)
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else 0


def is_numpy_array_type(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(kind, numpy.ndarray)


def resolved(array: Any, for_writing: bool) -> Any:
    """`array`, or a copy if it is a PyTorch view whose memory does not hold its values."""
    if not hasattr(array, "is_neg") or not (array.is_neg() or array.is_conj()):
        return array
    if for_writing:
        raise ValueError("a conjugate or negated view cannot be written")
    return array.resolve_conj().resolve_neg()


def dlpack_capsule(array: Any, stream: int, for_writing: bool) -> object:
    if hasattr(array, "requires_grad"):
        array = resolved(array.detach(), for_writing)
    options = {"stream": stream} if stream else {}
    try:
        never_copy = {"copy": False} if for_writing else {}
        return array.__dlpack__(**options, **never_copy, max_version=_DLPACK_VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)


def torch_tensor_type() -> object:
    return importlib.import_module("torch").Tensor


def torch_from_capsule(capsule: object) -> object:
    return importlib.import_module("torch").from_dlpack(capsule)


def to_numpy(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> object:
    numpy = importlib.import_module("numpy")
    array = numpy.asarray(memoryview(tensor))
    if array.dtype.names:
        try:
            array = array.view(getattr(importlib.import_module("ml_dtypes"), tensor.dtype))
        except ImportError:
            raise TypeError(
                f"NumPy has no {tensor.dtype}; use astype('float32'), or install ml_dtypes"
            ) from None
    return numpy.array(array, dtype) if copy else numpy.asarray(array, dtype)


def tensor_repr(tensor: Tensor) -> str:
    parts = [f"{tensor.dtype} {tensor.shape} on {tensor.device}"]
    if tensor.readonly:
        parts.append("read-only")
    if tensor.spent:
        parts.append("spent")
    return f"<shmbuf.Tensor {', '.join(parts)}>"
