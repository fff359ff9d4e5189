"""Which ranks of a job share memory, and the two-level reduction over the machines they make up."""

import datetime
import json
import secrets
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

import shmbuf

MAX_GROUP_SIZE = 64

_BACKEND_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "xor": dist.ReduceOp.BXOR,
}


class Machines:
    """A rank's groups. Only a machine's first rank, its leader, talks to other machines.

    All the ranks construct it together. Ranks with different labels count as different machines.
    The leaders talk through Gloo, or with `nccl` through NCCL.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        label: str | None = None,
        nccl: bool = False,
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, datetime.timedelta(seconds=timeout)
        # A store outlives its groups, so each use takes keys of its own.
        use = (store.add("shmbuf/arrivals", 1) - 1) // size
        self.store = PrefixStore(f"shmbuf/{use}", store)
        machines = self._find_machines(label)
        self.ranks = list(machines.values())
        self.index = next(index for index, ranks in enumerate(self.ranks) if rank in ranks)
        self.name = list(machines)[self.index]
        own = self.ranks[self.index]
        self.is_leader = rank == own[0]
        self.local = shmbuf.Group(self.name, own.index(rank), len(own), timeout)
        self.leaders: Any = None
        if self.is_leader and len(self.ranks) > 1:
            keys = PrefixStore("leaders", self.store)
            backend: Any = dist.ProcessGroupNCCL if nccl else dist.ProcessGroupGloo
            self.leaders = backend(keys, self.index, len(self.ranks), self.timeout)

    def all_reduce(self, tensor: torch.Tensor, op: Any = "sum", **options: Any) -> None:
        """`Group.all_reduce` over all the machines. Every rank gets the same bits."""
        if len(self.ranks) == 1:
            self.local.all_reduce(tensor, op, **options)
            return
        if op == "mean":
            op, options["scale"] = "sum", options.get("scale", 1) / self.size
        self.local.reduce(tensor, op, **options)
        if self.is_leader:
            try:
                self.reduce_among_leaders(tensor, op, options.get("timeout"))
            except BaseException:
                self.close()  # the machine's other ranks would wait for this one
                raise
        self.local.broadcast(tensor, timeout=options.get("timeout"))

    def reduce_among_leaders(
        self, tensor: torch.Tensor, op: str = "sum", timeout: float | None = None
    ) -> None:
        """On the leaders of several machines: the middle stage of `all_reduce`, in place."""
        if tensor.dtype == torch.bool:
            op = {"sum": "max", "prod": "min"}.get(op, op)
        dense = tensor.contiguous()
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(_BACKEND_OPS[op])
        if timeout is not None:
            options.timeout = datetime.timedelta(seconds=timeout)
        real = torch.view_as_real(dense) if dense.is_complex() else dense
        self.leaders.allreduce([real], options).wait()
        if dense is not tensor:
            tensor.copy_(dense)

    def close(self) -> None:
        self.local.close()
        self.leaders = None

    def _gather(self, key: str, value: Any) -> list[Any]:
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self.store.wait(keys, self.timeout)
        return [json.loads(each) for each in self.store.multi_get(keys)]

    def _find_machines(self, label: str | None) -> dict[str, list[int]]:
        """A fresh name for each machine, and its ranks: those that can connect to each other."""
        own = f"torch-{secrets.token_hex(8)}"
        with shmbuf.listen(own):
            reachable = (
                name
                for name, its_label in self._gather("listener", (own, label))
                if its_label == label and (name == own or _is_reachable(name))
            )
            firsts = self._gather("first", next(reachable))
        ranks = defaultdict(list)
        for rank, first in enumerate(firsts):
            ranks[first].append(rank)
        return {
            f"{name}-{start}": members[start : start + MAX_GROUP_SIZE]
            for name, members in ranks.items()
            for start in range(0, len(members), MAX_GROUP_SIZE)
        }


def _is_reachable(name: str) -> bool:
    try:
        shmbuf.connect(name, timeout=0).close()
    except TimeoutError:
        return False
    return True
