import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType, GenericAlias
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    final,
    overload,
)

from typing_extensions import disjoint_base

from . import cuda as cuda
from ._records import (
    CodecInfo,
    ConvertStats,
    CopyCounters,
    EncoderState,
    FileInfo,
    Peer,
    PoolStats,
    StoreEntry,
    StoreInfo,
)

class _DLPack(Protocol):
    def __dlpack__(self, /, *args: Any, **kwargs: Any) -> Any: ...

class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...

class _ArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...

class _File(Protocol):
    def fileno(self) -> int: ...

_Array: TypeAlias = _DLPack | _Buffer | _ArrayInterface
_Tensors: TypeAlias = Mapping[Any, Any] | list[Any] | tuple[Any, ...] | _Array
_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
_DType: TypeAlias = object  # a name, or a dtype of NumPy or PyTorch
_Device: TypeAlias = object  # "cpu", "cuda", "cuda:N", N, or a device of PyTorch or CuPy
_Stream: TypeAlias = object  # a handle, or a stream of shmbuf, PyTorch or CuPy
_Node: TypeAlias = int | str | None
_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Meta: TypeAlias = _Buffer | str | Mapping[str, Any] | None
_End: TypeAlias = _Path | _File | int
_Format: TypeAlias = Literal["shmbuf", "safetensors", "npy", "nd4j"] | None
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
_Default = TypeVar("_Default")
_Out = TypeVar("_Out", bound=_Tensors)
_Op: TypeAlias = Literal["sum", "mean", "prod", "min", "max", "and", "or", "xor"]
_Parts: TypeAlias = _Array | Sequence[_Array]
_OutParts = TypeVar("_OutParts", bound=_Parts)
_Tree = TypeVar("_Tree", bound=_Tensors | _Parts)
_Result = TypeVar("_Result")

__version__: str

class FormatError(ValueError): ...
class PeerLeft(ConnectionError): ...

class PeerDied(ConnectionError):
    peer: int | None
    pid: int | None
    undelivered: int | None
    rank: int | None

def set_num_threads(count: int | None, /) -> None: ...
def get_num_threads() -> int: ...
def set_isa(name: str | None, /) -> None: ...
def get_isa() -> str: ...

@final
class Tensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def spent(self) -> bool: ...
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def is_pinned(self) -> bool: ...
    @property
    def address(self) -> int: ...
    @property
    def codec(self) -> str: ...
    @property
    def sent(self) -> int | None: ...
    @property
    def payload(self) -> Tensor: ...
    @property
    def T(self) -> Tensor: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack__(
        self,
        /,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Any: ...
    def __jax_array__(self) -> Any: ...
    def __bytes__(self) -> bytes: ...
    def numpy(self) -> Any: ...
    def torch(self) -> Any: ...
    def tolist(self) -> Any: ...
    def item(self, index: SupportsIndex | None = None) -> Any: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __ne__(self, other: object, /) -> bool: ...
    def __lt__(self, other: Tensor | float, /) -> bool: ...
    def __le__(self, other: Tensor | float, /) -> bool: ...
    def __gt__(self, other: Tensor | float, /) -> bool: ...
    def __ge__(self, other: Tensor | float, /) -> bool: ...
    def __hash__(self) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __setitem__(
        self, index: _Index | tuple[_Index, ...], value: _Array | complex, /
    ) -> None: ...
    def reshape(self, *shape: _Shape) -> Tensor: ...
    def transpose(self, *axes: _Shape) -> Tensor: ...
    def view(self, dtype: _DType, /) -> Tensor: ...
    def copy(self, *, pool: Pool | None = None, stream: _Stream = None) -> Tensor: ...
    def to(
        self, device: _Device = None, *, pool: Pool | None = None, stream: _Stream = None
    ) -> Tensor: ...
    def astype(
        self, dtype: _DType, *, pool: Pool | None = None, stream: _Stream = None
    ) -> Tensor: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...
    def writable(self) -> Tensor: ...
    def pin(self, device: _Device = None) -> Self: ...
    def acquire(
        self, device: _Device, access: Literal["r", "w", "rw"] = "r", *, stream: _Stream = None
    ) -> Tensor: ...

@final
class Pool:
    def __new__(
        cls,
        label: str | None = None,
        *,
        device: _Device = None,
        node: _Node = None,
        pinned: bool = False,
        budget: int | None = None,
        cache_limit: int | None = None,
    ) -> Self: ...
    @property
    def device(self) -> str: ...
    def stats(self) -> PoolStats: ...
    def trim(self) -> None: ...

def default_pool(device: _Device = None, *, node: _Node = None, pinned: bool = False) -> Pool: ...
def empty(
    shape: _Shape,
    dtype: _DType = "float32",
    *,
    device: _Device = None,
    node: _Node = None,
    pinned: bool = False,
    pool: Pool | None = None,
) -> Tensor: ...
def zeros(
    shape: _Shape,
    dtype: _DType = "float32",
    *,
    device: _Device = None,
    node: _Node = None,
    pinned: bool = False,
    pool: Pool | None = None,
) -> Tensor: ...
def asarray(array: _Array, /) -> Tensor: ...

@final
class Message(Mapping[str, Tensor]):
    @property
    def meta(self) -> bytes: ...
    @property
    def peer(self) -> int: ...
    @property
    def seq(self) -> int: ...
    @property
    def tensor(self) -> Tensor: ...
    def __getitem__(self, name: str, /) -> Tensor: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...
    def tree(self) -> Any: ...
    def numpy(self) -> Any: ...
    def torch(self) -> Any: ...
    @overload
    def get(self, key: str, default: None = None, /) -> Tensor | None: ...
    @overload
    def get(self, key: str, default: _Default, /) -> Tensor | _Default: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Channel:
    @property
    def name(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    @property
    def backend(self) -> str: ...
    @property
    def pool(self) -> Pool: ...
    def send(
        self,
        tensors: _Tensors | None = None,
        *,
        meta: _Meta = None,
        codec: str | Encoder | None = None,
        base: _Tensors | None = None,
        to: int | None = None,
        copy: bool = False,
        keep: bool = False,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    async def send_async(
        self,
        tensors: _Tensors | None = None,
        *,
        meta: _Meta = None,
        codec: str | Encoder | None = None,
        base: _Tensors | None = None,
        to: int | None = None,
        copy: bool = False,
        keep: bool = False,
        stream: _Stream = None,
        timeout: float | None = None,
    ) -> None: ...
    def recv(
        self,
        timeout: float | None = None,
        *,
        decode: bool = True,
        base: _Tensors | None = None,
        device: _Device = None,
        stream: _Stream = None,
    ) -> Message: ...
    async def recv_async(
        self,
        timeout: float | None = None,
        *,
        decode: bool = True,
        base: _Tensors | None = None,
        device: _Device = None,
        stream: _Stream = None,
    ) -> Message: ...
    def wait_peers(self, count: int = 1, timeout: float | None = None) -> None: ...
    def peers(self) -> list[Peer]: ...
    def flush(self, timeout: float | None = None) -> None: ...
    def fileno(self) -> int: ...
    def send_fileno(self) -> int: ...
    def clear_send_fileno(self) -> None: ...
    def prepare_poll(self) -> bool: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Message: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> Message: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

def listen(
    name: _Path,
    *,
    mode: Literal["broadcast", "share", "latest"] = "broadcast",
    depth: int | None = None,
    pool: Pool | None = None,
    allow_uids: Iterable[int] | None = None,
    stay_open: bool = False,
    peers: int | None = None,
) -> Channel: ...
def connect(
    name: _Path, *, timeout: float | None = None, depth: int | None = None, pool: Pool | None = None
) -> Channel: ...

@final
class Work(Generic[_Result]):
    def wait(self, timeout: float | None = None) -> _Result: ...
    def done(self) -> bool: ...
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

@final
class Group:
    def __new__(cls, name: _Path, rank: int, size: int, timeout: float | None = None) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @overload
    def all_reduce(
        self,
        tensor: _Tree,
        op: _Op = "sum",
        *,
        scale: float | None = None,
        wrap: bool = False,
        codec: str | None = None,
        key: str | None = None,
        residual: _Array | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> _Tree: ...
    @overload
    def all_reduce(
        self,
        tensor: _Tree,
        op: _Op = "sum",
        *,
        scale: float | None = None,
        wrap: bool = False,
        codec: str | None = None,
        key: str | None = None,
        residual: _Array | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[_Tree]: ...
    @overload
    def reduce(
        self,
        tensor: _Array,
        op: _Op = "sum",
        *,
        root: int = 0,
        out: _Array | None = None,
        scale: float | None = None,
        wrap: bool = False,
        codec: str | None = None,
        key: str | None = None,
        residual: _Array | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reduce(
        self,
        tensor: _Array,
        op: _Op = "sum",
        *,
        root: int = 0,
        out: _Array | None = None,
        scale: float | None = None,
        wrap: bool = False,
        codec: str | None = None,
        key: str | None = None,
        residual: _Array | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Any]: ...
    @overload
    def broadcast(
        self,
        tensor: _Tree,
        root: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> _Tree: ...
    @overload
    def broadcast(
        self,
        tensor: _Tree,
        root: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[_Tree]: ...
    @overload
    def all_gather(
        self,
        tensor: _Array,
        out: None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def all_gather(
        self,
        tensor: _Array,
        out: None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    @overload
    def all_gather(
        self,
        tensor: _Array,
        out: _OutParts,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> _OutParts: ...
    @overload
    def all_gather(
        self,
        tensor: _Array,
        out: _OutParts,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[_OutParts]: ...
    @overload
    def gather(
        self,
        tensor: _Array,
        root: int = 0,
        out: _Parts | None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def gather(
        self,
        tensor: _Array,
        root: int = 0,
        out: _Parts | None = None,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Any]: ...
    @overload
    def scatter(
        self,
        parts: _Parts | None,
        root: int = 0,
        out: _Array | None = None,
        *,
        splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def scatter(
        self,
        parts: _Parts | None,
        root: int = 0,
        out: _Array | None = None,
        *,
        splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Any]: ...
    @overload
    def reduce_scatter(
        self,
        parts: _Parts,
        op: _Op = "sum",
        out: _Array | None = None,
        *,
        scale: float | None = None,
        wrap: bool = False,
        splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        parts: _Parts,
        op: _Op = "sum",
        out: _Array | None = None,
        *,
        scale: float | None = None,
        wrap: bool = False,
        splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Any]: ...
    @overload
    def all_to_all(
        self,
        parts: _Parts,
        out: _Parts | None = None,
        *,
        splits: Sequence[int] | None = None,
        out_splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        parts: _Parts,
        out: _Parts | None = None,
        *,
        splits: Sequence[int] | None = None,
        out_splits: Sequence[int] | None = None,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[Any]: ...
    @overload
    def barrier(
        self, timeout: float | None = None, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def barrier(self, timeout: float | None = None, *, async_op: Literal[True]) -> Work[None]: ...
    @overload
    def send(
        self,
        tensor: _Array,
        dst: int,
        tag: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send(
        self,
        tensor: _Array,
        dst: int,
        tag: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[None]: ...
    @overload
    def recv(
        self,
        out: _Array,
        src: int | None = None,
        tag: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[False] = False,
    ) -> int: ...
    @overload
    def recv(
        self,
        out: _Array,
        src: int | None = None,
        tag: int = 0,
        *,
        stream: _Stream = None,
        timeout: float | None = None,
        async_op: Literal[True],
    ) -> Work[int]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Encoder:
    def __new__(
        cls,
        spec: str,
        *,
        residual: bool = True,
        clip: float | None = None,
        clip_every: int | None = None,
        limit: int | None = None,
    ) -> Self: ...
    @property
    def spec(self) -> str: ...
    @overload
    def encode(
        self,
        tensors: _Array,
        name: str | None = None,
        *,
        pool: Pool | None = None,
        stream: _Stream = None,
    ) -> Tensor: ...
    @overload
    def encode(
        self,
        tensors: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
        *,
        pool: Pool | None = None,
        stream: _Stream = None,
    ) -> Message: ...
    def residual(self, name: str | None = None) -> Tensor | None: ...
    def state(self, name: str | None = None) -> EncoderState | None: ...
    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]: ...
    def reset(self) -> None: ...
    def state_dict(self) -> dict[str, Tensor]: ...
    def load_state_dict(self, state: Mapping[str, _Array], /) -> None: ...

def codecs() -> list[CodecInfo]: ...
@overload
def encode(
    x: _Array,
    spec: str,
    *,
    base: _Array | None = None,
    residual: _Array | None = None,
    clip: float | None = None,
    limit: int | None = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Tensor: ...
@overload
def encode(
    x: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
    spec: str,
    *,
    base: _Tensors | None = None,
    residual: None = None,
    clip: float | None = None,
    limit: int | None = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Message: ...
@overload
def decode(
    x: _Array,
    out: None = None,
    *,
    base: _Tensors | None = None,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Tensor: ...
@overload
def decode(
    x: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
    out: None = None,
    *,
    base: _Tensors | None = None,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Any: ...
@overload
def decode(
    x: _Tensors,
    out: _Out,
    *,
    base: _Tensors | None = None,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> _Out: ...
@overload
def cast(
    x: _Array,
    dtype: _DType,
    *,
    out: None = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Tensor: ...
@overload
def cast(
    x: _Array,
    dtype: _DType,
    *,
    out: _Out,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> _Out: ...
@overload
def accumulate(
    inputs: Iterable[_Array],
    out: None = None,
    op: Literal["sum", "mean"] = "sum",
    *,
    scale: float | None = None,
    add: bool = False,
    mean_of: int | None = None,
    write_back: bool = False,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Tensor: ...
@overload
def accumulate(
    inputs: Iterable[_Tensors],
    out: None = None,
    op: Literal["sum", "mean"] = "sum",
    *,
    scale: float | None = None,
    add: bool = False,
    mean_of: int | None = None,
    write_back: bool = False,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Any: ...
@overload
def accumulate(
    inputs: Iterable[_Tensors],
    out: _Out,
    op: Literal["sum", "mean"] = "sum",
    *,
    scale: float | None = None,
    add: bool = False,
    mean_of: int | None = None,
    write_back: bool = False,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> _Out: ...
@overload
def accumulate(
    inputs: Iterable[Any],
    out: Any = None,
    op: Literal["sum", "mean"] = "sum",
    *,
    scale: float | None = None,
    add: bool = False,
    mean_of: int | None = None,
    write_back: bool = False,
    dtype: _DType = None,
    device: _Device = None,
    pool: Pool | None = None,
    stream: _Stream = None,
) -> Any: ...
def from_payload(payload: _Array, codec: str, dtype: _DType, shape: _Shape) -> Tensor: ...
def nd4j_import(
    words: _Array, dtype: _DType = "float32", shape: _Shape | None = None
) -> Tensor: ...
def nd4j_export(x: Tensor, /) -> Tensor: ...
def save(
    file: _End,
    tensors: _Tensors,
    codec: str | None = None,
    *,
    base: _Tensors | None = None,
    meta: _Meta = None,
    dtype: _DType = None,
    format: _Format = None,
    shard_size: int | None = None,
    stream: _Stream = None,
    timeout: float | None = None,
) -> None: ...
def load(
    file: _End,
    *,
    names: str | Iterable[str] | None = None,
    base: _Tensors | None = None,
    mmap: bool | None = None,
    timeout: float | None = None,
    dtype: _DType = None,
    decode: bool = True,
    device: _Device = None,
    pool: Pool | None = None,
) -> Message: ...
def convert(
    source: _End,
    target: _End,
    codec: str | None = None,
    *,
    names: str | Iterable[str] | None = None,
    base: _Tensors | None = None,
    dtype: _DType = None,
    format: _Format = None,
    shard_size: int | None = None,
    timeout: float | None = None,
) -> ConvertStats: ...
def describe(path: _Path, /) -> FileInfo: ...
def put(
    name: str,
    tensors: _Tensors,
    codec: str | None = None,
    *,
    base: _Tensors | None = None,
    meta: _Meta = None,
    dtype: _DType = None,
    node: _Node = None,
    stream: _Stream = None,
) -> None: ...
def open(
    name: str,
    *,
    names: str | Iterable[str] | None = None,
    base: _Tensors | None = None,
    verify: bool = False,
    dtype: _DType = None,
    decode: bool = True,
    device: _Device = None,
    pool: Pool | None = None,
) -> Message: ...
def remove(name: str, /) -> None: ...
def store_entries() -> list[StoreEntry]: ...
def store_info() -> StoreInfo: ...
def copy_counters() -> CopyCounters: ...

@final
class _RecordTable:
    @staticmethod
    def open_list(
        records: Iterable[list[Any]], name: str | None = None, timeout: float | None = None
    ) -> _RecordTable: ...
    @staticmethod
    def open_cache(
        length: int, budget: int, name: str | None = None, timeout: float | None = None
    ) -> _RecordTable: ...
    @staticmethod
    def attach(fd: int, /) -> _RecordTable: ...
    def load(self, index: int, /) -> Any: ...
    def wants(self, index: int, /) -> bool: ...
    def put(self, index: int, parts: list[Any], /) -> None: ...
    def info(self) -> dict[str, int]: ...

@disjoint_base
class _RecordRows:
    def _select(self, table: _RecordTable, start: int, step: int, length: int, /) -> None: ...
    def __getitem__(self, key: Any, /) -> Any: ...
