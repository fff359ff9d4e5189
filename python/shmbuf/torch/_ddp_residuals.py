"""What a machine has not sent yet, by parameter, laid out as DDP's buckets are at the moment."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import torch

# The search for a gradient that is not zero ends with the first piece of this size that has one.
SEARCH_ELEMENTS = 2**16


@dataclasses.dataclass(eq=False)
class BucketResidual:
    """A step reads `kept` and writes `draft`, so that it can be taken back at no cost."""

    kept: torch.Tensor
    draft: torch.Tensor
    spans: list[slice]  # of the parameters that have elements
    starts: torch.Tensor  # of the spans

    @contextlib.contextmanager
    def withholding_unused(self) -> Iterator[None]:
        """Around the encoding of `kept + draft`: send nothing where a parameter's draft is all 0.

        DDP drops what arrives for a parameter that no rank has used, and does not tell a hook.
        """
        # One element of each parameter rules out nearly all of those that were used.
        suspects = self.draft[self.starts].eq(0).nonzero().flatten().tolist()
        unused = [self.spans[each] for each in suspects if _is_zero(self.draft[self.spans[each]])]
        for span in unused:
            self.draft[span].sub_(self.kept[span])
        yield
        for span in unused:
            self.draft[span].add_(self.kept[span])


def _is_zero(tensor: torch.Tensor) -> bool:
    return not any(piece.count_nonzero() for piece in tensor.split(SEARCH_ELEMENTS))


@dataclasses.dataclass
class Place:
    bucket: BucketResidual
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def view(self) -> torch.Tensor:
        return self.bucket.kept.as_strided(self.shape, self.strides, self.offset)


class Residuals:
    def __init__(self, saved: Mapping[str, torch.Tensor]) -> None:
        self._unplaced = dict(saved)
        self._places: dict[str, Place] = {}
        self._buckets: dict[tuple[str, ...], BucketResidual] = {}
        self._drafted: list[BucketResidual] = []
        self._overflowed = False

    def begin(
        self, parameters: Mapping[str, torch.Tensor], offsets: list[int], like: torch.Tensor
    ) -> BucketResidual:
        """The residual of the bucket whose parameters lie at these offsets in `like`."""
        layout = tuple(parameters)
        if layout not in self._buckets:
            sizes = zip(offsets, (each.numel() for each in parameters.values()), strict=True)
            spans = [slice(offset, offset + size) for offset, size in sizes if size]
            starts = like.new_tensor([span.start for span in spans], dtype=torch.int64)
            bucket = BucketResidual(torch.zeros_like(like), torch.empty_like(like), spans, starts)
            for (key, parameter), offset in zip(parameters.items(), offsets, strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self._move(key, Place(bucket, offset, parameter.shape, strides))
            self._buckets = {
                other: its
                for other, its in self._buckets.items()
                if parameters.keys().isdisjoint(other)
            }
            self._buckets[layout] = bucket
        return self._buckets[layout]

    def mark_written(self, bucket: BucketResidual) -> None:
        """Have commit() keep this bucket's draft."""
        self._drafted.append(bucket)

    def record_result(self, is_finite: bool) -> None:
        """Record whether a bucket of this step came out finite. Any thread may call this."""
        if not is_finite:
            self._overflowed = True

    def commit(self) -> None:
        """Between steps: keep the last one's drafts, unless any of its buckets overflowed."""
        for bucket in [] if self._overflowed else self._drafted:
            bucket.kept, bucket.draft = bucket.draft, bucket.kept
        self._drafted, self._overflowed = [], False

    def snapshot(self) -> dict[str, torch.Tensor]:
        self.commit()
        placed = {key: place.view().to("cpu", copy=True) for key, place in self._places.items()}
        return self._unplaced | placed

    def _move(self, key: str, place: Place) -> None:
        before = self._places[key].view() if key in self._places else self._unplaced.get(key)
        if before is not None:
            if before.shape != place.shape:
                raise ValueError(
                    f"the saved residual of parameter {key} has the shape {tuple(before.shape)}, "
                    f"but the parameter has {tuple(place.shape)}"
                )
            place.view().copy_(before)
        self._unplaced.pop(key, None)
        self._places[key] = place
