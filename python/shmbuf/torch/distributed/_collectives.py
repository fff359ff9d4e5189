"""The methods that torch.distributed calls, each turned into calls of a Group or a Cluster."""

import datetime
import math
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ._cluster import Cluster
from ._machines import Machines
from ._work import LOST_RANK, Pending, Receive, Work

Tensors = list[Tensor]

_OPS = {
    int(getattr(dist.ReduceOp, name)): op
    for name, op in {
        "SUM": "sum",
        "AVG": "mean",
        "PRODUCT": "prod",
        "MIN": "min",
        "MAX": "max",
        "BAND": "and",
        "BOR": "or",
        "BXOR": "xor",
    }.items()
}
_NO_TIMEOUT = datetime.timedelta(0)
# Its functional collectives wait once for each output, and do not keep a Python Work alive.
_FORGETS_WORK = torch.__version__ < "2.7"


# A group is given each tensor's `data`. Autograd then sees no more than it does with Gloo, not even
# a new version, and the memory lasts even if the program gives the tensor other data.
def _each(tensors: Tensors) -> Tensors:
    return [tensor.data for tensor in tensors]


def _one(tensors: Tensors) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"a collective takes one tensor for each rank, not {len(tensors)}")
    tensor = tensors[0].data
    # A group compares shapes, but one rank's scalar may be another's vector of one element.
    return tensor if tensor.ndim or tensor.is_sparse else tensor.unsqueeze(0)


def _reduction(opts: Any) -> dict[str, Any]:
    op = opts.reduceOp
    if name := _OPS.get(hash(op)):
        return {"op": name, "wrap": True}
    if op == dist.ReduceOp.PREMUL_SUM and hasattr(op, "factor"):
        return {"op": "sum", "scale": float(op.factor)}
    return {"op": str(op.op)}  # which the group refuses on every rank


class _Ended:
    """Takes the place of a group that this rank has given up, and says why to every call."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, call: str) -> NoReturn:
        raise dist.DistBackendError(f"the process group is over: {self._why}")

    def close(self) -> None:
        pass


class Collectives:
    """What the Backend of new releases of PyTorch and the ProcessGroup of older ones share."""

    def _join(
        self, store: Any, rank: int, size: int, timeout: datetime.timedelta, is_whole_group: bool
    ) -> None:
        self._timeout = timeout.total_seconds()
        self._is_whole_group = is_whole_group
        try:
            machines = Machines(store, rank, size, self._timeout)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        self._size, self._count = size, 0
        self._cluster = Cluster(machines) if len(machines.ranks) > 1 else None
        self._group: Any = self._cluster or machines.local
        # C++ may hold a Work without its Python part, which must live until it is waited for.
        self._pending = Pending(keep_all=is_whole_group, leave_group=machines.local.close)
        # A group refuses a second thread's call, where Gloo queues it.
        self._turn = threading.RLock()

    def _run(
        self, opts: Any, outputs: Tensors, call: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Work | None:
        timeout = opts.timeout
        seconds = timeout.total_seconds() if timeout > _NO_TIMEOUT else self._timeout
        try:
            with self._turn:
                self._count += 1
                if getattr(opts, "asyncOp", True):
                    started = call(*arguments, timeout=seconds, async_op=True, **options)
                    return self._pending.add(Work(self._pending, [started], outputs))
                call(*arguments, timeout=seconds, **options)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        return Work(self._pending, [], outputs) if self._is_whole_group else None

    def _as_one(self, works: list[Work | None], outputs: Tensors) -> Work:
        for work in works:
            self._pending.works.pop(work, None)  # type: ignore[arg-type]
        calls = [call for work in works if work is not None for call in work._calls]
        whole = Work(self._pending, calls, outputs)
        if _FORGETS_WORK:
            whole.waits_to_come = len(outputs)
        return self._pending.add(whole) if calls or self._is_whole_group else whole

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = _one(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._run(opts, tensors, self._group.all_reduce, tensor, **_reduction(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        work = self._run(opts, tensors, self._group.all_reduce, _each(tensors), **_reduction(opts))
        return self._as_one([work], tensors)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work:
        """Gathers every rank's entries. It blocks, since their number is not known before."""
        own = _one(tensors).coalesce()
        indices, values = own.indices(), own.values()
        is_sum = opts.reduceOp == dist.ReduceOp.SUM
        self._turn.acquire()
        try:
            layout = torch.tensor([len(values), is_sum, len(indices), *own.shape])
            layouts = layout.new_empty(self._size, len(layout))
            self._group.all_gather(layout, layouts, timeout=self._timeout)
            if not layouts[:, 1].all():
                raise ValueError("sparse tensors can only be summed")
            if (layouts[:, 1:] != layout[1:]).any():
                raise ValueError("the ranks' sparse tensors differ in shape")
            counts = layouts[:, 0].tolist()
            all_indices = indices.new_empty(len(indices), sum(counts))
            all_values = values.new_empty(sum(counts), *values.shape[1:])
            self._group.all_gather(indices, all_indices.split(counts, 1), timeout=self._timeout)
            self._group.all_gather(values, all_values.split(counts), timeout=self._timeout)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        finally:
            self._turn.release()
        total = torch.sparse_coo_tensor(all_indices, all_values, own.shape, check_invariants=False)
        with torch.no_grad():
            tensors[0].copy_(total.coalesce())
        return self._pending.add(Work(self._pending, [], tensors))

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        call = self._group.reduce
        return self._run(opts, tensors, call, _one(tensors), root=opts.rootRank, **_reduction(opts))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._run(opts, tensors, self._group.broadcast, _one(tensors), opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        return self._run(opts, outputs[0], self._group.all_gather, _one(inputs), _each(outputs[0]))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._run(opts, [output], self._group.all_gather, input.data, output.data)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's list of outputs must have {len(inputs)} tensors")
        works = [
            Collectives.allgather(self, [parts], [input], opts)
            for input, *parts in zip(inputs, *outputs, strict=True)
        ]
        return self._as_one(works, [output for of_rank in outputs for output in of_rank])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        works = [Collectives.all_gather_single(self, *pair, opts) for pair in pairs]
        return self._as_one(works, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        parts = _each(outputs[0]) if outputs else []
        call = self._group.gather
        return self._run(opts, parts, call, _one(inputs), opts.rootRank, out=parts or None)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        out = output.data if opts.rootRank == self.rank() else None  # type: ignore[attr-defined]
        return self._run(opts, [output], self._group.gather, input.data, opts.rootRank, out=out)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        parts = _each(inputs[0]) if inputs else []
        call = self._group.scatter
        return self._run(opts, outputs, call, parts or None, opts.rootRank, out=_one(outputs))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        call, parts = self._group.reduce_scatter, _each(inputs[0])
        return self._run(opts, outputs, call, parts, out=_one(outputs), **_reduction(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        call = self._group.reduce_scatter
        return self._run(opts, [output], call, input.data, out=output.data, **_reduction(opts))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        works = [Collectives.reduce_scatter_single(self, *pair, opts) for pair in pairs]
        return self._as_one(works, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._run(opts, outputs, self._group.all_to_all, _each(inputs), _each(outputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_splits: list[int], splits: list[int], opts: Any
    ) -> Work | None:
        cuts = {"splits": splits or None, "out_splits": out_splits or None}
        call = self._group.all_to_all
        return self._run(opts, [output], call, input.data, output.data, **cuts)

    def barrier(self, opts: Any) -> Work | None:
        return self._run(opts, [], self._group.barrier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names the ranks that did not come."""
        if work := Collectives.barrier(self, opts):
            work.wait()

    def send(self, tensors: Tensors, dst: int, tag: int) -> Any:
        if self._cluster:
            return self._cluster.gloo.send(tensors, dst, tag)
        try:
            self._group.send(_one(tensors), dst, tag, timeout=self._timeout)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        return Work(self._pending, [], tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Any:
        if self._cluster:
            gloo = self._cluster.gloo
            return (
                gloo.recv_anysource(tensors, tag) if src is None else gloo.recv(tensors, src, tag)
            )
        try:
            call = self._group.recv(_one(tensors), src, tag, timeout=math.inf, async_op=True)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        sender = "any rank" if src is None else f"rank {src}"
        why = f"timed out after {self._timeout:g} s, waiting for a tensor from {sender}"

        def give_up() -> NoReturn:
            self._group.close()
            self._group = _Ended(why)
            raise dist.DistBackendError(why)

        return Receive(self._pending, call, tensors, self._timeout, give_up)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return Collectives.recv(self, tensors, None, tag)

    def getBackendName(self) -> str:
        return "shmbuf"

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it between the ranks."""
        return self._count

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Lets the collectives that have been started end, as the peers count on them."""
        self._pending.finish()
        self.abort()

    def abort(self) -> None:
        self._group.close()
        self._pending.close()
