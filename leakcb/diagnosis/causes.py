"""Names the cause from what piles up in a holder."""

from __future__ import annotations

import queue

import torch

from leakcb.diagnosis.holder_groups import HolderGroup
from leakcb.diagnosis.suspects import Inspection, gauge_change
from leakcb.heap import objects, tree
from leakcb.heap.objects import is_a
from leakcb.model.findings import Cause
from leakcb.usage import code_reading


def cause_of(look: Inspection, pile: HolderGroup) -> tuple[Cause, str]:
    """The cause, and the topic of the advice."""
    lead, change = pile.lead, pile.change
    node, rise = lead.node, lead.rise
    words = [code_reading.word(label) for label in lead.path]
    if "hooks" in words[-1] and not code_reading.owned_by_user(lead.path, lead.nodes):
        return "hook_accumulation", "hooks"
    for gauge in ("threads", "files"):
        if 0 < change.get(tree.HANDLES, 0) <= 2 * gauge_change(rise.first.at, look.at, f"handles/{gauge}"):
            return "handles", "shared_tensors" if change.get(tree.TENSORS) and gauge == "files" else gauge
    data = tree.data_bytes(change)
    count = change.get(tree.TENSORS, 0)
    in_tensors = data + 400 * count >= pile.size * (0.5 if count else 0.8)
    kept: Cause = "tensor_accumulation" if in_tensors else "python_objects"
    if change.get(tree.ERRORS, 0) > 0:
        return kept, "reraised" if is_a(node.example, BaseException) else "errors"
    if change.get(tree.GRAPHS, 0) >= 0.5 * max(2, min(count, rise.size) / 4):
        return "autograd_graph", "graph_list"
    if in_tensors and data > 4 * max(1.0, change.get(tree.VIEWED, 0)):
        return "view_pins_storage", "views" if count else "array_views"
    return kept, _container_topic(pile, words) or (
        "joined" if rise.replaced else "tensors" if in_tensors else "objects"
    )


def _container_topic(pile: HolderGroup, words: list[str]) -> str:
    lead = pile.lead
    holder, owner = lead.node.example, lead.node.owner
    if type(holder) is objects.LRU_CACHE:
        return "decorator"
    if is_a(owner, queue.Queue) or is_a(holder, queue.SimpleQueue):
        return "queue"
    if objects.of_class(type(holder), "__module__") == "itertools":
        return "cycle_iterator"
    if any(objects.of_class(cls, "__name__") == "Metric" for cls in objects.of_class(type(owner), "__mro__")):
        return "metric"
    if words[-1] == "figs":
        return "figures"
    return "registry" if lead.path[0].library and not lead.path[0].scope and lead.path[0].text != "dataset" else ""


def is_model_state(pile: HolderGroup) -> bool:
    """Optimizer state appears lazily, and layers may be added or unfrozen as training goes."""
    nodes = pile.lead.nodes
    if any(is_a(node.owner, torch.optim.Optimizer) for node in nodes) and "hooks" not in str(pile.lead.path[-1]):
        return not tree.is_users(nodes[-1].owner)
    return is_a(nodes[-1].example, torch.nn.Module) and any(key[1:] == (tree.PARAMETERS,) for key in pile.change)


def is_compilers(look: Inspection, pile: HolderGroup) -> bool:
    """Each compilation leaves entries in many of torch's registries; that is one fault, and told as such."""
    lead = pile.lead
    return lead.path[0].library and gauge_change(lead.rise.first.at, look.at, "compilations") >= 2


def is_unmeasured(pile: HolderGroup) -> bool:
    return any(pile.change.get(key, 0) > 0 for key in (tree.GRAPHS, tree.OPAQUE, tree.ERRORS, tree.HANDLES))
