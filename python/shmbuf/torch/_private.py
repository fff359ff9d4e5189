"""PyTorch's private names. One that a release has moved disables only the feature that needs it."""

import importlib
from typing import Any, NoReturn

import torch


class Missing:
    """Stands in for a name that is gone. It is false, and a call raises."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = f"shmbuf cannot {feature}, as PyTorch {torch.__version__} has no {path}"

    def __bool__(self) -> bool:
        return False

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(self.message)


def private(path: str, feature: str) -> Any:
    """The object with this dotted path, or a Missing whose message is "shmbuf cannot `feature`"."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return Missing(path, feature)
