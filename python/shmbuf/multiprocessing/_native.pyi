"""The part of the extension module that serves this package. A negative timeout has no end."""

from collections.abc import Callable, Container, MutableMapping
from typing import Any, Self, TypeVar

from shmbuf import Tensor

_File = TypeVar("_File")

LARGEST_INLINE: int

class PickledBatch:
    tag: int
    nbytes: int
    plain: bytes | None  # its pickle, if that is small and its only part
    inline: bytes | None  # all of it, if that is small and needs no descriptor
    mailbox: tuple[int, int, int] | None  # its number, its serial, and how many descriptors it has

    def __new__(cls, for_queue: bool, smallest_shared: int = ..., /) -> Self:
        """It declines tensors in PyTorch's shared memory of at least that many bytes."""

    def add(self, obj: object, /) -> int | None:
        """Take a plain torch.Tensor or a GPU Tensor as the next part, and give its number."""

    def add_copy(self, tensor: Tensor, /) -> int:
        """The same for a host Tensor, which arrives in C order."""

    def add_buffer(self, buffer: object, /) -> None: ...
    def finish(
        self,
        pieces: list[Any],
        tag: int = 0,
        reference: Reference = ...,
        mailbox: int = ...,
        serial: int = ...,
        descriptors: int = ...,
        /,
    ) -> int:
        """Add the pickle. Gives the number of tensors. Sending it disowns the reference."""

    def detach(self, known: MutableMapping[bytes, Tensor], /) -> None:
        """Copy the memory that it refers to. Batches with the same bytes share one copy."""

    def parts(self, copy: bool, /) -> tuple[list[Any], list[Any], dict[int, Any]]:
        """The pieces of the pickle, its buffers, and the tensors by number."""

class RawQueue:
    def __new__(cls, max_items: int = 0, budget: int = 0, fd: int = -1, gpu_fd: int = ...) -> Self:
        """With a `gpu_fd` of -1, it carries no GPU tensors."""

    def __lshift__(self, arguments: tuple[PickledBatch, float, bool], /) -> bool:
        """Put a batch, within a timeout, perhaps as the sole user.

        Python may run a signal handler after a call, but not after an operator.
        """

    def requeue(self, batch: PickledBatch, /) -> None:
        """A put that never waits, even at the budget."""

    def get(self, into: list[PickledBatch], timeout: float, /) -> bool: ...
    def await_length(self, most: int, timeout: float, /) -> bool: ...
    def wait_as_sole_user(self) -> bool:
        """Wait for an item. Raises PeerDied if no one is left to put one."""

    def length(self) -> int: ...
    def taken(self) -> int:
        """The position of the next item to be taken, modulo 2**32."""

    def record_claims(self, word: memoryview, /) -> None:
        """Before this handle takes an item, it stores `position << 32 | tag` there.

        From now on, a put wakes only one of those who wait.
        """

    def descriptors(self) -> tuple[int, int]: ...

class Reference:
    number: int
    serial: int
    owned: bool  # whether it is dropped with this object
    def open(self) -> int:
        """A new descriptor for what the mailbox holds."""

class RawMailboxes:
    def __new__(cls, chain: int = -1, table: int = -1, /) -> Self: ...
    def store(self, fd: int, count: int, /) -> Reference | None:
        """Keep a descriptor that holds `count` in all. None if there is no room."""

    def find(self, number: int, serial: int, add: bool, /) -> Reference | None:
        """A new reference if `add`, else one that is not owned. None if it has been emptied."""

    def descriptors(self) -> tuple[int, int]: ...

def last_error() -> str:
    """Why this thread's last call timed out."""

def batch_from_inline(data: bytes, /) -> PickledBatch: ...
def receive_frame(fd: int, is_pipe: bool, most: int = ..., /) -> bytes | tuple[bytes, bytes, bytes]:
    """A small frame's body. Of any other, what was read: its header, body and descriptors."""

def create_memfd(size: int, /) -> int:
    """Some builds of Python lack `os.memfd_create`."""

def die_with(fd: int, /) -> None:
    """Have this process killed once that pipe has no writer."""

def is_plain(obj: object, /) -> bool:
    """Whether it is small, and made only of functions and built-in scalars and containers."""

def use_torch() -> None:
    """From now on, recognize PyTorch's tensors."""

def reducer_for(reduce: Callable[[Any], Any], /, *tables: Container[type]) -> Callable[[Any], Any]:
    """A `reducer_override` that calls `reduce` only for those types and for PyTorch's tensors."""

def fill(to: object, source: object, /) -> int:
    """Copy bytes into new memory, and give their number."""

def lend(
    tensor: Tensor, reopen: Callable[[int, int, int], _File], /
) -> tuple[_File, int, int, int, int] | None:
    """Lend its block while the file that `reopen(fd, inode, start)` gives is open anywhere.

    Gives that file, the inode, the block's start and size, and the tensor's offset in the block; or
    None if no other process can map it.
    """

def borrow(
    fd: int,
    inode: int,
    start: int,
    size: int,
    offset: int,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    readonly: bool,
    /,
) -> Tensor: ...
