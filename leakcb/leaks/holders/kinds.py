"""What can pile up in a holder: how each kind is recognised, and the advice for it."""

from __future__ import annotations

from dataclasses import dataclass

from leakcb.code import code_reading
from leakcb.heap import tensors, tree
from leakcb.heap.objects import is_a
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue.entry import GrowthKind
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.model.evidence import Advice
from leakcb.model.gauges import HANDLES
from leakcb.model.position import Position


@dataclass(frozen=True, eq=False)
class HolderKind:
    """`cause` is None if it depends on whether tensors or other objects are kept."""

    why: str
    fix: str
    cause: str | None = None
    added_by: str = ""
    """Matches the library's functions that add to such a holder, for when no line of the user's names it."""

    @property
    def advice(self) -> Advice:
        return Advice(self.why, self.fix)


TENSORS = HolderKind(
    "{name} gains tensors and nothing removes them.",
    "Clear it once it has been used, cap it with deque(maxlen=...), or keep a running summary.",
)
OBJECTS = HolderKind(
    "{name} gains objects and nothing removes them.",
    "Cap it with deque(maxlen=...), or write the entries to a file and clear it.",
)
JOINED = HolderKind(
    "{name} is rebuilt a little longer each time and never cut back.",
    "Keep only the latest part, or a running summary.",
)
GRAPHS = HolderKind(
    "{name} gains tensors with a grad_fn, and each keeps alive the graph that made it.",
    "Store {value}.detach() instead, or .item() for a single number.",
    "autograd_graph",
)
VIEWS = HolderKind(
    "{name} gains slices, and each keeps the whole storage that it was cut from.",
    "Keep a copy: {value}.clone(). For a few numbers keep .tolist(), as small tensors can fragment the heap.",
    "view_pins_storage",
)
ARRAY_VIEWS = HolderKind(
    "{name} gains slices, and each keeps the whole array that it was cut from.",
    "Keep a copy: {value}.copy().",
    "view_pins_storage",
)
HOOKS = HolderKind(
    "{name} gains a hook again and again; each one stays, runs, and keeps what it refers to.",
    "Register it once, or call .remove() on its handle.",
    "hook_accumulation",
    r"register_\w*hook",
)
SHARED_TENSORS = HolderKind(
    "{name} gains tensors from DataLoader workers; each lives in shared memory and keeps a file descriptor open.",
    "Store {value}.clone() or {value}.tolist() instead.",
    "handles",
)
FILES = HolderKind(
    "{name} gains open files or sockets, and they are not closed.",
    "Open them in a `with` block, or close them.",
    "handles",
    "addHandler|open",
)
THREADS = HolderKind(
    "{name} gains threads that never end.",
    "Reuse one thread or pool, or close and join each when its work is done.",
    "handles",
)
ERRORS = HolderKind(
    "{name} gains exceptions. Each keeps its traceback, and with it every variable of the failed call.",
    "Store repr(error) or traceback.format_exc(), not the exception.",
)
RERAISED = HolderKind(
    "Each time that {name} is raised again, its traceback grows and keeps that call's variables.",
    "Raise a new exception each time.",
)
# These say how a holder in the catalogue behaves. Its own entry has the advice that is shown.
METRIC = HolderKind("{name} gathers the results of a pass.", "Reset it after each pass.")
CACHED_FUNCTION = HolderKind("{name} is a cache whose keys do not repeat.", "Give it a limit.")
QUEUE = HolderKind("{name} is filled faster than it is emptied.", "Give it a limit.")
REGISTRY = HolderKind(
    "The library keeps everything that this line registers.",
    "Register it once, outside the loop, or remove it after use.",
)
_BY_GROWTH = {
    GrowthKind.RESULTS: METRIC,
    GrowthKind.UNUSED: METRIC,
    GrowthKind.CACHE: CACHED_FUNCTION,
    GrowthKind.BACKLOG: QUEUE,
}


def kind_of(group: HolderGroup, at: Position) -> HolderKind:
    lead, change = group.lead, group.change
    holder, root = lead.node.example, lead.path[0]
    name, count = code_reading.word(lead.path[-1]), change.get(tree.TENSORS, 0)
    if "hooks" in name and (group.known or not code_reading.owned_by_user(lead.path, lead.nodes)):
        return HOOKS
    for gauge, kind in ((HANDLES.threads, THREADS), (HANDLES.files, SHARED_TENSORS if count else FILES)):
        # The gauge shows whether they are still open.
        if 0 < change.get(tree.HANDLES, 0) <= 2 * at.change_since(lead.rise.first.at, gauge):
            return kind
    if change.get(tree.ERRORS, 0) > 0:
        return RERAISED if is_a(holder, BaseException) else ERRORS
    # An item may have several tensors, of which only one has a graph.
    if change.get(tree.GRAPHS, 0) >= max(1, min(count, lead.rise.size) / 8):
        return GRAPHS
    if holds_tensors(group) and tree.data_bytes(change) > thresholds.VIEW_WASTE * max(1.0, change.get(tree.VIEWED, 0)):
        return VIEWS if count else ARRAY_VIEWS
    if group.known:
        return _BY_GROWTH.get(group.known.entry.growth, REGISTRY)
    if root.library and not root.scope and root.text != "dataset":
        return REGISTRY
    return JOINED if lead.rise.replaced else TENSORS if holds_tensors(group) else OBJECTS


def holds_tensors(group: HolderGroup) -> bool:
    """Whether tensors or arrays, rather than other objects, are most of what it gains."""
    count = group.change.get(tree.TENSORS, 0)
    return tree.data_bytes(group.change) + tensors.OVERHEAD_BYTES * count >= group.size * (0.5 if count else 0.8)


def cause_of(group: HolderGroup, kind: HolderKind = TENSORS) -> str:
    return kind.cause or ("tensor_accumulation" if holds_tensors(group) else "python_objects")
