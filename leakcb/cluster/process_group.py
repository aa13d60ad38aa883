"""What this process knows of torch's default process group."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from typing import Any

import torch

_inherited_groups: weakref.WeakSet[Any] = weakref.WeakSet()
_channels_opened: weakref.WeakKeyDictionary[Any, Counter[tuple[str, int]]] = weakref.WeakKeyDictionary()


def is_connected() -> bool:
    """False in a rank's forked child, where the store's socket is still the parent's."""
    group = _group()
    return group is not None and group not in _inherited_groups


def next_channel_name(stage: str, rank: int) -> str:
    """The n-th channel that a rank opens for a stage has the same name as the n-th of each other rank."""
    opened = _channels_opened.setdefault(_group(), Counter())
    opened[stage, rank] += 1
    return f"{stage}/{opened[stage, rank]}"


def _group() -> Any:
    return torch.distributed.group.WORLD if torch.distributed.is_available() else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited_groups.update(filter(None, [_group()])))
