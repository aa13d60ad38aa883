"""Finds the holder and the line for objects that nothing of the user's can reach and that are still alive."""

from __future__ import annotations

import ast

from leakcb.code import code_reading, source
from leakcb.leaks import wording
from leakcb.leaks.unexplained.orphan_search import Orphans
from leakcb.model.advice import Advice
from leakcb.model.findings import Location

_WORDINGS = {
    "cycle": wording.CYCLE,
    "ctx": wording.CTX_CYCLE,
    "hook": wording.HOOK_CYCLE,
    "grad": wording.GRAD_CYCLE,
}


def describe(program: code_reading.Program, orphans: Orphans) -> tuple[str, str | None, Location | None, Advice]:
    """The cause, the holder, the line and the advice."""
    holder, where = _trace(program, orphans)
    cause = "autograd_graph" if orphans.kind == "grad" else "reference_cycle"
    return cause, holder, where, Advice(_WORDINGS[orphans.kind], holder or "it")


def _trace(program: code_reading.Program, orphans: Orphans) -> tuple[str | None, Location | None]:
    if orphans.kind == "grad":
        return None, code_reading.first_call(program, "backward|manual_backward", keyword="create_graph")
    if orphans.kind == "hook":
        return "a tensor's _backward_hooks", code_reading.first_call(program, "register_hook")
    if not orphans.attribute:
        return None, None
    stores = [
        place
        for place in program.sources.named(orphans.attribute)
        if isinstance(getattr(place.node, "ctx", None), ast.Store) or "append" in source.identifiers(place.parent.node)
    ]

    def unlikeliness(place: source.SyntaxNode) -> tuple[bool, bool]:
        # The line that closes the cycle stores an object, not None or an empty list.
        cls = place.enclosing(ast.ClassDef)
        elsewhere = getattr(cls and cls.node, "name", "") != orphans.owner
        return place.location().source.endswith(("None", "[]", "{}")), elsewhere

    where = min(stores, key=unlikeliness).location(hint=len(stores) > 1) if stores else None
    if orphans.kind == "ctx":
        return f"ctx.{orphans.attribute} in {orphans.owner}", where
    return f"{orphans.owner}.{orphans.attribute}", where
