"""Finds the holder and the line for garbage that piles up."""

from __future__ import annotations

from dataclasses import replace

from leakcb.code import code_reading
from leakcb.code.bytecode.routine import Site
from leakcb.leaks import wording
from leakcb.leaks.unexplained.orphan_search import Orphans
from leakcb.model.advice import Advice
from leakcb.model.evidence import Evidence
from leakcb.model.findings import Location


def describe(program: code_reading.Program, orphans: Orphans, evidence: Evidence) -> Evidence:
    """Add the cause, the holder, the line and the advice."""
    holder, where = _trace(program, orphans)
    advice = Advice(wording.CYCLE, holder or "it")
    return replace(evidence, cause="reference_cycle", holder=holder, location=where, advice=advice)


def _trace(program: code_reading.Program, orphans: Orphans) -> tuple[str | None, Location | None]:
    if not orphans.attribute:
        return None, None
    stores = program.search.stores(orphans.attribute) + program.search.additions(orphans.attribute)

    def unlikeliness(site: Site) -> tuple[bool, bool]:
        # The line that closes the cycle stores an object, not None or an empty list.
        return site.statement.value.is_empty, program.functions.add(site.routine.code).class_name != orphans.owner

    return f"{orphans.owner}.{orphans.attribute}", code_reading.likeliest(stores, unlikeliness)
