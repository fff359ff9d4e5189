"""PyTorch on shmbuf's shared memory: a DataLoader, a multiprocessing Queue and a hook for DDP."""

from ._cached_dataset import CachedDataset
from ._ddp import HookState, ddp_hook
from ._loader import DataLoader
from ._queue import Queue

__all__ = ["CachedDataset", "DataLoader", "HookState", "Queue", "ddp_hook"]
