"""The backend "shmbuf" of torch.distributed. Only its name is loaded before a group is made."""

import datetime
from typing import Any

import torch
import torch.distributed as dist

NAME = "shmbuf"


def register() -> None:
    """Make the name known to `init_process_group`. This is also the package's entry point."""
    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, devices=["cpu"])


def _create(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    try:
        # Before BackendBase, a backend written in Python has to be a whole process group.
        if hasattr(dist, "BackendBase"):
            from ._backend import Backend as kind
        else:
            from ._process_group import ProcessGroup as kind  # type: ignore[assignment]
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"shmbuf's backend cannot use PyTorch {torch.__version__}: {error}"
        ) from error
    return kind(store, rank, size, timeout)
