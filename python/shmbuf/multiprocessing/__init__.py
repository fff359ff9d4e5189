"""A stand-in for `multiprocessing`, whose queues, pipes and pools pass data in shared memory.

All other names and submodules are the standard library's.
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
