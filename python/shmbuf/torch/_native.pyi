"""The part of the extension module that serves the loader. A negative timeout has no end."""

from typing import Any

import torch

from shmbuf import Channel
from shmbuf.multiprocessing._native import PickledBatch, RawQueue

def stack(model: torch.Tensor, samples: tuple[Any, ...], /) -> tuple[torch.Tensor, bool] | None:
    """A batch for samples like `model`, and whether they are in it. None if that is not plain."""

def send(channel: Channel, batch: PickledBatch, spill: RawQueue, worker: int, /) -> bool:
    """False if the peer has gone."""

def receive(channel: Channel, into: list[Any], timeout: float, pin_ordinal: int, /) -> bool:
    """Add a batch, pinned unless the ordinal is negative; or the number of a worker that spilled
    one; or after the timeout, nothing. False if a peer has gone."""
