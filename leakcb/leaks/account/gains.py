"""How far each holder has grown by one inspection, for the curves of the holders."""

from __future__ import annotations

from collections import Counter

from leakcb.leaks import thresholds
from leakcb.leaks.account.ledger import Ledger
from leakcb.leaks.inspector import Result
from leakcb.model.account import Gain
from leakcb.model.gauges import HANDLES

_MOST_HOLDERS = 12


def gains(result: Result, ledger: Ledger) -> list[Gain]:
    """The largest come first."""
    gained: Counter[tuple[str, str]] = Counter()
    sizes = gained.copy()
    for entry in ledger.entries.values():
        evidence = entry.evidence
        if holder := (evidence and evidence.holder) or entry.holder:
            for memory, size in entry.portion.sizes.items():
                gained[memory, holder] += round(entry.gain(memory))
                sizes[memory, holder] += round(size)
    # Graphs and native memory have no size that a walk can add up, so theirs comes from their rate.
    for suspect in result.suspects:
        evidence = suspect.evidence
        key = (str(suspect.memory), evidence.holder or "")
        is_walked = gained[key] >= thresholds.LEAST_ROW and not evidence.unmeasured
        if evidence.holder and suspect.memory != HANDLES and not is_walked:
            gained[key] = sizes[key] = round(suspect.rate * (result.at.step - evidence.since.step))
    largest = gained.most_common(_MOST_HOLDERS)
    return [Gain(*key, size, sizes[key]) for key, size in largest if size >= thresholds.LEAST_ROW]
