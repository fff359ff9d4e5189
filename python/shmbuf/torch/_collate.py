"""Makes a worker stack its samples straight into its pool, from which they go without a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from . import _native
from ._pickling import is_dense
from ._private import private

_COLLATING = "collate straight into shared memory"
collate_map = private("torch.utils.data._utils.collate.default_collate_fn_map", _COLLATING)
collate_tensor = private("torch.utils.data._utils.collate.collate_tensor_fn", _COLLATING)

_torch_stack = torch.stack

# The C library maps and clears new pages for a block of this size, each time.
_SMALLEST_DIVERTED = 128 * 2**10


def _collate_into_pool(batch: Any, *, collate_fn_map: Any = None) -> Any:
    sample = batch[0]
    if type(sample) is not torch.Tensor and is_dense(sample):
        sample = sample.as_subclass(torch.Tensor)
    stacked = None if _is_observed((sample,)) else _native.stack(sample, tuple(batch))
    if stacked is None:
        return collate_tensor(batch, collate_fn_map=collate_fn_map)
    out, filled = stacked
    return out if filled else torch.stack(batch, 0, out=out)


def divert_default_collate() -> None:
    """This reaches default_collate wherever it is called from, a user's collate function too."""
    if collate_map and collate_map.get(torch.Tensor) is collate_tensor:
        collate_map[torch.Tensor] = _collate_into_pool


def _is_large_and_contiguous(tensors: Any) -> bool:
    """For other samples, torch.stack may choose other strides."""
    if type(tensors) not in (list, tuple) or not tensors or type(tensors[0]) is not torch.Tensor:
        return False
    return (
        is_dense(tensors[0])
        and tensors[0].nbytes * len(tensors) >= _SMALLEST_DIVERTED
        and all(type(each) is torch.Tensor and each.is_contiguous() for each in tensors)
    )


def _is_observed(tensors: Any) -> bool:
    """Whether a function mode or forward-mode differentiation has to see the call."""
    dual_level = getattr(torch.autograd.forward_ad, "_current_level", 0)
    return dual_level >= 0 or torch.overrides.has_torch_function(tensors)


def _stack_into_pool(*arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        return _torch_stack(*arguments, **options)
    along_first = (arguments[1:], options) in (((), {}), ((0,), {}), ((), {"dim": 0}))
    tensors: Any = arguments[0] if arguments else None
    if along_first and _is_large_and_contiguous(tensors) and not _is_observed(tensors):
        stacked = _native.stack(tensors[0], tuple(tensors))
        if stacked and stacked[1]:
            return stacked[0]

    # A subclass's __torch_function__ may compare what was called with torch.stack.
    current, torch.stack = torch.stack, _torch_stack
    try:
        return _torch_stack(*arguments, **options)
    finally:
        torch.stack = current


def divert_stack(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`collate`, during which torch.stack writes into the pool. Hugging Face's collators call it.

    The first call is left alone, as what it imports or compiles may keep the function that it sees.
    """
    if collate is default_collate or collate is default_convert:
        return collate
    calls = 0

    def diverted(samples: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1 or torch.stack is not _torch_stack:
            return collate(samples)
        torch.stack = _stack_into_pool
        try:
            return collate(samples)
        finally:
            torch.stack = _torch_stack

    return diverted
