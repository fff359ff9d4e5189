"""Pickles a NumPy array to what NumPy's own pickling gives, in less time and with one copy."""

import pickle
from typing import Any

import numpy as np

from .. import asarray
from ._native import LARGEST_INLINE, PickledBatch
from ._pickling import STANDARD_PROTOCOL, Call, part

_MAX_RANK = 16  # of a shmbuf.Tensor

# By identity, as a dtype with metadata equals the plain one.
_CODES = {id(np.dtype(code)): code for code in "?bBhHiIlLqQefdgFDG"}


def _rebuild_small(shape: tuple[int, ...], code: str, data: bytes) -> Any:
    return np.ndarray(shape, code, data).copy()


def reduce_array(array: Any, batch: PickledBatch, for_queue: bool) -> Any:
    dtype, flags = array.dtype, array.flags
    if STANDARD_PROTOCOL >= 5 and not flags.writeable:  # it arrives read-only
        return NotImplemented
    if array.nbytes <= LARGEST_INLINE:
        code = _CODES.get(id(dtype))
        if code and flags.c_contiguous and array.size:
            return _rebuild_small, (array.shape, code, array.tobytes())
        return array.__reduce_ex__(STANDARD_PROTOCOL)
    if dtype.hasobject or not dtype.isnative or (STANDARD_PROTOCOL >= 5 and _is_permuted(array)):
        return array.__reduce_ex__(STANDARD_PROTOCOL)
    order = "F" if flags.fnc else "C"
    data: object
    if not flags.forc and for_queue and dtype.itemsize in (1, 2, 4, 8) and array.ndim <= _MAX_RANK:
        data = Call(part, batch.add_copy(asarray(array.view(f"u{dtype.itemsize}"))))
    elif flags.writeable:
        data = pickle.PickleBuffer(array.ravel(order).view("uint8"))
    else:  # a read-only buffer would make a read-only array
        data = Call(part, batch.add_copy(asarray(array.ravel(order).view("uint8"))))
    return np.ndarray, (array.shape, dtype, data, 0, None, order)


def _is_permuted(array: Any) -> bool:
    """Since NumPy 2.3, protocol 5 keeps the order of such an array's axes in memory."""
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    return not array.flags.forc and bool(array.transpose(axes).flags.c_contiguous)
