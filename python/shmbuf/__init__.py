"""Tensors in shared memory, between processes and GPUs."""

from ._native import *  # noqa: F403
from ._native import __version__ as __version__
from ._records import PoolStats as PoolStats
