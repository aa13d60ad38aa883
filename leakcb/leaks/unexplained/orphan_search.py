"""Finds garbage that piles up before the collector frees it, and the attribute that closes its cycles."""

from __future__ import annotations

import gc
import types
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from leakcb.heap import garbage, tensors, tracked, tree
from leakcb.heap.objects import Reader, is_a
from leakcb.heap.roots import Name, Roots
from leakcb.heap.walk import Walk
from leakcb.support import frames, user_code

_LEAST_COUNT = 8
# The share of the growth that it must show.
_CYCLE_SHARE = 0.3
_MAX_TENSORS = 20_000
# A cycle is named from the newest garbage: so many objects are classified, and so many of those are followed.
_MAX_CLASSIFIED = 5000
_MAX_FOLLOWED = 200
# Garbage is sized from a sample of its strings and buffers, and a typical size for each other object.
_LEAF_SAMPLES = 2000
_OBJECT_BYTES = 100


@dataclass(frozen=True)
class Orphans:
    """The uncollected objects, with their bytes by memory."""

    count: int
    size: Mapping[str, float]
    owner: str = ""
    attribute: str = ""

    def account_for(self, growth: float, memory: str, earlier: Orphans | None = None) -> bool:
        """Whether they are enough to be the cause of `growth`; with `earlier`, by what they have gained since."""
        gained = self.size.get(memory, 0) - (earlier.size.get(memory, 0) if earlier else 0)
        return gained >= _CYCLE_SHARE * growth

    @property
    def are_few(self) -> bool:
        """A few large objects, such as the models of earlier runs, may only be waiting for the next full collection."""
        return self.count < _LEAST_COUNT


def find_orphans() -> Orphans | None:
    uncollected = garbage.among(tracked.newest_objects()[-garbage.MAX_NEWEST :])
    return _in_cycles(uncollected) if uncollected else None


def _in_cycles(uncollected: list[Any]) -> Orphans:
    reader = Reader()
    newest = uncollected[-_MAX_CLASSIFIED:]
    users = [each for each in newest if reader.layout(each).user or tree.is_users_function(each)]
    codes = filter(None, map(frames.code_of, newest))
    ended_calls = Counter(code.co_name for code in codes if user_code.is_user_file(code.co_filename))
    if ended_calls and not users:  # A frame is garbage when one of its variables keeps an error that it caught.
        owner = f"{ended_calls.most_common(1)[0][0]}()"
        attribute = "__traceback__"
    else:
        owner, attribute = _commonest_link(reader, users or _keeping_tensors(newest), set(map(id, uncollected)))
    count = sum(tree.class_name(each) == owner for each in newest) or len(uncollected)
    return Orphans(count, _size_of(uncollected), owner, attribute)


def _commonest_link(reader: Reader, owners: list[Any], garbage_ids: set[int]) -> tuple[str, str]:
    """The class and the attribute that most often close a cycle; empty if none does."""
    votes: Counter[tuple[str, str]] = Counter()
    for owner in owners[-_MAX_FOLLOWED:]:
        for label, value in garbage.closing_attributes(reader, owner, lambda obj: id(obj) in garbage_ids):
            attribute = label.rpartition(".")[2]
            if type(owner) is types.FunctionType:
                # The attribute that keeps a closure is a better name than the closure's own variable.
                votes[owner.__name__, attribute] += 1
            else:
                # The way back is the link to cut: a child's `parent`, not the parent's `children`.
                votes[tree.class_name(owner), attribute] += 2 if reader.layout(value).container else 4
    return max(votes, key=votes.__getitem__, default=("", ""))


def _keeping_tensors(candidates: list[Any]) -> list[Any]:
    """Those that lead to a tensor, or all if there is none. Libraries leave small cycles that must not be blamed."""
    referrers: dict[int, set[int]] = defaultdict(set)
    for each in candidates:
        for referent in gc.get_referents(each):
            referrers[id(referent)].add(id(each))
    pending = [id(each) for each in candidates if is_a(each, torch.Tensor)]
    found = set(pending)
    while pending:
        new = referrers[pending.pop()] - found
        found |= new
        pending += new
    return [each for each in candidates if id(each) in found] or candidates


def _size_of(uncollected: list[Any]) -> Counter[str]:
    found = tracked.instances(uncollected, torch.Tensor)[-_MAX_TENSORS:]
    gradients = [dict(tensors.hidden_edges(each)).get(".grad") for each in found]
    sizes = tensors.bytes_by_memory(found + [each for each in gradients if each is not None])
    leaves = [each for each in gc.get_referents(*uncollected) if not gc.is_tracked(each)]
    in_leaves = Walk(Roots([(Name("garbage"), leaves)]), samples=_LEAF_SAMPLES).top.total
    sizes["host"] += round(tree.all_bytes(in_leaves)) + _OBJECT_BYTES * len(uncollected)
    return sizes
