"""The part of the extension module that serves shmbuf.torch. A negative timeout has no end."""

from typing import Any, Self

import torch

from shmbuf import Channel

LARGEST_INLINE: int

class PickledBatch:
    def __new__(cls, for_queue: bool, smallest_shared: int = ..., /) -> Self:
        """It declines tensors in PyTorch's shared memory of at least that many bytes."""

    def add(self, obj: object, /) -> int | None:
        """Take a plain tensor, a PickleBuffer or a GPU Tensor as the next part; give its number."""

    def finish(self, pickle: bytes, /) -> int:
        """Gives the number of other parts."""

    def parts(self, copy: bool, /) -> dict[int, Any]: ...

class RawQueue:
    def __new__(cls, max_items: int = 0, budget: int = 0, fd: int = -1, gpu_fd: int = ...) -> Self:
        """With a `gpu_fd` of -1, it carries no GPU tensors."""

    def __lshift__(self, arguments: tuple[PickledBatch, float, bool], /) -> bool:
        """Put a batch, within a timeout, perhaps as the sole user.

        Python may run a signal handler after a call, but not after an operator.
        """

    def requeue(self, batch: PickledBatch, /) -> None:
        """A put that never waits."""

    def get(self, into: list[PickledBatch], timeout: float, /) -> bool: ...
    def has_room(self, timeout: float, /) -> bool: ...
    def wait_as_sole_user(self) -> bool:
        """Wait for an item. Raises PeerDied if no one is left to put one."""

    def length(self) -> int: ...
    def descriptors(self) -> tuple[int, int]: ...

class Reference:
    number: int
    serial: int
    owned: bool  # whether it is dropped with this object
    def open(self) -> int:
        """A new descriptor for what the mailbox holds."""

class Mailboxes:
    def __new__(cls, chain: int = -1, table: int = -1, /) -> Self: ...
    def store(self, fd: int, count: int, /) -> Reference | None:
        """Keep a descriptor that holds `count` in all. None if there is no room."""

    def find(self, number: int, serial: int, add: bool, /) -> Reference | None:
        """A new reference if `add`, else one that is not owned. None if it has been emptied."""

    def descriptors(self) -> tuple[int, int]: ...

def last_error() -> str:
    """Why this thread's last call timed out."""

def stack(model: torch.Tensor, samples: tuple[Any, ...], /) -> tuple[torch.Tensor, bool] | None:
    """A batch for samples like `model`, and whether they are in it. None if that is not plain."""

def send(channel: Channel, batch: PickledBatch, spill: RawQueue, worker: int, /) -> bool:
    """False if the peer has gone."""

def receive(channel: Channel, into: list[Any], timeout: float, pin_ordinal: int, /) -> bool:
    """Add a batch, pinned unless the ordinal is negative; or the number of a worker that spilled
    one; or after the timeout, nothing. False if a peer has gone."""
