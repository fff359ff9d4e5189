"""The DistributedDataParallel that calls a hook: its ranks, and which parameters it has used.

PyTorch gives a hook only a bucket, so the model is looked up among the interpreter's objects. It is
held weakly: its reducer holds the hook's state from C++, where the collector cannot see a cycle.
"""

import functools
import gc
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def with_subclasses(kind: type[T]) -> list[type[T]]:
    return [kind, *(each for child in kind.__subclasses__() for each in with_subclasses(child))]


def instances(kind: type[T], frozen: bool) -> list[T]:
    """The live objects of a class. With `frozen`, also those that `gc.freeze()` has hidden."""
    if frozen:
        gc.unfreeze()
    referrers = gc.get_referrers(*with_subclasses(kind))
    if frozen:
        gc.freeze()
    return [each for each in referrers if issubclass(type(each), kind)]


def _find_owner(
    candidates: list[Any], state: object, parameter: torch.Tensor
) -> DistributedDataParallel | None:
    hooked = [each for each in candidates if getattr(each, "_comm_hooks", None)]
    owners = [each for each in hooked if any(its is parameter for its in each.parameters())]
    # A hook that wraps this one may have a state of its own.
    direct = [each for each in owners if any(its is state for _, its in each._comm_hooks)]
    owners = direct or owners
    return owners[0] if len(owners) == 1 else None


class Model:
    def __init__(self, state: object, parameter: torch.Tensor, named: torch.nn.Module | None):
        ddp = _find_owner([named], state, parameter)
        self.is_frozen = False
        if ddp is None:
            ddp = _find_owner(instances(DistributedDataParallel, False), state, parameter)
        if ddp is None and gc.get_freeze_count():
            self.is_frozen = True
            ddp = _find_owner(instances(DistributedDataParallel, True), state, parameter)
        self._ddp = None if ddp is None else weakref.ref(ddp)
        self._names: dict[int, str] = {}
        for module in getattr(ddp, "module", None), named:
            if module is not None:
                self._names |= {id(each): name for name, each in module.named_parameters()}
        trained = [] if ddp is None else [each for each in ddp.parameters() if each.requires_grad]
        self.elements = sum(each.numel() for each in trained)
        self._positions = {key: position for position, key in enumerate(self._names)}
        self._numbers: dict[int, int] = {}
        self._used: set[int] | None = None

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return self._ddp() if self._ddp else None

    def is_gone(self) -> bool:
        return self._ddp is not None and self._ddp() is None

    def check_owns(self, parameter: torch.Tensor) -> None:
        if self._ddp and id(parameter) not in self._names:
            raise ValueError("this HookState serves another model: give each model its own")

    def group(self, given: dist.ProcessGroup | None) -> dist.ProcessGroup:
        own: dist.ProcessGroup | None = getattr(self.ddp, "process_group", None)
        if own is None:
            if given is None:
                raise ValueError(
                    "ddp_hook cannot tell which DistributedDataParallel calls it: "
                    "give HookState that model as module="
                )
            return given
        if given is not None and given is not own:
            ranks = [sorted(dist.get_process_group_ranks(each)) for each in (given, own)]
            if ranks[0] != ranks[1]:
                raise ValueError(
                    f"HookState's process_group has the ranks {ranks[0]}, but DDP's has {ranks[1]}"
                )
        return own

    def number(self, parameter: torch.Tensor) -> int:
        """Its place in DDP's first buckets."""
        return self._numbers.setdefault(id(parameter), len(self._numbers))

    def position(self, parameter: torch.Tensor) -> int:
        return self._positions.get(id(parameter), self.number(parameter))

    def name(self, parameter: torch.Tensor) -> str:
        return self._names.get(id(parameter), str(self.number(parameter)))

    def rename(self, saved: Mapping[str, T]) -> dict[str, T]:
        """Saved values under this model's names, whichever wrapper of it they were named for."""
        own = {_unwrapped(name): name for name in self._names.values()}
        own |= {name: name for name in self._names.values()}
        renamed = {own.get(key) or own.get(_unwrapped(key), key): saved[key] for key in saved}
        if own and renamed and not any(key in own or key.isdigit() for key in renamed):
            raise ValueError(
                f"the saved residuals are of another model: this one has no {next(iter(saved))}"
            )
        return renamed

    def averages_over_active_ranks(self) -> bool:
        ddp = self.ddp
        return ddp is not None and ddp._join_config.enable and not ddp._divide_by_initial_world_size

    def take_used(self, parameters: list[torch.Tensor]) -> list[bool] | None:
        """Which of them got a gradient since they were last reduced. None if DDP demands it."""
        ddp = self.ddp
        if ddp is None or not (ddp.find_unused_parameters or ddp.static_graph):
            return None
        if self._used is None:
            self._used = {id(each) for each in ddp.parameters() if each.grad is not None}
            mark = functools.partial(_mark, self._used)
            for each in ddp.parameters():
                if each.requires_grad:
                    weakref.finalize(self, each.register_post_accumulate_grad_hook(mark).remove)
        used = [id(each) in self._used for each in parameters]
        self._used.difference_update(map(id, parameters))
        return used


def _mark(used: set[int], parameter: torch.Tensor) -> None:
    used.add(id(parameter))


def _unwrapped(name: str) -> str:
    while name.startswith(("module.", "_orig_mod.")):
        name = name.partition(".")[2]
    return name
