"""A read-only list that all processes read from one copy."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar, overload

from ._native import _RecordRows, _RecordTable

T_co = TypeVar("T_co", covariant=True)


class SharedList(_RecordRows, Sequence[T_co]):
    """A read-only sequence of picklable items, held once in shared memory.

    It goes to child processes by reference. Each read unpickles the item anew, so a change to what
    was read reaches no one else. A slice is a `SharedList` of the same memory.

    With `name`, the processes of one user share one list: the first reads its `iterable`, while the
    others wait for up to `timeout` seconds, and leave theirs unread.

    A name has up to 199 bytes, and belongs to one network namespace. Holders are found through
    /proc; a process that cannot see any there builds its own copy.

    A contiguous array or CPU tensor of 256 KiB or more is read as a copy-on-write view, until a
    process holds 16,384 views. Smaller ones are copied. A view of a larger tensor keeps only its
    own elements, with its axes in the same order, so an item's tensors no longer overlap. A tensor
    that was read cannot grow by `resize_` or `out=`.

    Through the standard library's pools, queues and pipes, the sender must live until the list is
    received, or reading it raises `shmbuf.PeerDied`. `pickle.dumps` and `torch.save` store the
    items, and for a slice those of the whole list.
    """

    _table: _RecordTable
    _rows: range

    def __init__(
        self, iterable: Iterable[T_co], name: str | None = None, *, timeout: float | None = None
    ) -> None:
        # Late, as pickle and multiprocessing would double the time of `import shmbuf`.
        from ._record_table import open_list

        table = open_list(iterable, name, timeout)
        SharedList.__setstate__(self, {"_table": table, "_rows": range(table.info()["length"])})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if type(self._table) is _RecordTable:
            self._select(self._table, self._rows.start, self._rows.step, len(self._rows))

    def _with_state(self, state: dict[str, Any]) -> Self:
        other = type(self).__new__(type(self))
        other.__setstate__(state)
        return other

    @property
    def nbytes(self) -> int:
        """The shared memory that it keeps alive."""
        return self._table.info()["nbytes"]

    def __len__(self) -> int:
        return len(self._rows)

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: SupportsIndex, /) -> T_co: ...
        @overload
        def __getitem__(self, index: slice, /) -> Self: ...
        def __getitem__(self, index: Any, /) -> Any: ...

    def _find(self, index: Any) -> Any:
        """The base class's `__getitem__` calls this for all but an int that is in range."""
        try:
            row = self._rows[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} items") from None
        except TypeError:
            if isinstance(index, slice):
                raise
            kind = type(index).__name__
            raise TypeError(f"SharedList indices must be integers or slices, not {kind}") from None
        if type(row) is int:
            return self._table.load(row)
        return self._with_state(vars(self) | {"_rows": row})

    def __iter__(self) -> Iterator[T_co]:
        return map(self._table.load, self._rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        if self is other:
            return True
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    __hash__ = None  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from copy import deepcopy

        memo[id(self._table)] = self._table
        return self._with_state(deepcopy(vars(self), memo))

    def __repr__(self) -> str:
        return f"<shmbuf.SharedList of {len(self)} items>"
