"""The backend as PyTorch before 2.16 takes it: a ProcessGroup whose methods are overridden."""

import datetime
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from .._private import private
from ._collectives import Collectives

_UNFINISHED = private(
    "torch.distributed._functional_collectives.AsyncCollectiveTensor", "wait for a collective"
)

# Each collective, and the names that it has had before.
_NAMES = {
    "all_gather_single": ["_allgather_base"],
    "all_gather_single_coalesced": ["allgather_into_tensor_coalesced"],
    "all_to_all_single": ["alltoall_base"],
    "allgather": [],
    "allgather_coalesced": [],
    "allreduce": [],
    "allreduce_coalesced": [],
    "alltoall": [],
    "barrier": [],
    "broadcast": [],
    "gather": [],
    "gather_single": [],
    "reduce": [],
    "reduce_scatter": [],
    "reduce_scatter_single": ["_reduce_scatter_base"],
    "reduce_scatter_single_coalesced": ["reduce_scatter_tensor_coalesced"],
    "scatter": [],
}


def _dispatched(value: Any) -> Any:
    """Do to an argument what PyTorch's dispatcher, which these methods bypass, would have done."""
    if type(value) is list:
        return [_dispatched(each) for each in value]
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        raise RuntimeError(
            f"the backend 'shmbuf' takes CPU tensors, not {value.device}, and before PyTorch 2.16 "
            "it cannot share a group with another; make that with new_group(backend=...)"
        )
    return value.wait() if type(value) is _UNFINISHED else value


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # the form with a store allows no subclass
        self._store = store
        self._join(store, rank, size, timeout, is_whole_group=True)
        # PyTorch keeps a group's name in its backend for a device, which must be written in C++.
        # That one also serves the few calls that never reach Python, such as torch.ops.c10d.
        # It is not the cluster's, whose threads may need the GIL that this object is freed under.
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
        custom = dist.ProcessGroup.BackendType.CUSTOM
        self._register_backend(torch.device("cpu"), custom, gloo)
        self._set_default_backend(custom)

    def get_group_store(self) -> Any:
        return self._store

    def split_group(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError("before PyTorch 2.16 the backend 'shmbuf' cannot split; use new_group()")

    def send(self, tensors: list[torch.Tensor], dst: int, tag: int) -> Any:
        return Collectives.send(self, _dispatched(tensors), dst, tag)

    def recv(self, tensors: list[torch.Tensor], src: int | None, tag: int) -> Any:
        return Collectives.recv(self, _dispatched(tensors), src, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> Any:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        opts = dist.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        Collectives.monitored_barrier(self, opts)


def _override(collective: Callable[..., Any], inherited: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        if keywords.keys() <= {"opts"} and given and type(given[-1]).__name__.endswith("Options"):
            return collective(self, *_dispatched(given))
        # PyTorch's short forms, such as allreduce(tensor), make the options and call again.
        return inherited(self, *arguments, **keywords)

    return method


for _name, _old_names in _NAMES.items():
    for _each in (_name, *_old_names):
        if _inherited := getattr(dist.ProcessGroup, _each, None):
            setattr(ProcessGroup, _each, _override(getattr(Collectives, _name), _inherited))
