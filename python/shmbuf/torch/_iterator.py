"""PyTorch's iterator, less a profiler's mark that costs more than a small batch's handoff."""

from typing import Any

from torch.autograd import profiler
from torch.utils.data import dataloader

_Stock: Any = getattr(dataloader, "_MultiProcessingDataLoaderIter", object)
_NEEDED = ("_next_data", "_num_yielded", "_IterableDataset_len_called")


class _Iterator(_Stock):  # type: ignore[misc]
    def __next__(self) -> Any:
        if profiler._is_profiler_enabled or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch


def mark_only_when_profiled(batches: Any) -> Any:
    """Any other kind of iterator is left as it is, and so is one whose private names have moved."""
    known = hasattr(profiler, "_is_profiler_enabled") and all(hasattr(batches, n) for n in _NEEDED)
    if type(batches) is _Stock and known:
        batches.__class__ = _Iterator
    return batches
