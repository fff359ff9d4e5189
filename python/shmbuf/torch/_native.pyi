"""The part of the extension module that serves shmbuf.torch. A negative timeout has no end."""

from typing import Any, Self

import torch

from shmbuf import Channel

class Parcel:
    def __new__(cls, leave_shared: bool, /) -> Self: ...
    def persistent_id(self, obj: object, /) -> int | None:
        """Take a plain tensor or a large buffer as the next part, and give its number."""

    def finish(self, pickle: bytes, /) -> None: ...

class RawQueue:
    def __new__(cls, max_items: int, budget: int = 0, cache_limit: int = 0, /) -> Self: ...
    @classmethod
    def attach(cls, fd: int, /) -> Self: ...
    def put(self, parcel: Parcel, timeout: float, /) -> bool: ...
    def get(self, timeout: float, copy: bool = False, /) -> list[Any] | None: ...
    def length(self) -> int: ...
    def await_change(self, for_room: bool, /) -> int | None:
        """Wait for an item or for room. If no one is left to give it: the last who did, or 0."""

    def fileno(self) -> int: ...

def stack(model: torch.Tensor, samples: tuple[Any, ...], /) -> tuple[torch.Tensor, bool] | None:
    """A batch for samples like `model`, and whether they are in it. None if that is not plain."""

def send_parcel(channel: Channel, parcel: Parcel, /) -> None: ...
def send_notice(channel: Channel, worker: int, /) -> None: ...
def receive(channel: Channel, timeout: float, pin_ordinal: int, /) -> list[Any] | int:
    """A parcel's parts, pinned unless the ordinal is negative; or the worker of a notice."""
