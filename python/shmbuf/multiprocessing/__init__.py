"""A stand-in for `multiprocessing`, whose queues, pipes and pools pass data in shared memory.

All other names and submodules are the standard library's.

References. A `shmbuf.Tensor` among a Process's or an initializer's arguments is shared too. An
encoded one is copied, and one that a forked child has inherited and sends on arrives as a read-only
copy. The descriptors of what goes by reference wait in the queue: up to 252 different sets, and
half of `ulimit -n`. Past that, `submit` waits for earlier tasks. Otherwise the receiver fetches
them from the sender, which must be alive, as it must be for a queue or connection that is sent in a
message, and under PyTorch's "file_system" sharing strategy. If it has ended, a shared PyTorch
tensor of up to 256 MiB arrives as a copy, with a warning.

Memory. What arrives stays private across a later fork. A process that keeps over 8,192 blocks
copies what it takes into its own memory. The blocks of a killed process are free within about a
second. A `Pipe` or `SimpleQueue` always has room for two messages. A `Pipe` holds at most nine that
have a buffer of over 32 KiB or anything that goes by reference, and of others as many as the
standard one. Tasks beyond twice the workers wait as private copies, one for each different content;
`map` and `imap` of a `Pool` make no such copies.

Signals. If a handler raises while an item is being unpickled, the item comes from this process's
next `get`, or goes back into the queue when the process closes it or exits.

GPUs. A `shmbuf.Tensor` that does not go by reference is copied on its GPU, and arrives contiguous.
Any GPU tensor's memory is reused once the consumer has dropped it, has finished its queued work,
and has made another call to shmbuf. It counts against the producer's pool, and once the producer
has gone, against the queue's budget, for each GPU apart. A queue refers to at most 256 segments of
GPU memory, each of which takes about two of the user's descriptors in flight. At that limit, or at
`ulimit -n`, `put` waits as at the budget.
"""

import importlib
import importlib.machinery
import importlib.util
import multiprocessing as _standard
import sys
from multiprocessing import *  # noqa: F403
from types import ModuleType
from typing import Any

from ._context import get_context  # type: ignore[assignment]
from ._executor import ProcessPoolExecutor
from .connection import Pipe
from .pool import Pool
from .queues import JoinableQueue, Queue, SimpleQueue  # type: ignore[assignment]

__all__ = [
    "JoinableQueue",
    "Pipe",
    "Pool",
    "ProcessPoolExecutor",
    "Queue",
    "SimpleQueue",
    "get_context",
]
__all__ += sorted(set(_standard.__all__) - set(__all__))


def __getattr__(name: str) -> Any:
    return getattr(_standard, name)


class _StandardSubmodules:
    """Imports `multiprocessing.managers` for `shmbuf.multiprocessing.managers`, and so on."""

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name.startswith(f"{__name__}.") and importlib.util.find_spec(name.partition(".")[2]):
            return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.partition(".")[2])


sys.meta_path.append(_StandardSubmodules())
