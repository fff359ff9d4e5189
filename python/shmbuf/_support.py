"""What the extension module leaves to Python: devices, streams, files, pickles and reprs."""

from __future__ import annotations

import contextlib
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

_MOST_SHOWN = 8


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
    """The stream on which a GPU array's own library uses it, if that is known."""
    if _is_from(array, "torch", "Tensor"):
        return torch_stream(ordinal)
    return _cupy_stream(ordinal) if _is_from(array, "cupy", "ndarray") else None


def leaf_bytes(tensor: Tensor) -> bytes:
    from ._native import decode

    if tensor.dtype != "uint8":
        raise ValueError(f"the tree's bytes were converted to {tensor.dtype}")
    return tensor_bytes(tensor if tensor.codec == "raw" else decode(tensor))


def rows(tensor: Tensor) -> Iterator[Tensor]:
    return map(tensor.__getitem__, range(len(tensor)))


def tensor_bytes(tensor: Tensor) -> bytes:
    """Its elements in C order, or its payload if it is encoded."""
    packed = tensor if tensor.is_contiguous else tensor.copy()
    return memoryview(packed.to("cpu").payload).tobytes()


def reduce_tensor(tensor: Tensor) -> tuple[object, ...]:
    """A pickle holds the values, and loads on the host."""
    from ._native import from_payload

    return from_payload, (tensor_bytes(tensor), tensor.codec, tensor.dtype, tensor.shape)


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
    """Refuses files that have a fileno(), but compress or encrypt on the way to it."""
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
    """A Path always names a socket, although Path("./x") drops the "/" that marks one."""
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
        with contextlib.suppress(TypeError):  # an opaque dtype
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
