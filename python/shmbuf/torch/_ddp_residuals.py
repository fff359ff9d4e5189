"""How a leader lays out a bucket for encoding, and the residuals that it keeps in that layout.

Each parameter is cut into pieces, each of which one machine adds up. The cuts and the owners depend
on the parameter alone, and no block of a codec spans two pieces. So the result does not depend on
DDP's buckets, which are different in the first step of every run, a resumed one too.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping

import torch

from ._ddp_model import Model

BLOCK = 256  # a multiple of every scaled codec's block
MIN_PIECE = 4096
MAX_MESSAGE = 2**30  # positions in a sparse message have 32 bits


def as_reals(parameter: torch.Tensor) -> torch.Tensor:
    """A bucket holds a complex number as two reals."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter


def _cut(count: int, owners: int) -> list[int]:
    """The sizes of a parameter's pieces. All but the last are whole blocks."""
    blocks, pieces = -(-count // BLOCK), min(owners, -(-count // MIN_PIECE))
    ends = [min(blocks * (piece + 1) // pieces * BLOCK, count) for piece in range(pieces)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


class Layout:
    """A bucket's pieces, ordered by their owners. A step packs the gradients into `draft`.

    With a residual it reads `kept`, and leaves the next one in `draft`, so that the step can be
    taken back at no cost.
    """

    def __init__(
        self,
        parameters: list[tuple[int, int]],
        owners: int,
        new_zeros: Callable[[int], torch.Tensor],
        is_lossy: bool,
        message_per_piece: bool,
    ) -> None:
        """`parameters` has the position in the model, and the element count, of each."""
        self._sizes: list[int] = []  # of the pieces, in the bucket's order
        self._pieces_of: list[slice] = []  # each parameter's range of those
        owned: list[list[int]] = [[] for _ in range(owners)]
        for position, count in parameters:
            first = len(self._sizes)
            for turn, size in enumerate(_cut(count, owners), position):
                owned[turn % owners].append(len(self._sizes))
                self._sizes.append(size)
            self._pieces_of.append(slice(first, len(self._sizes)))
        self._spans = [slice(0)] * len(self._sizes)
        self.messages: list[list[slice]] = []  # by owner
        end, padding = 0, list[int]()
        for pieces in owned:
            start = end
            for piece in pieces:
                size = self._sizes[piece]
                self._spans[piece] = slice(end, end + size)
                end += size + -size % BLOCK
                padding += range(self._spans[piece].stop, end)
            spans = [self._spans[each] for each in pieces] if message_per_piece else []
            self.messages.append(
                [
                    slice(first, min(first + MAX_MESSAGE, span.stop))
                    for span in spans or [slice(start, end)]
                    for first in range(span.start, span.stop, MAX_MESSAGE)
                ]
            )
        self.draft = new_zeros(end)
        self.kept = new_zeros(end if is_lossy else 0)
        self._padding = self.draft.new_tensor(padding, dtype=torch.int64)
        self._views: dict[int, list[torch.Tensor]] = {}

    def pack(self, gradients: torch.Tensor) -> None:
        self.draft.index_fill_(0, self._padding, 0)
        _copy(self._pieces(self.draft), list(gradients.split_with_sizes(self._sizes)))

    def unpack(self, packed: torch.Tensor, gradients: torch.Tensor) -> None:
        _copy(list(gradients.split_with_sizes(self._sizes)), [packed[each] for each in self._spans])

    def keep_draft(self) -> None:
        # A checkpoint has no padding, where a codec with an offset leaves a residual too.
        self.kept, self.draft = self.draft.index_fill_(0, self._padding, 0), self.kept

    def take_back(self, index: int) -> None:
        """Have this step leave one parameter's residual as it was."""
        pieces = self._pieces_of[index]
        _copy(self._pieces(self.draft)[pieces], self._pieces(self.kept)[pieces])

    def read(self, index: int) -> torch.Tensor:
        return torch.cat([self.kept[:0], *self._pieces(self.kept)[self._pieces_of[index]]])

    def write(self, index: int, flat: torch.Tensor) -> None:
        pieces = self._pieces_of[index]
        _copy(self._pieces(self.kept)[pieces], list(flat.split_with_sizes(self._sizes[pieces])))

    def _pieces(self, own: torch.Tensor) -> list[torch.Tensor]:
        if id(own) not in self._views:
            self._views[id(own)] = [own[each] for each in self._spans]
        return self._views[id(own)]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@dataclasses.dataclass
class _Place:
    layout: Layout
    index: int
    like: torch.Tensor  # has the parameter's shape and strides, and no memory

    def read(self) -> torch.Tensor:
        return self.layout.read(self.index).as_strided(self.like.shape, self.like.stride())

    def write(self, name: str, residual: torch.Tensor) -> None:
        if residual.shape != self.like.shape:
            raise ValueError(
                f"the saved residual of parameter {name} has the shape {tuple(residual.shape)}, "
                f"but the parameter has {tuple(self.like.shape)}"
            )
        flat = self.layout.kept.new_empty(residual.numel())
        flat.as_strided(self.like.shape, self.like.stride()).copy_(residual)
        self.layout.write(self.index, flat)


class Residuals:
    """The layouts of DDP's present buckets, and the saved residuals that are in none of them."""

    def __init__(self, saved: Mapping[str, torch.Tensor]) -> None:
        self._unplaced = dict(saved)
        self._places: dict[str, _Place] = {}
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._drafted: list[Layout] = []
        self._overflowed = False

    def layout(
        self, model: Model, parameters: list[torch.Tensor], new_layout: Callable[[], Layout]
    ) -> Layout:
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            if not self._layouts:
                self._unplaced = model.rename(self._unplaced)
            layout = new_layout()
            for index, parameter in enumerate(parameters if len(layout.kept) else []):
                like = torch.empty_like(as_reals(parameter), device="meta")
                self._move(model, parameter, _Place(layout, index, like))
            moved = set(key)
            self._layouts = {
                old: its for old, its in self._layouts.items() if moved.isdisjoint(old)
            }
            self._layouts[key] = layout
        return self._layouts[key]

    def record(self, layout: Layout | None, result: torch.Tensor) -> None:
        """Have commit() keep this bucket's draft. Any thread may call this."""
        if layout:
            self._drafted.append(layout)
        # The sum is quick, but can overflow where no element has.
        total = result.sum(dtype=torch.promote_types(result.dtype, torch.float32))
        if not (total.isfinite() or result.isfinite().all()):
            self._overflowed = True

    def commit(self) -> None:
        """Between steps: keep the last one's drafts, unless any of its buckets overflowed."""
        for layout in [] if self._overflowed else self._drafted:
            layout.keep_draft()
        self._drafted, self._overflowed = [], False

    def snapshot(self) -> dict[str, torch.Tensor]:
        self.commit()
        unplaced = {name: each.clone() for name, each in self._unplaced.items()}
        return unplaced | {name: place.read().cpu() for name, place in self._places.items()}

    def _move(self, model: Model, parameter: torch.Tensor, place: _Place) -> None:
        name = model.name(parameter)
        # Version 0.1 numbered the residuals unless it was given the module.
        key = name if name in self._unplaced else str(model.number(parameter))
        if name in self._places:
            place.write(name, self._places[name].read())
        elif key in self._unplaced:
            place.write(name, self._unplaced.pop(key))
        self._places[name] = place
