"""PyTorch's iterator, less a profiler's mark that costs more than a small batch's handoff."""

from typing import Any

from torch.autograd import profiler
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


class _Iterator(_MultiProcessingDataLoaderIter):
    def __next__(self) -> Any:
        if profiler._is_profiler_enabled or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch = self._next_data()  # type: ignore[no-untyped-call]
        self._num_yielded += 1
        return batch


def mark_only_when_profiled(batches: Any) -> Any:
    """Any other kind of iterator is left as it is."""
    if type(batches) is _MultiProcessingDataLoaderIter:
        batches.__class__ = _Iterator
    return batches
