"""Finds the holder and the line for objects that nothing of the user's can reach and that are still alive."""

from __future__ import annotations

from dataclasses import replace

from leakcb.code import backward, code_reading
from leakcb.code.bytecode.routine import Site
from leakcb.leaks import wording
from leakcb.leaks.unexplained.orphan_search import Orphans
from leakcb.model.advice import Advice
from leakcb.model.evidence import Evidence
from leakcb.model.findings import Location

_WORDINGS = {
    "cycle": wording.CYCLE,
    "ctx": wording.CTX_CYCLE,
    "hook": wording.HOOK_CYCLE,
    "grad": wording.GRAD_CYCLE,
}


def describe(program: code_reading.Program, orphans: Orphans, evidence: Evidence) -> Evidence:
    """Add the cause, the holder, the line and the advice."""
    holder, where = _trace(program, orphans)
    return replace(
        evidence,
        cause="autograd_graph" if orphans.kind == "grad" else "reference_cycle",
        holder=holder,
        location=where,
        advice=Advice(_WORDINGS[orphans.kind], holder or "it"),
    )


def _trace(program: code_reading.Program, orphans: Orphans) -> tuple[str | None, Location | None]:
    if orphans.kind == "grad":
        return None, code_reading.first_call(program, backward.FILLS_GRAD, keyword="create_graph")
    if orphans.kind == "hook":
        return "a tensor's _backward_hooks", code_reading.first_call(program, "register_hook")
    if not orphans.attribute:
        return None, None
    stores = program.search.stores(orphans.attribute) + program.search.additions(orphans.attribute)

    def unlikeliness(site: Site) -> tuple[bool, bool]:
        # The line that closes the cycle stores an object, not None or an empty list.
        return site.statement.value.is_empty, program.functions.add(site.routine.code).class_name != orphans.owner

    where = code_reading.likeliest(stores, unlikeliness)
    if orphans.kind == "ctx":
        return f"ctx.{orphans.attribute} in {orphans.owner}", where
    return f"{orphans.owner}.{orphans.attribute}", where
