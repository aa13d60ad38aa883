"""Keeps a function that runs on only some ranks from waiting for the others."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class NeedsEveryRank(RuntimeError):
    """Raised in place of a collective call that some rank would never make."""


class NoCollectives(TorchDispatchMode):
    """Inside it, this thread's collective calls fail before they reach the process group."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NeedsEveryRank(f"{func} needs every rank")
        return func(*args, **(kwargs or {}))
