"""Stand-ins for PyTorch's DataLoader and multiprocessing Queue that use shmbuf's shared memory."""

from ._loader import DataLoader
from ._queue import Queue

__all__ = ["DataLoader", "Queue"]
