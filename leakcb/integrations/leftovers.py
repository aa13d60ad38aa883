"""Drops what IPython keeps of earlier cells, where that frees memory: their values, and the last traceback."""

from __future__ import annotations

from leakcb.heap import census, tree
from leakcb.heap.roots import Name, Roots, find_roots
from leakcb.heap.walk import paused
from leakcb.model.sizes import MIB
from leakcb.support import frames, shell

_LEAST_SIZE = MIB
_TRACEBACK = Name("the last traceback")


def drop_large() -> dict[str, float]:
    """Return the bytes that each dropped thing held, by its name."""
    dropped: dict[str, float] = {}
    # What two of them share is counted for one, and shows under the other only once the first is gone.
    while large := {name: size for name, size in _sizes().items() if size >= _LEAST_SIZE and name.text not in dropped}:
        if _TRACEBACK in large:
            shell.forget_errors()
        for number in shell.outputs():
            if _output(number) in large:
                shell.forget_output(number)
        dropped.update({name.text: size for name, size in large.items()})
    return dropped


def _sizes() -> dict[Name, float]:
    """The bytes that each keeps and that no variable does."""
    with paused():
        roots = find_roots()
        not_live = roots.stored | roots.history
        live = [root for root in roots.first + roots.later if root[0] not in not_live and not root[0].library]
        kept = [(_output(number), value) for number, value in shell.outputs().items()]
        for error in shell.stored_errors():
            calls = frames.traceback_calls(error)
            kept += [(_TRACEBACK, value) for call in calls for _, value in call.variables]
            kept += [(_TRACEBACK, value) for value in error.args]
        nodes = census.sizes_with_graphs(Roots(live, kept)).children
        return {name: tree.all_bytes(nodes[name].total) for name, _ in kept if name in nodes}


def _output(number: int) -> Name:
    return Name(f"Out[{number}]")
