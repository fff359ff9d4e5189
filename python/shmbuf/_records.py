"""The plain records that calls return."""

from typing import NamedTuple


class PoolStats(NamedTuple):
    """A pool's bytes: `size` is `live` + `idle` + `retired`."""

    size: int
    live: int
    idle: int
    retired: int
    peak_live: int
    segments: int
    largest_segment: int
    budget: int


class Peer(NamedTuple):
    """`id` is for send(to=). `pid` is 0 in another PID namespace."""

    id: int
    pid: int
    uid: int
    undelivered: int


class CopyCounters(NamedTuple):
    """Bytes that shmbuf has copied in this process."""

    host_to_host: int
    host_to_device: int
    device_to_host: int
    device_to_device: int


class CodecInfo(NamedTuple):
    name: str
    usage: str
    summary: str
    lossy: bool


class EncoderState(NamedTuple):
    """The threshold that `adaptive` uses next, the calls so far, and what the last one sent."""

    threshold: float
    steps: int
    sent: int


class StoredTensor(NamedTuple):
    """How a tensor lies in a file. `nbytes` is its decoded size. A tie stores nothing."""

    dtype: str
    shape: tuple[int, ...]
    codec: str
    lossy: bool
    nbytes: int
    stored_bytes: int
    tied_to: str | None = None


class FileInfo(NamedTuple):
    format: str
    size: int
    meta: bytes
    tensors: dict[str, StoredTensor]


class ConvertStats(NamedTuple):
    messages: int
    tensors: int
    bytes_read: int
    bytes_written: int


class StoreEntry(NamedTuple):
    """`time` is when it was put, as time.time() counts."""

    name: str
    size: int
    time: float


class StoreInfo(NamedTuple):
    """Where the named store is and why, and the bytes of its file system."""

    directory: str
    reason: str
    in_memory: bool
    capacity: int
    available: int


class DriverInfo(NamedTuple):
    """`version` 12040 is CUDA 12.4."""

    version: int
    devices: int
    simulated: bool


class DeviceInfo(NamedTuple):
    """`shareable` says whether its memory can be pooled and sent to other processes."""

    name: str
    uuid: str
    pci_address: str
    memory: int
    numa_node: int | None
    capability: tuple[int, int]
    multiprocessors: int
    shareable: bool
