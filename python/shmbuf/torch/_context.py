"""The multiprocessing context that puts a PyTorch-style loader on shmbuf, and the ways to set it.

A loader's iterator asks its context for a result queue and an event, and then for a queue and a
process for each worker. It says nothing of itself, so the context reads the caller's frame: that
tells one iterator from another, and whether to pin. Any other caller gets the plain objects.
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from types import FrameType
from typing import Any

import torch
import torch.multiprocessing
import torch.utils.data

from ._collate import collate_map, collate_tensor
from ._private import Missing
from ._transport import Results, pin_memory

_RESULT_QUEUE = "_worker_result_queue"  # set by every constructor that derives from PyTorch's
_STOCK: Any = vars(torch.utils.data.DataLoader)["multiprocessing_context"]


def _warn(missing: Missing) -> None:
    warnings.warn(missing.message, RuntimeWarning, stacklevel=2)


def _iterator_of(caller: FrameType) -> Any:
    """The loader's iterator that `caller` is constructing, or None."""
    if _RESULT_QUEUE in caller.f_code.co_names and "loader" in caller.f_locals:
        return caller.f_locals.get("self")
    if caller.f_globals.get("__name__", "").startswith("torch.utils.data."):
        _warn(Missing(_RESULT_QUEUE, "speed up this loader"))
    return None


def _take_over_pinning(iterator: Any, loader: Any) -> int:
    """The GPU to pin for, or -1. This must not start CUDA, which forked workers could not use."""
    gpu = vars(loader).get("_shmbuf_gpu")
    for_cuda = getattr(iterator, "_pin_memory_device", None) in (None, "cuda")
    if not gpu and not (loader.pin_memory and for_cuda and torch.cuda.is_available()):
        return -1
    if not pin_memory:
        _warn(pin_memory)
        return -1
    iterator._pin_memory = False  # or it would start a thread for that
    if gpu and gpu.index is not None:
        return int(gpu.index)
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


class LoaderContext(BaseContext):
    """Starts processes as `base` does, or for None as the default context does."""

    def __init__(self, base: BaseContext | None, installed: bool = False) -> None:
        self.base = base
        self.installed = installed

    def __repr__(self) -> str:
        return f"shmbuf.torch.loader_context({self.base and self.base.get_start_method()!r})"

    def _plain(self) -> Any:
        return self.base or torch.multiprocessing

    def get_context(self, method: str | None = None) -> Any:
        return self._plain().get_context() if method is None else loader_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._plain().get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> Any:
        caller = sys._getframe(1)
        iterator = _iterator_of(caller)
        if iterator is None:
            return self._plain().Queue(maxsize)
        results = vars(iterator).get(_RESULT_QUEUE)
        if isinstance(results, Results) and not results.is_set():
            return results.add_worker()
        if missing := [each for each in (collate_map, collate_tensor) if isinstance(each, Missing)]:
            _warn(missing[0])
        loader = caller.f_locals["loader"]
        pin_ordinal = _take_over_pinning(iterator, loader)
        return Results(loader.prefetch_factor, loader.collate_fn, pin_ordinal)

    def Event(self) -> Any:
        iterator = _iterator_of(sys._getframe(1))
        return self._plain().Event() if iterator is None else vars(iterator)[_RESULT_QUEUE]

    def Process(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        *more: Any,
        **options: Any,
    ) -> Any:
        args = tuple(args)
        results = next((each for each in args if type(each) is Results), None)
        if results is None or target is None:
            return self._plain().Process(group, target, name, args, *more, **options)
        return results.make_process(
            lambda run, arguments: self._plain().Process(
                group, run, name, arguments, *more, **options
            ),
            target,
            args,
        )


def loader_context(method: str | BaseContext | None = None) -> LoaderContext:
    """A `multiprocessing_context` with which any PyTorch-style loader hands batches over by shmbuf.

    `method` is a start method or a context to start the workers with; by default, the process's.
    One context serves any number of loaders and iterators.

    PyTorch refuses any context for a loader of its own class with `num_workers=0`. `install()`
    leaves such a loader alone.
    """
    if isinstance(method, LoaderContext):
        return LoaderContext(method.base)
    if isinstance(method, str):
        return LoaderContext(torch.multiprocessing.get_context(method))
    if method is not None and not isinstance(method, BaseContext):
        raise TypeError(
            f"method must be a start method or a multiprocessing context, not {method!r}"
        )
    return LoaderContext(method)


def context_property(installed: bool) -> Any:
    """`multiprocessing_context`, for a loader class whose workers always use shmbuf."""

    def get(loader: Any) -> Any:
        given = _STOCK.fget(loader)
        if isinstance(given, LoaderContext) or not loader.num_workers:
            return given
        return LoaderContext(given, installed)

    def set(loader: Any, context: Any) -> None:
        # A loader that is rebuilt from another's attributes may have no workers, and must not
        # keep what install() gave beyond uninstall().
        if isinstance(context, LoaderContext) and (context.installed or not loader.num_workers):
            context = context.base if loader.num_workers else None
        _STOCK.fset(loader, context)

    return property(get, set)


def install() -> None:
    """Give `loader_context()` to every PyTorch loader of this process that has workers.

    That includes subclasses, and loaders that exist already. Each keeps its start method. Workers
    that are running go on as they are.
    """
    torch.utils.data.DataLoader.multiprocessing_context = context_property(True)  # type: ignore[method-assign]


def uninstall() -> None:
    """Undo `install()`, for the workers that start from now on."""
    torch.utils.data.DataLoader.multiprocessing_context = _STOCK  # type: ignore[method-assign]
