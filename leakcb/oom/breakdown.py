"""Where the memory was when the allocation failed, in parts that add up to the whole."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from leakcb.heap import tree
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES
from leakcb.model.gauges import HOST
from leakcb.model.sizes import format_bytes
from leakcb.oom.failure_state import FailureState, is_idle

VARIABLES, CACHE, OUTSIDE, FREE = "variables", "cache", "outside", "free"
# So many modules and variables are listed by name, each from this share of the memory.
_MOST_NAMED, _LEAST_SHARE = 3, 0.005


class Part(NamedTuple):
    """`kind` is one of the model's three, `activations`, `variables`, `temporaries`, `cache`, `outside` or `free`."""

    name: str
    kind: str
    bytes: int


def parts(failure: FailureState) -> list[Part]:
    """The tensors come first, the largest first."""
    figures = failure.figures
    sizes: Counter[tuple[str, str]] = Counter()
    for each in failure.held:
        if each.kind in (*tree.STATE, TEMPORARIES) and not is_idle(each):
            sizes[each.kind, each.kind] += each.size
        elif each.kind == ACTIVATIONS:
            is_whole = each.module and each.module.parent is None and vars(each.module.module).get("_modules")
            name = f"of {each.holder}{' outside its layers' if is_whole else ''}" if each.module else each.holder
            sizes[f"activations {name}", ACTIVATIONS] += each.size
        else:
            sizes[each.holder + (" with its graphs" if each.holder in failure.graphs.kept else ""), VARIABLES] += (
                each.size
            )
    # Sampled lists and graphs are estimates, and must not add up to more than the allocator has.
    scale = min(1.0, figures.allocated / max(1, sum(sizes.values())))
    least, named = _LEAST_SHARE * figures.allocated, Counter[str]()
    kept: Counter[tuple[str, str]] = Counter()
    for (name, kind), size in sizes.most_common():
        named[kind] += 1
        minor = kind in (ACTIVATIONS, VARIABLES) and (named[kind] > _MOST_NAMED or size < least)
        kept[f"other {kind}" if minor else name, kind] += int(size * scale)
    gone = tree.PARAMETERS if failure.calls.builds_model else TEMPORARIES
    kept[gone, gone] += failure.gone
    rest = ("other activations", ACTIVATIONS) if failure.graphs.hold_more else ("in no variable", VARIABLES)
    kept[rest] += figures.allocated - sum(kept.values())
    found = [Part(*key, size) for key, size in kept.most_common()]
    on_host = failure.memory == HOST
    found.append(Part("free in the heap" if on_host else "cache", CACHE, figures.cached))
    found.append(Part("other processes", OUTSIDE, others := min(figures.outside, figures.others or 0)))
    found.append(Part("the rest of the process" if on_host else "outside torch", OUTSIDE, figures.outside - others))
    found.append(Part(FREE, FREE, figures.free))
    return [part for part in found if part.bytes > 0]


def describe(found: list[Part], total: int, allowed: int) -> str:
    """Parts too small to show beside the others are left out."""
    least = _LEAST_SHARE / 2 * sum(part.bytes for part in found if part.kind not in (OUTSIDE, FREE))
    text = ", ".join(f"{part.name} {format_bytes(part.bytes)}" for part in found if part.bytes >= least)
    limit = f"; this process may use {format_bytes(allowed)}" if allowed else ""
    return f"{text}, of {format_bytes(total)}{limit}" if text and total else text
