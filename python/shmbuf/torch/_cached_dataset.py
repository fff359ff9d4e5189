"""A dataset that keeps another's samples in shared memory."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from shmbuf._record_table import open_cache, to_record


class CachedDataset(Dataset[Any]):
    """Keeps what `dataset[i]` returned, once for all workers and epochs, in up to `budget` bytes.

    Past the budget it calls the dataset. `transform` runs on each sample after the cache, so random
    augmentation belongs there. With `name`, the processes of one user share one cache. Other
    attributes are the dataset's.

    The samples that a batch lacks come from one call of the dataset's `__getitems__`. A key that is
    not an integer in `range(len(dataset))`, such as a slice or -1, goes to the dataset and is not
    cached. A sample that is not cached is the dataset's own object. If the dataset raises, or a
    sample cannot be pickled, the next read asks the dataset again. If a worker is killed as it
    stores a sample, that one stays uncached, and no one reads a part of it.

    Reads, names and passing it on are as for `shmbuf.SharedList`, except that it arrives empty
    where a list would raise PeerDied. A pickle or a deep copy is empty too. A named cache has its
    first holder's budget. Using the name for a dataset of another length, or for a list, raises
    ValueError.
    """

    def __init__(
        self,
        dataset: Any,
        budget: float = 8 << 30,
        name: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        kind = type(dataset)
        is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
        if not is_indexed or issubclass(kind, IterableDataset):
            raise TypeError(f"dataset must have a length and be indexed, unlike {kind.__name__}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {type(transform).__name__}")
        size = int(budget) if isinstance(budget, float) else budget  # such as 2e9
        self._dataset = dataset
        self._length = len(dataset)
        self._table = open_cache(self._length, size, name, timeout)
        self._has_warned = False
        self.transform = transform

    @property
    def dataset(self) -> Any:
        """It cannot be replaced, as the cache holds its samples."""
        return self._dataset

    @property
    def cached(self) -> int:
        """How many samples are in the cache."""
        return self._table.info()["stored"]

    @property
    def nbytes(self) -> int:
        """How much of the budget is in use."""
        return self._table.info()["nbytes"]

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._dataset, name)

    def __getitem__(self, index: Any) -> Any:
        row = self._row_of(index)
        if row is None:
            sample = self._dataset[index]
        elif (sample := self._table.load(row)) is self._table:
            sample = self._store(row, self._dataset[row])
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """The samples that are not cached come from one call of the dataset's `__getitems__`."""
        fetch = getattr(self._dataset, "__getitems__", None)
        if not fetch or type(self).__getitem__ is not CachedDataset.__getitem__:
            return [self[index] for index in indices]
        rows = [self._row_of(index) for index in indices]
        samples = [self._table if row is None else self._table.load(row) for row in rows]
        if missing := [at for at, sample in enumerate(samples) if sample is self._table]:
            fetched = fetch([indices[at] if rows[at] is None else rows[at] for at in missing])
            if not isinstance(fetched, list) or len(fetched) != len(missing):
                raise TypeError(
                    f"{type(self._dataset).__name__}.__getitems__ must return a list with a sample "
                    "for each index, or its samples cannot be cached"
                )
            for at, sample in zip(missing, fetched, strict=True):
                row = rows[at]
                samples[at] = sample if row is None else self._store(row, sample)
        return samples if self.transform is None else [self.transform(one) for one in samples]

    def _row_of(self, index: Any) -> int | None:
        """None for a key whose meaning only the dataset knows, such as a slice, a name or -1."""
        if type(index) is not int:
            if getattr(index, "ndim", 0) or not hasattr(index, "__index__"):
                return None
            index = operator.index(index)
        return int(index) if 0 <= index < self._length else None

    def _store(self, row: int, sample: Any) -> Any:
        if self._table.wants(row):
            record = to_record(sample, row)
            try:
                self._table.put(row, record)
            except MemoryError as error:
                if not self._has_warned:
                    self._has_warned = True
                    warnings.warn(f"the cache cannot grow: {error}", RuntimeWarning, stacklevel=3)

        # The sample may be the dataset's own memory, from which other samples are yet to be cached.
        private = self._table.load(row)
        return sample if private is self._table else private
