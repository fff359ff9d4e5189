"""A communication hook for DistributedDataParallel.

A bucket passes two threads. The first adds it up within the machine, and encodes the machine's
share of the mean. The second exchanges that with the other machines, and decodes the sum.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import shmbuf

from ._ddp_machines import Machines
from ._ddp_residuals import BucketResidual, Residuals
from ._ddp_scale import Scaler, loss_scale, watch_scalers

# Positions in a sparse message have 32 bits, and DDP's first bucket can be the whole model.
MAX_MESSAGE_ELEMENTS = 2**30

# For `adaptive` without a density. A small bucket sends a larger share: its time is mostly latency,
# and a small model suffers most from sparse updates. DENSEST gives a bitmap, 1/16 of the raw size.
SPARSEST, DENSEST, FEWEST_SENT = 0.01, 0.1, 2**14


@dataclasses.dataclass
class _Job:
    gradients: torch.Tensor
    like: torch.Tensor  # has the dtype that is encoded, and takes no memory
    residual: BucketResidual | None
    stream: torch.cuda.Stream | None
    done: "torch.futures.Future[torch.Tensor]"
    messages: list[shmbuf.Tensor] = dataclasses.field(default_factory=list)


class HookState:
    """The state of `ddp_hook` for one model: `model.register_comm_hook(state, ddp_hook)`.

    codec: what each machine's gradients are encoded with.
    scaler: what scales the loss, with a `get_scale()`. A `GradScaler` is found without this.
    module: the model, so that `state_dict()` has its parameters' names and not their numbers.
    process_group: the one that DDP was given.
    machine: a label; ranks with different ones count as different machines.
    timeout: seconds to wait for another rank.
    """

    def __init__(
        self,
        codec: str = "raw",
        *,
        scaler: Scaler | None = None,
        module: torch.nn.Module | None = None,
        process_group: dist.ProcessGroup | None = None,
        machine: str | None = None,
        timeout: float = 1800,
    ) -> None:
        shmbuf.Encoder(codec)  # refuses a bad spec now, and not in the first backward pass
        self.codec = codec
        self.scaler = scaler
        self.module = module
        self.process_group = process_group
        self.machine = machine
        self.timeout = timeout
        name = codec.partition(":")[0]
        self._is_lossy = any(each.lossy for each in shmbuf.codecs() if each.name == name)
        if self._is_lossy and scaler is None:
            watch_scalers()
        self._residuals = Residuals({})
        self._residuals_rank: int | None = None
        self._keys: dict[int, str] = {}
        self._machines: Machines | None = None
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._local_thread = ThreadPoolExecutor(1, "shmbuf-ddp-local")
        self._remote_thread = ThreadPoolExecutor(1, "shmbuf-ddp-remote")
        self._last_bucket: int | None = None
        self._unagreed_scale: float | None = None
        self._loss_scale = 1.0
        self._failure: Exception | None = None

    @property
    def machines(self) -> list[list[int]] | None:
        """The ranks of each machine, once the first backward pass has found them."""
        return self._machines.ranks if self._machines else None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the residuals, free of the loss scale. A machine's first rank has them all."""
        return {"rank": self._residuals_rank, "residuals": self._residuals.snapshot()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the residuals. Those that another rank saved are not taken."""
        self._residuals = Residuals(state["residuals"])
        self._residuals_rank = state["rank"]

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """As in a pickled DDP model, the process group becomes the default one."""
        names = "codec", "scaler", "module", "machine", "timeout"
        return {name: getattr(self, name) for name in names}, self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        HookState.__init__(self, **state[0])
        self.load_state_dict(state[1])

    def _connect(self) -> Machines:
        if self._machines is None:
            group = self.process_group or dist.group.WORLD
            assert isinstance(group, dist.ProcessGroup)
            self._machines = Machines(group, self.machine, self.timeout)
            if self.module is not None:
                self._keys = {id(each): name for name, each in self.module.named_parameters()}
        return self._machines

    def _start_step(self) -> None:
        if self._residuals_rank != dist.get_rank():
            self.load_state_dict({"rank": dist.get_rank(), "residuals": {}})
        self._residuals.commit()
        self._unagreed_scale = loss_scale(self.scaler) if self._is_lossy else None

    def _agree_on_scale(self, machines: Machines) -> None:
        """A rank that has run out of data no longer follows the scale, but may be the leader."""
        if self._unagreed_scale is not None:
            own = torch.tensor(self._unagreed_scale, dtype=torch.float64, device="cpu")
            self._loss_scale = max(machines.reductions.all_gather(own).tolist()) or 1.0
            self._unagreed_scale = None

    def _check_sparse(self, done: "torch.futures.Future[torch.Tensor]") -> torch.Tensor:
        sparse = done.wait()
        self._residuals.record_result(_is_finite(sparse._values()))
        return sparse

    def _find_residual(self, bucket: GradBucket, like: torch.Tensor) -> BucketResidual:
        parameters, offsets = {}, []
        start = bucket.buffer().storage_offset()
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            key = self._keys.setdefault(id(parameter), str(len(self._keys)))
            # A bucket holds a complex number as two reals, but its offsets count it as one.
            is_complex = parameter.is_complex()
            parameters[key] = torch.view_as_real(parameter) if is_complex else parameter
            offsets.append(int(view.storage_offset() - start) * (2 if is_complex else 1))
        return self._residuals.begin(parameters, offsets, like)

    def _submit(self, bucket: GradBucket) -> "torch.futures.Future[torch.Tensor]":
        machines = self._connect()
        gradients = bucket.buffer()
        # DDP may skip buckets that are unused, the first too.
        if self._last_bucket is None or bucket.index() <= self._last_bucket:
            self._start_step()
        self._last_bucket = bucket.index()
        if gradients.is_sparse:
            return allreduce_hook(machines.group, bucket).then(self._check_sparse)
        dtype = gradients.dtype
        if self._is_lossy:
            dtype = torch.promote_types(dtype, torch.float32)
        like = gradients.new_empty(1, dtype=dtype).expand(len(gradients))
        keeps_residual = self._is_lossy and machines.is_leader
        job = _Job(
            gradients,
            like,
            self._find_residual(bucket, like) if keeps_residual else None,
            self._side_stream(bucket) if gradients.is_cuda else None,
            torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None),
        )
        self._local_thread.submit(self._run, self._add_within_machine, job)
        # DDP sees an exception only if a callback raises it.
        return job.done.then(lambda done: done.wait())

    def _side_stream(self, bucket: GradBucket) -> torch.cuda.Stream:
        device = bucket.buffer().device
        if bucket.index() not in self._streams:
            self._streams[bucket.index()] = torch.cuda.Stream(device)
        stream = self._streams[bucket.index()]
        stream.wait_stream(torch.cuda.current_stream(device))
        return stream

    def _run(self, stage: Callable[[Machines, _Job], None], job: _Job) -> None:
        machines = self._connect()
        try:
            with _on_stream(job.stream):
                stage(machines, job)
        except Exception as error:
            # The other ranks of this machine would otherwise wait for this one.
            self._failure = self._failure or error
            machines.close()
            job.done.set_exception(self._failure)  # type: ignore[arg-type]

    def _add_within_machine(self, machines: Machines, job: _Job) -> None:
        if self.codec == "raw" and len(machines.ranks) == 1:
            job.done.set_result(machines.reductions.all_reduce(job.gradients, "mean"))
            return
        self._agree_on_scale(machines)
        share = self._take_share(machines, job)
        if job.residual:
            # encode() changes only `residual`, so the old residual is given as the input, and the
            # share as `residual`. The old one then survives a step that has to be discarded.
            parts = zip(_split(job.residual.kept), _split(share), strict=True)
            with job.residual.withholding_unused():
                job.messages = [
                    shmbuf.encode(old, self._spec_for(old), residual=new) for old, new in parts
                ]
        elif machines.is_leader and self.codec != "raw":
            job.messages = [shmbuf.encode(part, self.codec) for part in _split(share)]
        self._remote_thread.submit(self._run, self._add_across_machines, job)

    def _spec_for(self, part: torch.Tensor) -> str:
        if self.codec != "adaptive":
            return self.codec
        return f"adaptive:{min(max(FEWEST_SENT / max(len(part), 1), SPARSEST), DENSEST)}"

    def _take_share(self, machines: Machines, job: _Job) -> torch.Tensor:
        """On the leader: this machine's part of the mean, and with a residual, unscaled."""
        share = job.residual.draft if job.residual else job.gradients
        weight, unscale = 1 / machines.group.size(), 1 / self._loss_scale
        if job.like.dtype == job.gradients.dtype:
            machines.reductions.reduce(job.gradients, scale=weight * unscale, out=share)
        elif machines.reductions.reduce(job.gradients, scale=weight) is not None:
            shmbuf.accumulate([job.gradients], share, scale=unscale)
        return share

    def _add_across_machines(self, machines: Machines, job: _Job) -> None:
        if self.codec == "raw":
            machines.add_up(job.gradients)
        else:
            for index, part in enumerate(_split(job.gradients)):
                own = job.messages[index] if machines.is_leader else None
                messages = machines.exchange(own, job.like[: len(part)])
                shmbuf.accumulate(messages, part, scale=self._loss_scale)
        if job.residual:
            self._residuals.mark_written(job.residual)
            self._residuals.record_result(_is_finite(job.gradients))
        job.done.set_result(job.gradients)


def _is_finite(tensor: torch.Tensor) -> bool:
    """The sum is quick, but can overflow where no element has."""
    total = tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
    return bool(total.isfinite() or tensor.isfinite().all())


def _split(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tensor, MAX_MESSAGE_ELEMENTS)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
    else:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield


def ddp_hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket through shared memory within a machine, and encoded between machines."""
    return state._submit(bucket)
