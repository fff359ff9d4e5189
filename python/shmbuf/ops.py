"""Operations on tensors where they lie, under NumPy's names and rules, else PyTorch's."""

from __future__ import annotations

import array
import operator
from typing import TYPE_CHECKING, NamedTuple

from ._native import Pool, Tensor, asarray
from ._ops import *  # noqa: F403
from ._ops import _coo_accumulate, _coo_check, _coo_coalesce, _coo_sort, _profile_rows

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import SupportsIndex

    from ._native import _Array, _Stream


class ProfileRow(NamedTuple):
    """The calls of one operation that were slowed by the same causes, if by any."""

    name: str
    causes: tuple[str, ...]
    calls: int
    bytes: int
    seconds: float


def profile() -> list[ProfileRow]:
    """What the profiler has counted, the longest time first."""
    rows = [
        ProfileRow(name, tuple(causes), calls, size, seconds)
        for name, causes, calls, size, seconds in _profile_rows()
    ]
    return sorted(rows, key=lambda row: -row.seconds)


class COO:
    """A sparse tensor: `values[i]` lies at `indices[i]` on the leading axes. Duplicates add up.

    It holds the two arrays as asarray() gives them, so it shares their memory.
    """

    __slots__ = ("indices", "shape", "values")

    def __init__(self, indices: _Array, values: _Array, shape: Iterable[SupportsIndex]) -> None:
        self.indices = asarray(indices)
        self.values = asarray(values)
        self.shape = tuple(map(operator.index, shape))
        _coo_check(self)

    def __repr__(self) -> str:
        return f"<shmbuf.ops.COO {self.shape} of {self.values.shape[0]} {self.values.dtype} values>"

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, _Array], name: str) -> COO:
        """The one that tensors() put in a message or a file."""
        shape = asarray(tensors[f"{name}.shape"]).astype("int64").tolist()
        return cls(tensors[f"{name}.indices"], tensors[f"{name}.values"], shape)

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Its three parts, to send or to save."""
        return {
            f"{name}.indices": self.indices,
            f"{name}.values": self.values,
            f"{name}.shape": asarray(memoryview(array.array("q", self.shape))),
        }

    def sort(self, *, stream: _Stream = None) -> None:
        """Sort the rows in place, ascending and stably, and the values with them."""
        _coo_sort(self, stream)

    def coalesce(self, *, pool: Pool | None = None, stream: _Stream = None) -> COO:
        """A new, sorted one, in which each run of duplicates is added up."""
        return COO(*_coo_coalesce(self, pool, stream), self.shape)

    def add_to(self, dense: _Array, scale: float = 1, *, stream: _Stream = None) -> None:
        """`dense[index] += scale * value` for each row in order."""
        _coo_accumulate(self, dense, scale, stream)

    def to_dense(self, *, stream: _Stream = None) -> Tensor:
        """A new dense tensor, on the device of the values."""
        return _coo_accumulate(self, None, 1, stream)
