"""The steady growth that is left over at a stage's end, once all that is known has been taken off."""

from __future__ import annotations

from collections.abc import Iterable

from leakcb.detection.curves import Curves
from leakcb.leaks import thresholds
from leakcb.leaks.inspector import Result
from leakcb.leaks.verdict import Suspect, Verdict
from leakcb.model.evidence import Evidence
from leakcb.model.gauges import HOST, Memory


def unexplained(curves: Curves, result: Result, told: Iterable[Evidence], scale: float) -> dict[Memory, float]:
    """The bytes in each memory that is still growing. `told` is the evidence of the findings that the user has had."""
    told = list(told)
    known = [each.evidence for each in result.suspects if not is_unknown(each.evidence) and not _has_no_end(each)]
    known += [each for each in told if not any(each.keys & other.keys for other in known)]
    sizes = {}
    for memory in (HOST, *(each for each in curves.memories() if each.is_device)):
        if any(memory in each.rates and is_unknown(each) for each in told):
            continue
        measured = result.unexplained.get(memory, 0)
        if measured >= thresholds.UNEXPLAINED_SIZE * scale**0.5:
            sizes[memory] = measured
        elif (size := _beyond_known(curves, memory, known)) >= thresholds.UNATTRIBUTED_SIZE:
            sizes[memory] = size
    return sizes


def _beyond_known(curves: Curves, memory: Memory, known: list[Evidence]) -> float:
    """The curve also shows what began after the last inspection, and what a walk adds up but cannot name."""
    growth = curves.live_growth(memory)
    if not growth or any(each.unmeasured or each.cause == "autograd_graph" for each in known):
        return 0
    explained = sum(each.rates.get(memory, 0) for each in known)
    rate = growth.rate - explained
    if rate <= max(thresholds.UNATTRIBUTED_RATE, thresholds.EXPLAINED_SHARE * explained):
        return 0
    return growth.size * rate / growth.rate


def _has_no_end(suspect: Suspect) -> bool:
    """Whether it may stop, but at an unknown step, and has not done so yet."""
    end = suspect.evidence.behaviour.expected_end
    return suspect.verdict is Verdict.WAITING and end is not None and end.steps is None


def is_unknown(evidence: Evidence) -> bool:
    return evidence.cause == "unknown" or (evidence.cause == "native_heap" and not evidence.holder)
