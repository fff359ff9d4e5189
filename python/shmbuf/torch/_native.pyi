"""The part of the extension module that serves shmbuf.torch. A negative timeout has no end."""

from typing import Any, Self

import torch

from shmbuf import Channel

LARGEST_INLINE: int

class PickledBatch:
    def __new__(cls, for_queue: bool, /) -> Self: ...
    def persistent_id(self, obj: object, /) -> int | None:
        """Take a plain tensor or a PickleBuffer as the next part, and give its number."""

    def finish(self, pickle: bytes, /) -> None: ...
    def parts(self, copy: bool, /) -> dict[int, Any]: ...

class RawQueue:
    def __new__(
        cls, max_items: int = 0, budget: int = 0, cache_limit: int = 0, fd: int = -1
    ) -> Self: ...
    def put(self, batch: PickledBatch, timeout: float, /) -> bool: ...
    def __lshift__(self, arguments: tuple[PickledBatch, float], /) -> bool:
        """`put`. Python may run a signal handler after a call, but not after an operator."""

    def requeue(self, batch: PickledBatch, /) -> None: ...
    def get(self, into: list[PickledBatch], timeout: float, /) -> bool: ...
    def has_room(self, timeout: float, /) -> bool: ...
    def wait_as_sole_user(self, for_room: bool, /) -> int | None:
        """Wait for an item or for room. If no one is left to give it: the last who did, or 0."""

    def length(self) -> int: ...
    def fileno(self) -> int: ...

def stack(model: torch.Tensor, samples: tuple[Any, ...], /) -> tuple[torch.Tensor, bool] | None:
    """A batch for samples like `model`, and whether they are in it. None if that is not plain."""

def send(channel: Channel, batch: PickledBatch, spill: RawQueue, worker: int, /) -> bool:
    """False if the peer has gone."""

def receive(channel: Channel, into: list[Any], timeout: float, pin_ordinal: int, /) -> bool:
    """Add a batch, pinned unless the ordinal is negative; or the number of a worker that spilled
    one; or after the timeout, nothing. False if a peer has gone."""
