"""Refuses a backward pass that a GradScaler may have scaled unknown to the hook.

Residuals outlive a change of the loss scale, so they are kept unscaled. PyTorch tells a
communication hook nothing of the scale, nor a scaler which model it serves.
"""

import gc
import sys
import traceback
import weakref
from typing import Protocol

import torch
from torch.amp.grad_scaler import GradScaler

from ._ddp_model import instances, with_subclasses


class Scaler(Protocol):
    def get_scale(self) -> float: ...


class ScalerCheck:
    def __init__(self) -> None:
        self._scalers: list[weakref.ref[GradScaler]] = []
        self._references = 0

    def run(self, given: Scaler | None, frozen: bool) -> None:
        # A GradScaler that has scaled nothing may be a copy, as in a pickled HookState.
        is_idle = isinstance(given, GradScaler) and given.is_enabled() and not _has_scaled(given)
        if (given is None or is_idle) and self._any_in_use(frozen) and _may_be_scaled():
            gc.collect()
            if self._any_in_use(frozen):
                raise ValueError(
                    "a GradScaler is in use, and a lossy codec's residuals must follow its scale: "
                    "give it to HookState as scaler=, or, if this model's loss is not scaled, "
                    "give scaler=GradScaler(enabled=False)"
                )

    def _any_in_use(self, frozen: bool) -> bool:
        # A search takes milliseconds. Each object refers to its class, so a new one shows there.
        references = sum(map(sys.getrefcount, with_subclasses(GradScaler)))
        if references != self._references or not all(each() for each in self._scalers):
            self._scalers = [weakref.ref(each) for each in instances(GradScaler, frozen)]
            self._references = references
        return any(_has_scaled(each()) for each in self._scalers)


def _has_scaled(scaler: GradScaler | None) -> bool:
    return getattr(scaler, "_scale", None) is not None


def _may_be_scaled() -> bool:
    """False if the running pass starts from plain losses, and multiplies nothing by a constant.

    So a model may train unscaled beside another that is scaled. A GPU's pass runs on a thread that
    has no call of `backward()` to look at.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    calls = [frame.f_locals for frame in frames if frame.f_code is torch.autograd.backward.__code__]
    # The last is the outermost: a reentrant checkpoint makes calls of its own.
    if not calls or calls[-1].get("grad_tensors") is not None or "tensors" not in calls[-1]:
        return True
    nodes = [getattr(each, "grad_fn", None) for each in calls[-1]["tensors"]]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node is None or node.name().startswith("Compiled"):
            return True
        inputs = {each for each, _ in node.next_functions}
        if node.name() == "MulBackward0" and None in inputs:
            return True
        nodes += [each for each in inputs if each is not None and each not in seen]
        seen |= inputs
    return False
