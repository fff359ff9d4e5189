"""Which GradScaler, if any, scaled the loss of the backward pass that is running.

PyTorch tells a communication hook nothing of this, and a process may have several scalers and
unscaled losses besides. So `GradScaler.scale` is wrapped, to mark the tensors that it returns.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd import Variable


class Scaler(Protocol):
    def get_scale(self) -> float: ...


_running: Scaler | None = None
_wrappers: set[Callable[..., Any]] = set()


def watch_scalers(kind: type[GradScaler] = GradScaler) -> None:
    if kind.scale not in _wrappers:
        kind.scale = _marking(kind.scale)  # type: ignore[method-assign]
        _wrappers.add(kind.scale)
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def loss_scale(given: Scaler | None) -> float:
    """0 outside a backward pass: there a rank that has run out of data stands in with zeros."""
    if torch._C._current_graph_task_id() < 0:
        return 0.0
    scaler = given or _running
    return scaler.get_scale() if scaler else 1.0


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    # Not a decorator of _mark(), which would make importing this module load the compiler.
    mark = torch.compiler.disable(_mark)

    @functools.wraps(scale)
    def marking_scale(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(self, *args, **kwargs)
        return mark(scaled, self) if self.is_enabled() else scaled

    return marking_scale


def _mark(scaled: Any, scaler: Scaler) -> Any:
    if isinstance(scaled, torch.Tensor):
        if scaled.requires_grad:
            scaled.register_hook(lambda _: _begin_pass(scaler))
        return scaled
    marked = (_mark(each, scaler) for each in scaled)
    return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked


def _begin_pass(scaler: Scaler) -> None:
    global _running
    _running = scaler
    # Queued twice, so as to follow the callback in which a static graph's first pass is reduced.
    at_end = Variable._execution_engine.queue_callback
    at_end(lambda: at_end(_end_pass))


def _end_pass() -> None:
    global _running
    _running = None
