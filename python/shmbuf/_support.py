"""What the extension module leaves to Python: other libraries' conventions."""

from __future__ import annotations

import importlib
import io
import operator
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Message, Tensor

_DLPACK_VERSION = (1, 3)
_MOST_SHOWN = 8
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


def torch_stream(ordinal: int) -> int:
    torch = _torch_with_cuda()
    return int(torch.cuda.current_stream(ordinal).cuda_stream) if torch else 0


def _cupy_stream(ordinal: int) -> int:
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else 0


def current_stream(ordinal: int) -> int:
    """The stream that PyTorch, or else CuPy, has made current; 0 is the default one."""
    return torch_stream(ordinal) or _cupy_stream(ordinal)


def _is_from(array: object, library: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(library), kind, ()))


def home_stream(array: object, ordinal: int) -> int | None:
    """The stream on which its own library goes on using a GPU array, if that is known."""
    if _is_from(array, "torch", "Tensor"):
        return torch_stream(ordinal)
    return _cupy_stream(ordinal) if _is_from(array, "cupy", "ndarray") else None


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
    if _is_from(array, "torch", "Tensor") and array.is_cuda:
        with sys.modules["torch"].cuda.device(array.device):  # it exports from no other
            return _export(array, stream, for_writing)
    return _export(array, stream, for_writing)


def _export(array: Any, stream: int, for_writing: bool) -> object:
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
    numpy = sys.modules.get("numpy") or importlib.import_module("numpy")
    array = numpy.asarray(memoryview(tensor))
    if array.dtype.names:
        try:
            array = array.view(getattr(importlib.import_module("ml_dtypes"), tensor.dtype))
        except ImportError:
            raise TypeError(
                f"NumPy has no {tensor.dtype}; use astype('float32'), or install ml_dtypes"
            ) from None
    if copy is False and dtype is not None and array.dtype != dtype:
        raise ValueError(f"a tensor of {tensor.dtype} cannot become {dtype} without a copy")
    return (
        array
        if dtype is None and not copy
        else array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    )


def converted(message: Message, method: str) -> dict[str, object]:
    return {name: getattr(tensor, method)() for name, tensor in message.items()}


def rows(tensor: Tensor) -> Iterator[Tensor]:
    return map(tensor.__getitem__, range(len(tensor)))


def reduce_tensor(tensor: Tensor) -> tuple[object, ...]:
    """A pickle holds the values, and loads on the host."""
    from ._native import from_payload

    packed = tensor.to("cpu") if tensor.is_contiguous else tensor.copy().to("cpu")
    return from_payload, (bytes(packed.payload), tensor.codec, tensor.dtype, tensor.shape)


def meta_bytes(meta: Any) -> bytes:
    if isinstance(meta, Mapping):
        meta = importlib.import_module("json").dumps(dict(meta))
    if isinstance(meta, str):
        return meta.encode()
    try:
        return memoryview(meta).tobytes()
    except TypeError:
        raise TypeError(f"meta must be bytes, a str or a dict, not {type(meta).__name__}") from None


def descriptor(file: Any) -> int:
    """Others have a fileno() too, but compress or encrypt on the way to it."""
    if isinstance(file, int):
        return file
    socket = importlib.import_module("socket")
    inner = file
    for wrapped in ("file", "buffer", "raw", "_sock"):
        inner = getattr(inner, wrapped, inner)
    if type(inner) not in (io.FileIO, socket.socket):
        raise TypeError(
            f"file must be a path, a descriptor, or a plain file, pipe or socket, "
            f"not {type(file).__name__}"
        )
    if hasattr(file, "flush"):
        file.flush()
        if file.seekable():  # drop what it has read ahead
            position = file.tell()
            file.seek(0, os.SEEK_END)
            file.seek(position)
    return int(file.fileno())


def file_name(file: Any) -> str | bytes:
    name = getattr(file, "name", "")
    return name if isinstance(name, str | bytes) else ""


def channel_name(name: Any) -> str:
    """A Path is a socket's, although Path("./x") forgets the "/" that says so."""
    text = os.fsdecode(name)
    return (
        os.path.join(os.curdir, text) if isinstance(name, os.PathLike) and "/" not in text else text
    )


def refresh_position(file: Any) -> None:
    if hasattr(file, "seekable") and file.seekable():
        file.tell()


def _summary(tensor: Tensor) -> str:
    parts = [f"{tensor.dtype} {tensor.shape} on {tensor.device}"]
    if tensor.codec != "raw":
        parts.append(f"{tensor.codec} in {tensor.nbytes} bytes")
    if tensor.readonly:
        parts.append("read-only")
    if tensor.spent:
        parts.append("spent")
    return ", ".join(parts)


def tensor_repr(tensor: Tensor) -> str:
    text = _summary(tensor)
    readable = tensor.device == "cpu" and tensor.codec == "raw" and not tensor.spent
    if readable and 0 < tensor.size <= _MOST_SHOWN:
        text += f": {tensor.tolist()}"
    return f"<shmbuf.Tensor {text}>"


def message_repr(message: Message) -> str:
    parts = [f"{name!r}: {_summary(message[name])}" for name in list(message)[:_MOST_SHOWN]]
    if len(message) > _MOST_SHOWN:
        parts.append(f"{len(message) - _MOST_SHOWN} more")
    if message.meta:
        parts.append(f"{len(message.meta)} bytes of meta")
    origin = f" {message.seq} from peer {message.peer}" if message.peer else ""
    return f"<shmbuf.Message{origin} {{{'; '.join(parts)}}}>"
