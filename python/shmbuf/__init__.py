"""Tensors in shared memory, between processes and GPUs."""

from . import ops as ops
from ._native import *  # noqa: F403
from ._native import __version__ as __version__
from ._records import CodecInfo as CodecInfo
from ._records import ConvertStats as ConvertStats
from ._records import CopyCounters as CopyCounters
from ._records import DeviceInfo as DeviceInfo
from ._records import DriverInfo as DriverInfo
from ._records import EncoderState as EncoderState
from ._records import FileInfo as FileInfo
from ._records import Peer as Peer
from ._records import PoolStats as PoolStats
from ._records import StoredTensor as StoredTensor
from ._records import StoreEntry as StoreEntry
from ._records import StoreInfo as StoreInfo
from ._shared_list import SharedList as SharedList
