"""Pickles a NumPy array to what NumPy's own pickling gives, in less time and with one copy."""

import pickle
from typing import Any

import numpy as np

from .. import asarray
from ._native import LARGEST_INLINE
from ._pickling import Call, Packing, part

_MAX_RANK = 16  # of a shmbuf.Tensor

# By identity, as a dtype with metadata equals the plain one.
_CODES = {id(np.dtype(code)): code for code in "?bBhHiIlLqQefdgFDG"}


def _rebuild_small(shape: tuple[int, ...], code: str, data: bytes) -> Any:
    return np.ndarray(shape, code, data).copy()


def reduce_array(array: Any, packing: Packing) -> Any:
    dtype, flags, protocol = array.dtype, array.flags, packing.standard_protocol
    if protocol >= 5 and not flags.writeable:  # it arrives read-only
        return NotImplemented
    if array.nbytes <= LARGEST_INLINE:
        code = _CODES.get(id(dtype))
        if code and flags.c_contiguous and array.size:
            return _rebuild_small, (array.shape, code, array.tobytes())
        return array.__reduce_ex__(protocol)
    if dtype.hasobject or not dtype.isnative or (protocol >= 5 and _is_permuted(array)):
        return array.__reduce_ex__(protocol)
    order = "F" if flags.fnc else "C"
    data: object
    is_strided = not flags.forc and dtype.itemsize in (1, 2, 4, 8) and array.ndim <= _MAX_RANK
    if is_strided and packing.for_queue:
        data = Call(part, packing.batch.add_copy(asarray(array.view(f"u{dtype.itemsize}"))))
    elif flags.writeable:
        data = pickle.PickleBuffer(array.ravel(order).view("uint8"))
    else:  # a read-only buffer would make a read-only array
        data = Call(part, packing.batch.add_copy(asarray(array.ravel(order).view("uint8"))))
    return np.ndarray, (array.shape, dtype, data, 0, None, order)


def _is_permuted(array: Any) -> bool:
    """Since NumPy 2.3, protocol 5 keeps the order of such an array's axes in memory."""
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    return not array.flags.forc and bool(array.transpose(axes).flags.c_contiguous)
