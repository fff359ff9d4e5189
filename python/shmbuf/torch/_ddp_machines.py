"""Which ranks of a job share memory, and the messages between the machines that they make up."""

import datetime
import secrets
from collections import defaultdict
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

import shmbuf

T = TypeVar("T")

MAX_GROUP_SIZE = 64
CODEC_NAMES = [codec.name for codec in shmbuf.codecs()]


def _gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _is_reachable(name: str) -> bool:
    try:
        shmbuf.connect(name, timeout=0).close()
    except TimeoutError:
        return False
    return True


def find_machines(group: dist.ProcessGroup, label: str | None) -> dict[str, list[int]]:
    """A fresh name for each machine, and its ranks: those that can connect to each other."""
    own = f"ddp-{secrets.token_hex(8)}"
    with shmbuf.listen(own):
        reachable = (
            name
            for name, its_label in _gather((own, label), group)
            if its_label == label and (name == own or _is_reachable(name))
        )
        firsts = _gather(next(reachable), group)
    ranks = defaultdict(list)
    for rank, first in enumerate(firsts):
        ranks[first].append(rank)
    return {
        f"{name}-{start}": members[start : start + MAX_GROUP_SIZE]
        for name, members in ranks.items()
        for start in range(0, len(members), MAX_GROUP_SIZE)
    }


class Machines:
    """A rank's groups. Only a machine's first rank, its leader, talks to other machines."""

    def __init__(self, group: dist.ProcessGroup, label: str | None, timeout: float) -> None:
        machines = find_machines(group, label)
        name = next(name for name, ranks in machines.items() if group.rank() in ranks)
        rank, size = machines[name].index(group.rank()), len(machines[name])
        self.ranks = [[dist.get_global_rank(group, r) for r in each] for each in machines.values()]
        self.group = group
        self.is_leader = rank == 0
        # One thread reduces a bucket while another broadcasts the one before, so each has a group.
        self.reductions = shmbuf.Group(f"{name}-in", rank, size, timeout)
        self.broadcasts = shmbuf.Group(f"{name}-out", rank, size, timeout)
        self._leaders: dist.ProcessGroup | None = None
        if len(machines) > 1:
            is_world = group is dist.group.WORLD
            leaders = dist.new_group(
                [ranks[0] for ranks in self.ranks],
                timeout=datetime.timedelta(seconds=timeout),
                backend=None if is_world else dist.get_backend(group),
                use_local_synchronization=not is_world,
            )
            self._leaders = leaders if isinstance(leaders, dist.ProcessGroup) else None

    def close(self) -> None:
        self.reductions.close()
        self.broadcasts.close()

    def add_up(self, share: torch.Tensor) -> None:
        """Replace every rank's tensor by the sum of the leaders'."""
        if self.is_leader:
            dist.all_reduce(share, group=self._leaders)
        self.broadcasts.broadcast(share)

    def exchange(self, message: shmbuf.Tensor | None, like: torch.Tensor) -> list[shmbuf.Tensor]:
        """Every machine's message, given the leaders'. Each decodes to a tensor like `like`."""
        count, device = len(self.ranks), like.device
        headers = torch.empty((count, 2), dtype=torch.int64, device=device)
        if message is not None:
            header = torch.tensor([CODEC_NAMES.index(message.codec), message.nbytes], device=device)
            self._gather_from_leaders(headers, header)
        codecs, sizes = self.broadcasts.broadcast(headers.cpu()).T.tolist()
        payloads = torch.empty((count, max(sizes)), dtype=torch.uint8, device=device)
        if message is not None:
            own = from_dlpack(message.payload)
            self._gather_from_leaders(
                payloads, torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
            )
        self.broadcasts.broadcast(payloads)
        return [
            shmbuf.from_payload(payload[:size], CODEC_NAMES[codec], like.dtype, like.shape)
            for payload, codec, size in zip(payloads, codecs, sizes, strict=True)
        ]

    def _gather_from_leaders(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        if self._leaders is None:
            rows[0] = own
        else:
            dist.all_gather(list(rows), own, self._leaders)
