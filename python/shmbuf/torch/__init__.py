"""PyTorch on shared memory: a DataLoader, a Queue, the backend "shmbuf" and a hook for DDP."""

import importlib
from typing import TYPE_CHECKING

from ..multiprocessing.queues import Queue
from . import distributed
from ._cached_dataset import CachedDataset
from ._context import install, loader_context, uninstall
from ._loader import DataLoader

__all__ = [
    "CachedDataset",
    "DataLoader",
    "HookState",
    "Queue",
    "ddp_hook",
    "install",
    "loader_context",
    "uninstall",
]

distributed.register()

if TYPE_CHECKING:
    from ._ddp import HookState, ddp_hook
else:

    def __getattr__(name: str) -> object:
        """The hook is imported on first use: a build of PyTorch may lack what it needs."""
        if name not in ("HookState", "ddp_hook"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module("._ddp", __name__), name)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"shmbuf's hook for DDP cannot use this PyTorch: {error}") from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
