"""Contexts whose queues, pipes and pools are shmbuf's."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

from . import connection, pool, queues

# The standard pools take any context, but use the pipe inside its SimpleQueue.
_STANDARD_POOLS = {"concurrent.futures.process", "multiprocessing.pool"}


class Context(BaseContext):
    """Starts processes as the standard context `base` does."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self._name = base.get_start_method()
        self.Process = base.Process

    def __reduce__(self) -> Any:
        return get_context, (self._name,)

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)

    def Queue(self, maxsize: int = 0) -> Any:
        return queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return queues.JoinableQueue(maxsize)

    def SimpleQueue(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__") in _STANDARD_POOLS:
            return self._base.SimpleQueue()
        return queues.SimpleQueue()

    def Pipe(self, duplex: bool = True) -> Any:
        return connection.Pipe(duplex)

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> pool.Pool:
        return pool.Pool(processes, initializer, initargs, maxtasksperchild, self)


_contexts: dict[str, Context] = {}


def get_context(method: str | None = None) -> Context:
    """As the standard function. `set_start_method` sets the default for both."""
    base = multiprocessing.get_context(method)
    return _contexts.setdefault(base.get_start_method(), Context(base))
