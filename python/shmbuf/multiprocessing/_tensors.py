"""Pickles a host `shmbuf.Tensor` by reference, so that every process sees the others' writes."""

import os
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from .. import Tensor, asarray
from ._native import borrow, lend


class SegmentFile:
    """An open file description of a segment. The blocks that it has locked are on loan."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.blocks: list[int] = []

    def fileno(self) -> int:
        return self._fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._fd)

    def __reduce__(self) -> Any:
        return receive_segment, (DupFd(self._fd),)


def receive_segment(descriptor: Any) -> SegmentFile:
    return SegmentFile(descriptor.detach())


def _borrow(file: SegmentFile, *description: Any) -> Tensor:
    return borrow(file.fileno(), *description)


def _read_only(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return asarray(data).view(dtype).reshape(shape)


def reduce_tensor(tensor: Tensor, files: dict[int, SegmentFile]) -> Any:
    """`files` has the segments of the pickle so far, by inode."""

    def reopen(fd: int, inode: int, start: int) -> SegmentFile:
        if inode not in files:
            files[inode] = SegmentFile(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
        files[inode].blocks.append(start)
        return files[inode]

    if tensor.device != "cpu" or tensor.codec != "raw" or not tensor.size:
        return tensor.__reduce__()
    if loan := lend(tensor, reopen):
        return _borrow, (*loan, tensor.dtype, tensor.shape, tensor.strides, tensor.readonly)

    # A write to a copy would never reach the sender, so it is refused.
    return _read_only, (bytes(tensor), tensor.dtype, tensor.shape)


_spawned: weakref.WeakKeyDictionary[Any, dict[int, SegmentFile]] = weakref.WeakKeyDictionary()


def _reduce_for_child(tensor: Tensor) -> Any:
    """A forked child shares the tensors among its arguments, and so does a spawned one."""
    popen = get_spawning_popen()
    if popen is None:
        return tensor.__reduce__()
    return reduce_tensor(tensor, _spawned.setdefault(popen, {}))


ForkingPickler.register(Tensor, _reduce_for_child)
