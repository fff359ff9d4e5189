"""A Group's collectives for ranks on several machines: shared memory within each, Gloo between."""

import concurrent.futures
import functools
import hashlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

import shmbuf

from ._machines import Machines

Parts = Tensor | Sequence[Tensor]

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


class Mismatch(ValueError):
    """The ranks made different calls. All of them know it, and nothing has changed."""


class Started:
    """A call on the cluster's thread, with the methods of a shmbuf.Work."""

    def __init__(self, future: concurrent.futures.Future[None]) -> None:
        self.wait, self.done = future.result, future.done


def _digest(*values: Any) -> int:
    """Small enough that the sum over a million ranks fits 64 bits."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=5).digest())


def _flatten(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _unflatten(flat: Tensor, parts: Sequence[Tensor]) -> None:
    for part, piece in zip(parts, flat.split(_counts(parts)), strict=True):
        part.copy_(piece.view(part.shape))


def _counts(parts: Sequence[Tensor]) -> list[int]:
    return [part.numel() for part in parts]


def _collective(body: Callable[..., None]) -> Callable[..., Started | None]:
    """Run it on the cluster's thread, which keeps blocking and asynchronous calls in order."""

    @functools.wraps(body)
    def call(
        self: "Cluster", *arguments: Any, timeout: float, async_op: bool = False, **options: Any
    ) -> Started | None:
        self._check_open()
        run = functools.partial(body, self, *arguments, **options)
        future = self._thread.submit(self._run, run, timeout)
        return Started(future) if async_op else future.result()

    return call


class Cluster:
    """Data that is combined or copied to all goes between the machines' leaders, so that it crosses
    the network once for each machine. Data for one rank goes straight to it."""

    def __init__(self, machines: Machines) -> None:
        self.rank, self.size = machines.rank, machines.size
        self._machines, self._local = machines, machines.local
        self._neighbours = machines.ranks[machines.index]
        self._timeout = machines.timeout.total_seconds()
        keys = PrefixStore("all", machines.store)
        self._gloo: Any = dist.ProcessGroupGloo(keys, self.rank, self.size, machines.timeout)
        self._end = ""
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "shmbuf-cluster")

    @property
    def gloo(self) -> Any:
        """A Gloo backend of all the ranks."""
        self._check_open()
        return self._gloo

    def close(self) -> None:
        self._disconnect("it was destroyed")
        self._thread.shutdown(wait=False)

    @_collective
    def barrier(self) -> None:
        self._agree("barrier")

    @_collective
    def all_reduce(self, x: Parts, op: str, **options: Any) -> None:
        tensors = [x] if isinstance(x, Tensor) else x
        self._agree("all_reduce", op, options, [(each.dtype, each.numel()) for each in tensors])
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            alike = [each for each in tensors if each.dtype == dtype]
            flat = alike[0] if len(alike) == 1 else _flatten(alike)
            if dtype == torch.int16 or (op in ("min", "max") and dtype.is_floating_point):
                # Gloo lacks the one, and loses a NaN in the others.
                parts = self._only(0, flat)
                self._reduce_scatter(parts, op, parts[self.rank], **options)
                self._all_gather(parts[self.rank], parts)
            else:
                self._machines.all_reduce(flat, op, **options)
            if len(alike) > 1:
                _unflatten(flat, alike)

    @_collective
    def reduce(self, x: Tensor, op: str, root: int, **options: Any) -> None:
        parts = self._only(root, x)
        self._reduce_scatter(parts, op, parts[self.rank], **options)

    @_collective
    def reduce_scatter(self, x: Parts, op: str, out: Tensor, **options: Any) -> None:
        self._reduce_scatter(self._cut(x), op, out, **options)

    @_collective
    def broadcast(self, x: Tensor, root: int) -> None:
        parts = self._only(root, x)
        self._all_gather(parts[self.rank], parts)

    @_collective
    def all_gather(self, x: Tensor, out: Parts) -> None:
        self._all_gather(x, self._cut(out))

    @_collective
    def gather(self, x: Tensor, root: int, out: Parts | None) -> None:
        outputs = self._only(None, x) if out is None else self._cut(out)
        self._all_to_all(self._only(root, x), outputs)

    @_collective
    def scatter(self, x: Parts | None, root: int, out: Tensor) -> None:
        inputs = self._only(None, out) if x is None else self._cut(x)
        self._all_to_all(inputs, self._only(root, out))

    @_collective
    def all_to_all(self, x: Parts, out: Parts, splits: Any = None, out_splits: Any = None) -> None:
        self._all_to_all(self._cut(x, splits), self._cut(out, out_splits))

    def _all_gather(self, x: Tensor, parts: list[Tensor]) -> None:
        self._agree("all_gather", x.dtype, _counts(parts), balance=self._misfit(x, parts))
        ordered, totals = self._by_machine(parts)
        flat = x.new_empty(sum(totals))
        shares = flat.split(totals)
        own = shares[self._machines.index].split([parts[r].numel() for r in self._neighbours])
        self._local.gather(x, out=own if self._machines.is_leader else None)
        if self._machines.is_leader:
            works = [
                self._machines.leaders.broadcast(share.view(torch.uint8), machine)
                for machine, share in enumerate(shares)
                if len(share)
            ]
            for work in works:
                work.wait()
        self._local.broadcast(flat)
        _unflatten(flat, ordered)

    def _reduce_scatter(self, parts: list[Tensor], op: Any, out: Tensor, **options: Any) -> None:
        call = "reduce_scatter", op, options, out.dtype, _counts(parts)
        self._agree(*call, balance=self._misfit(out, parts))
        if op == "mean":
            op, options = "sum", {"scale": 1 / self.size}
        ordered, totals = self._by_machine(parts)
        flat = _flatten(ordered)
        self._local.reduce(flat, op, **options)
        own = None
        if self._machines.is_leader:
            counts = [totals[self._machines.index]] * len(totals)
            received = self._exchange(self._machines.leaders, flat, totals, counts)
            result = functools.reduce(_COMBINE[op], received.split(counts))
            own = result.split([parts[rank].numel() for rank in self._neighbours])
        self._local.scatter(own, out=out)

    def _all_to_all(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        sent = (_digest(self.rank, r, x.dtype, x.numel()) for r, x in enumerate(inputs))
        expected = (_digest(r, self.rank, x.dtype, x.numel()) for r, x in enumerate(outputs))
        self._agree("all_to_all", inputs[0].dtype, balance=(sum(sent) - sum(expected)) % 2**40)
        near = self._neighbours
        nothing = inputs[0].new_empty(0)
        far_inputs = [nothing if rank in near else x for rank, x in enumerate(inputs)]
        far_outputs = [nothing if rank in near else x for rank, x in enumerate(outputs)]
        flat = _flatten(far_inputs)
        self._local.all_to_all([inputs[rank] for rank in near], [outputs[rank] for rank in near])
        received = self._exchange(self._gloo, flat, _counts(far_inputs), _counts(far_outputs))
        _unflatten(received, far_outputs)

    @staticmethod
    def _exchange(gloo: Any, flat: Tensor, counts: list[int], out_counts: list[int]) -> Tensor:
        """Gloo's all-to-all, of bytes, since it lacks some dtypes."""
        out = flat.new_empty(sum(out_counts))
        splits, out_splits = ([n * flat.itemsize for n in each] for each in (counts, out_counts))
        gloo.alltoall_base(out.view(torch.uint8), flat.view(torch.uint8), out_splits, splits).wait()
        return out

    def _agree(self, *call: Any, balance: int = 0) -> None:
        """Wait for all the ranks, and check that they make this call and their balances cancel.

        Gloo checks nothing: it mixes up calls that differ, or aborts the process.
        """
        own = _digest(call)
        sums = torch.tensor([own, balance])
        self._machines.all_reduce(sums, timeout=self._timeout)
        total, left_over = sums.tolist()
        if total != own * self.size or left_over % 2**40:
            raise Mismatch(f"the ranks' calls do not match; rank {self.rank} makes {call}")

    def _misfit(self, own: Tensor, parts: list[Tensor]) -> int:
        is_alike = all(part.dtype == own.dtype for part in parts)
        return 0 if is_alike and own.numel() == parts[self.rank].numel() else 1

    def _cut(self, parts: Parts, splits: list[int] | None = None) -> list[Tensor]:
        if isinstance(parts, Tensor):
            if splits is None and len(parts) % self.size:
                raise ValueError(f"{len(parts)} rows cannot be shared by {self.size} ranks")
            parts = parts.split(splits or [len(parts) // self.size] * self.size)
        if len(parts) != self.size:
            raise ValueError(f"there are {len(parts)} parts for {self.size} ranks")
        return list(parts)

    def _only(self, rank: int | None, x: Tensor) -> list[Tensor]:
        """Parts that are all empty, except that of `rank`."""
        if rank is not None and not 0 <= rank < self.size:
            raise ValueError(f"the root {rank} is not one of {self.size} ranks")
        nothing = x.new_empty(0)
        return [x if each == rank else nothing for each in range(self.size)]

    def _by_machine(self, parts: list[Tensor]) -> tuple[list[Tensor], list[int]]:
        """The parts with those of each machine together, and each machine's number of elements."""
        machines = [[parts[rank] for rank in ranks] for ranks in self._machines.ranks]
        return [part for each in machines for part in each], [sum(_counts(m)) for m in machines]

    def _run(self, call: Callable[[], None], timeout: float) -> None:
        self._check_open()
        self._timeout = timeout
        try:
            with torch.inference_mode():
                call()
        except Mismatch:
            raise
        except BaseException as error:
            # The other machines learn of it when Gloo's sockets close, which these frames prevent.
            traceback.clear_frames(error.__traceback__)
            self._disconnect(str(error))
            raise

    def _check_open(self) -> None:
        if self._end:
            raise shmbuf.PeerDied(f"the process group is over: {self._end}")

    def _disconnect(self, why: str) -> None:
        self._end = self._end or why
        self._machines.close()
        self._gloo = None
