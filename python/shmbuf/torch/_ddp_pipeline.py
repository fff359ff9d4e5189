"""Averages buckets over a job's machines while the backward pass goes on.

A bucket passes three threads, so that the link is busy while others are encoded and decoded. The
first adds it up within the machine, and encodes it. The second makes a reduce-scatter and an
all-gather of the encoded pieces among the leaders. The third decodes it, and hands it to all ranks.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.dlpack import from_dlpack

import shmbuf

from ._ddp_residuals import Layout
from .distributed._machines import Machines

CODEC_NAMES = [codec.name for codec in shmbuf.codecs()]
# The size of these codecs' messages does not depend on the values.
FIXED_SIZE = {"raw", "fp16", "bf16", "fp8e4m3", "fp8e5m2", "int4", "int8", "uint8", "int16"}
DEFAULT_THRESHOLD = 0.001

Messages = list[list[shmbuf.Tensor]]  # by machine


@dataclasses.dataclass
class Job:
    gradients: torch.Tensor
    layout: Layout | None  # on a leader that encodes
    stream: torch.cuda.Stream | None
    finish: Callable[[torch.Tensor], torch.Tensor]  # makes the result from the mean
    done: "torch.futures.Future[torch.Tensor]"
    scale: float = 1.0
    messages: Messages = dataclasses.field(default_factory=list)
    # For each span of the layout, the messages that add up to its mean.
    terms: list[tuple[shmbuf.Tensor, ...]] = dataclasses.field(default_factory=list)


class Pipeline:
    def __init__(self, machines: Machines, spec: str) -> None:
        self.machines = machines
        local, count = machines.local, len(machines.ranks)
        # One thread reduces a bucket while another broadcasts an earlier one, so each has a group.
        seconds = machines.timeout.total_seconds()
        self._broadcasts = shmbuf.Group(f"{machines.name}-out", local.rank, local.size, seconds)
        self._threads = [ThreadPoolExecutor(1, f"shmbuf-ddp-{stage}") for stage in range(3)]
        self._name, _, parameter = spec.partition(":")
        self._share_spec = self._sum_spec = spec
        if self._name in ("threshold", "bitmap"):
            # One step of the sum must carry as much as a step from every machine.
            self._sum_spec = f"{self._name}:{float(parameter or DEFAULT_THRESHOLD) * count}"
        # With more than two, the backend's order of addition would depend on DDP's buckets.
        self.encodes = spec != "raw" or count > 2
        # Two machines send no more by swapping whole buckets, and so encode once and wait once.
        self.owners = count if count > 2 else 1
        self._scale = 1.0
        self._unagreed_scale: float | None = None
        self._headers: dict[tuple[torch.dtype, int], tuple[int, int]] = {}
        self._scratch = torch.empty(0, device="cpu")
        # Not the exception, whose traceback would keep the model alive.
        self._failure: str | None = None

    def start_step(self, loss_scale: float) -> None:
        """Give this rank's loss scale for the buckets that follow, or 0 if it has none."""
        self._unagreed_scale = loss_scale

    def submit(self, job: Job, stage: int = 0) -> None:
        if self._failure:
            job.done.set_exception(RuntimeError(self._failure))  # type: ignore[arg-type]
        else:
            self._threads[stage].submit(self._run, job, stage)

    def fail(self, error: Exception) -> None:
        """The other ranks would otherwise wait for this one."""
        self._failure = self._failure or f"{type(error).__name__}: {error}"
        self.machines.close()
        self._broadcasts.close()

    def close(self) -> None:
        self.fail(RuntimeError("the hook's state was closed"))
        for thread in self._threads:
            thread.shutdown(wait=False)

    def _run(self, job: Job, stage: int) -> None:
        try:
            with _on_stream(job.stream):
                following = (self._add_within_machine, self._exchange, self._hand_out)[stage](job)
                if following is None:
                    job.done.set_result(job.finish(job.gradients))
                else:
                    self.submit(job, following)
        except Exception as error:
            self.fail(error)
            self.submit(job)

    def _add_within_machine(self, job: Job) -> int | None:
        machines, layout = self.machines, job.layout
        if not self.encodes and len(machines.ranks) == 1:
            machines.all_reduce(job.gradients, "mean")
            return None
        if self._unagreed_scale is not None:
            # A rank that has run out of data no longer follows the scale, but may be the leader.
            own = torch.tensor(self._unagreed_scale, dtype=torch.float64, device="cpu")
            self._scale = max(machines.local.all_gather(own).tolist()) or 1.0
            self._unagreed_scale = None
        job.scale = self._scale
        machines.local.reduce(job.gradients, scale=1 / machines.size)
        if layout:
            layout.pack(job.gradients)
            if job.scale != 1:
                layout.draft.div_(job.scale)
            unsent = machines.index if self.owners > 1 else None
            job.messages = [
                [] if owner == unsent else _encode(layout, spans, self._share_spec)
                for owner, spans in enumerate(layout.messages)
            ]
        return 1 if machines.is_leader else 2

    def _exchange(self, job: Job) -> int:
        layout, own = job.layout, self.machines.index
        if layout is None:
            self.machines.reduce_among_leaders(job.gradients)
            return 2
        count = len(self.machines.ranks)
        if self.owners == 1:
            shares = self._all_to_all(layout.draft, job.messages * count, layout.messages * count)
            job.terms = list(zip(*shares, strict=True))
            return 2
        spans = layout.messages[own]
        shares = self._all_to_all(layout.draft, job.messages, [spans] * count)
        del shares[own]
        for span, *others in zip(spans, *shares, strict=True):
            shmbuf.accumulate(others, layout.draft[span], add=True)
        # The error of encoding the sum stays in the owner's residual, with that of its shares.
        sums = _encode(layout, spans, self._sum_spec)
        arrived = self._all_to_all(layout.draft, [sums] * count, layout.messages)
        job.terms = [(each,) for each in itertools.chain(*arrived)]
        return 2

    def _hand_out(self, job: Job) -> None:
        if job.layout:
            packed = self._scratch_like(job.layout.draft)
            for span, terms in zip(itertools.chain(*job.layout.messages), job.terms, strict=True):
                shmbuf.accumulate(terms, packed[span], scale=job.scale)
            job.layout.unpack(packed, job.gradients)
        self._broadcasts.broadcast(job.gradients)

    def _scratch_like(self, like: torch.Tensor) -> torch.Tensor:
        """Fresh pages cost more than decoding does. PyTorch recycles only a GPU's memory."""
        if like.is_cuda:
            return torch.empty_like(like)
        if len(self._scratch) < like.nbytes:
            self._scratch = like.new_empty(like.nbytes, dtype=torch.uint8)
        return self._scratch[: like.nbytes].view(like.dtype) if len(like) else like

    def _all_to_all(
        self, like: torch.Tensor, outgoing: Messages, expected: list[list[slice]]
    ) -> Messages:
        """Send each leader its messages. Returns those from each, which decode to `expected`."""
        own = self.machines.index
        if len(outgoing) == 1:
            return outgoing
        sent = [[] if peer == own else its for peer, its in enumerate(outgoing)]
        expected = [[] if peer == own else its for peer, its in enumerate(expected)]
        if self._name in FIXED_SIZE:
            headers = [self._fixed_header(like, span) for span in itertools.chain(*expected)]
        else:
            rows = [_header(each) for each in itertools.chain(*sent)]
            table = like.new_tensor(rows, dtype=torch.int64).view(-1, 2)
            headers = self._swap(table, [*map(len, sent)], [*map(len, expected)]).tolist()
        unread = iter(headers)
        by_peer = [list(itertools.islice(unread, len(its))) for its in expected]
        payloads = [from_dlpack(each.payload) for each in itertools.chain(*sent)]
        arrived = self._swap(
            torch.cat([like.new_empty(0, dtype=torch.uint8), *payloads]),
            [sum(each.nbytes for each in its) for its in sent],
            [sum(size for _, size in its) for its in by_peer],
        )
        parts = iter(arrived.split_with_sizes([size for _, size in headers]))
        received = [
            [
                shmbuf.from_payload(
                    next(parts), CODEC_NAMES[codec], like.dtype, (s.stop - s.start,)
                )
                for (codec, _), s in zip(its, spans, strict=True)
            ]
            for its, spans in zip(by_peer, expected, strict=True)
        ]
        received[own] = outgoing[own]
        return received

    def _fixed_header(self, like: torch.Tensor, span: slice) -> tuple[int, int]:
        key = like.dtype, span.stop - span.start
        if key not in self._headers:
            self._headers[key] = _header(shmbuf.encode(like[span], self._name))
        return self._headers[key]

    def _swap(self, rows: torch.Tensor, sent: list[int], expected: list[int]) -> torch.Tensor:
        arrived = rows.new_empty((sum(expected), *rows.shape[1:]))
        leaders, own = self.machines.leaders, self.machines.index
        if rows.is_cuda:
            works = [leaders.alltoall_base(arrived, rows, expected, sent)]
        else:
            # Gloo's own all-to-all sends first. The word that a rank is ready to receive then
            # queues behind its data, and the two directions of a link take turns.
            peers = [(own + step) % len(sent) for step in range(1, len(sent))]
            inputs, outputs = rows.split_with_sizes(sent), arrived.split_with_sizes(expected)
            works = [leaders.recv([outputs[peer]], peer, 0) for peer in peers if expected[peer]]
            works += [leaders.send([inputs[peer]], peer, 0) for peer in peers if sent[peer]]
        for work in works:
            work.wait()
        return arrived


def _header(message: shmbuf.Tensor) -> tuple[int, int]:
    return CODEC_NAMES.index(message.codec), message.nbytes


def _encode(layout: Layout, spans: list[slice], spec: str) -> list[shmbuf.Tensor]:
    if not len(layout.kept):
        return [shmbuf.encode(layout.draft[span], spec) for span in spans]
    # encode() changes only `residual`, so the old residual is given as the input, and the
    # gradients as `residual`. The old one then survives a step that has to be discarded.
    return [shmbuf.encode(layout.kept[span], spec, residual=layout.draft[span]) for span in spans]


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
    else:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
