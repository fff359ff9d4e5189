"""A communication hook for DistributedDataParallel, and its state."""

import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket, PrefixStore
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import shmbuf

from ._ddp_model import Model
from ._ddp_pipeline import Job, Pipeline
from ._ddp_residuals import Layout, Residuals, as_reals
from ._ddp_scale import Scaler, ScalerCheck
from ._private import private
from .distributed._machines import Machines

# For `adaptive` without a density. A small model sends a larger share: its time is mostly latency,
# and it suffers most from sparse updates. DENSEST gives a bitmap, 1/16 of the raw size.
SPARSEST, DENSEST, FEWEST_SENT = 0.01, 0.1, 2**15

_store_of = private("torch.distributed.distributed_c10d._get_process_group_store", "run ddp_hook")


class HookState:
    """The state of `ddp_hook` for one model: `model.register_comm_hook(state, ddp_hook)`.

    codec: what the gradients are encoded with between machines.
    scaler: what scales the loss: a `GradScaler`, or anything else with a `get_scale()`.
    module: whose names for the parameters `state_dict()` uses; by default, the one that DDP wraps.
    process_group: DDP's is found without this, and one with other ranks is refused.
    machine: a label; ranks with different ones count as different machines.
    timeout: seconds to wait for another rank.

    Each machine adds a bucket up, and its first rank encodes the sum. The first ranks talk through
    Gloo, or through NCCL if DDP does. Two machines swap their messages; more make a reduce-scatter
    and an all-gather, and so encode twice. Sparse gradients go as they do in plain DDP.

    A threshold applies to a machine's share of the mean gradient, and `adaptive` and `flexible`
    choose one for each parameter. Without a density, `adaptive` sends 1% of a large model, and up
    to 10% of a small one.

    A rank uses only the residuals that it saved itself, and only while it is its machine's first.
    Once the model and the state are dropped, the hook's threads end and its connections close.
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
        self._name = codec.partition(":")[0]
        self._is_lossy = any(each.lossy for each in shmbuf.codecs() if each.name == self._name)
        self._scaler_check = ScalerCheck()
        self._residuals = Residuals({})
        self._residuals_rank: int | None = None
        self._model: Model | None = None
        self._group: dist.ProcessGroup | None = None
        self._pipeline: Pipeline | None = None
        self._close_pipeline: Callable[[], object] = lambda: None
        self._machines: list[list[int]] | None = None
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._last_bucket: int | None = None

    @property
    def module(self) -> torch.nn.Module | None:
        return self._module() if self._module else None

    @module.setter
    def module(self, module: torch.nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)

    @property
    def machines(self) -> list[list[int]] | None:
        """The ranks of each machine, once the first backward pass has found them."""
        return self._machines

    def state_dict(self) -> dict[str, Any]:
        """A copy of the residuals, free of the loss scale. A machine's first rank has them all."""
        self._claim_residuals()
        rank, residuals = self._residuals_rank, self._residuals.snapshot()
        # torch.distributed.checkpoint keeps one rank's value for each key, and loads only the keys
        # that a fresh state has. It takes a tuple whole, so that under this key each gets its own.
        return {"rank": rank, "residuals": residuals, f"of_rank_{rank}": (rank, residuals)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the residuals. Those that another rank saved are not taken."""
        own = (value for key, value in state.items() if key.startswith("of_rank_"))
        rank, residuals = next(own, None) or (state["rank"], state["residuals"])
        self._residuals = Residuals({name: each.clone() for name, each in residuals.items()})
        self._residuals_rank = rank

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        names = "codec", "scaler", "machine", "timeout"
        return {name: getattr(self, name) for name in names}, self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        HookState.__init__(self, **state[0])
        self.load_state_dict(state[1])

    def _claim_residuals(self) -> None:
        if dist.is_initialized() and self._residuals_rank != dist.get_rank():
            self._residuals, self._residuals_rank = Residuals({}), dist.get_rank()

    def _find_model(self, parameter: torch.Tensor) -> Model:
        if self._model is None or self._model.is_gone():
            self._model = Model(self, parameter, self.module)
            self._group = self._last_bucket = None
        self._model.check_owns(parameter)
        return self._model

    def _connect(self, model: Model, group: dist.ProcessGroup, device: torch.device) -> None:
        self._close_pipeline()
        # The store may still have the keys of a run that died while it connected.
        token = torch.tensor(secrets.randbits(63), device=device)
        dist.broadcast(token, dist.get_global_rank(group, 0), group)
        store = PrefixStore(f"ddp-{token.item()}", _store_of(group))
        nccl = device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group)
        machines = Machines(store, group.rank(), group.size(), self.timeout, self.machine, nccl)
        spec = self.codec
        if spec == "adaptive":
            spec += f":{min(max(FEWEST_SENT / max(model.elements, 1), SPARSEST), DENSEST)}"
        self._pipeline, self._group = Pipeline(machines, spec), group
        self._close_pipeline = weakref.finalize(self, self._pipeline.close)
        self._machines = [[dist.get_global_rank(group, r) for r in its] for its in machines.ranks]
        self._residuals = Residuals(self._residuals.snapshot())

    def _start_step(self, model: Model, is_active: bool) -> float | None:
        """Returns the loss scale, if it matters."""
        self._claim_residuals()
        self._residuals.commit()
        if not self._is_lossy:
            return None
        if not is_active:
            return 0.0
        self._scaler_check.run(self.scaler, model.is_frozen)
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def _submit(self, bucket: GradBucket) -> "torch.futures.Future[torch.Tensor]":
        gradients, parameters = bucket.buffer(), bucket.parameters()
        model = self._find_model(parameters[0])
        group = model.group(self.process_group)
        # A rank that has run out of data stands in with zeros, outside a backward pass.
        is_active = torch._C._current_graph_task_id() >= 0
        # DDP may skip buckets that are unused, the first too.
        is_first = self._last_bucket is None or bucket.index() <= self._last_bucket
        self._last_bucket = bucket.index()
        scale = self._start_step(model, is_active) if is_first else None
        if group is not self._group:
            self._connect(model, group, gradients.device)
        pipeline = self._pipeline
        assert pipeline
        residuals, keeps_residual = self._residuals, self._is_lossy and pipeline.machines.is_leader
        used = model.take_used(parameters) if self._is_lossy and not gradients.is_sparse else None
        usage = _Usage(model, group, bucket, is_active, used)
        layout = None
        if pipeline.encodes and pipeline.machines.is_leader and not gradients.is_sparse:
            owners = pipeline.owners
            layout = residuals.layout(
                model, parameters, lambda: self._new_layout(model, bucket, owners)
            )

        def finish(mean: torch.Tensor) -> torch.Tensor:
            usage.apply(mean, layout)
            if keeps_residual:
                residuals.record(layout, mean._values() if mean.is_sparse else mean)
            return mean

        if scale is not None:
            pipeline.start_step(scale)
        if gradients.is_sparse:
            return allreduce_hook(group, bucket).then(lambda done: finish(done.wait()))
        stream = self._side_stream(bucket) if gradients.is_cuda else None
        done: torch.futures.Future[torch.Tensor]
        done = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
        pipeline.submit(Job(gradients, layout, stream, finish, done))
        # DDP sees an exception only if a callback raises it.
        return done.then(lambda done: done.wait())

    def _new_layout(self, model: Model, bucket: GradBucket, owners: int) -> Layout:
        gradients, dtype = bucket.buffer(), bucket.buffer().dtype
        if self._is_lossy:
            dtype = torch.promote_types(dtype, torch.float32)
        return Layout(
            [(model.position(each), as_reals(each).numel()) for each in bucket.parameters()],
            owners,
            lambda count: gradients.new_zeros(count, dtype=dtype),
            self._is_lossy,
            # These choose one threshold for a whole message.
            message_per_piece=self._name in ("adaptive", "flexible"),
        )

    def _side_stream(self, bucket: GradBucket) -> torch.cuda.Stream:
        device = bucket.buffer().device
        if bucket.index() not in self._streams:
            self._streams[bucket.index()] = torch.cuda.Stream(device)
        stream = self._streams[bucket.index()]
        stream.wait_stream(torch.cuda.current_stream(device))
        return stream


class _Usage:
    """Where it matters, counts the ranks that still have data, and those that used each parameter.

    DDP drops the mean of a parameter that no rank used, and so the residual that went with it.
    """

    def __init__(
        self,
        model: Model,
        group: dist.ProcessGroup,
        bucket: GradBucket,
        is_active: bool,
        used: list[bool] | None,
    ) -> None:
        self._size = group.size() if model.averages_over_active_ranks() else None
        self._work = None
        self._unused: list[tuple[int, torch.Tensor, torch.Tensor | None]] = []
        if used is None and self._size is None:
            return
        gradients, parameters = bucket.buffer(), bucket.parameters()
        counts = [*(used or []), is_active]
        self._counts = torch.tensor(counts, dtype=torch.int32, device=gradients.device)
        self._work = dist.all_reduce(self._counts, group=group, async_op=True)
        if used and not all(used):
            views = gradients.split_with_sizes([as_reals(each).numel() for each in parameters])
            self._unused = [
                (index, view, None if parameters[index].grad is None else view.clone())
                for index, view in enumerate(views)
                if not used[index]
            ]

    def apply(self, mean: torch.Tensor, layout: Layout | None) -> None:
        if self._work is None:
            return
        self._work.wait()
        *users, active = self._counts.tolist()
        if self._size and active != self._size:
            mean.mul_(self._size / active)
        for index, view, before in self._unused:
            if not users[index]:
                # The view may be the parameter's gradient, which DDP promises to leave as it is.
                view.fill_(0) if before is None else view.copy_(before)
                if layout:
                    layout.take_back(index)


def ddp_hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket through shared memory within a machine, and encoded between machines."""
    try:
        return state._submit(bucket)
    except Exception as error:
        if state._pipeline:
            state._pipeline.fail(error)
        raise
