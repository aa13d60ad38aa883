"""Explains an out-of-memory error: its cause, where the memory was, and what would make it fit."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from leakcb.heap.census import Census, Row, summed
from leakcb.heap.walk import paused
from leakcb.leaks.verdict import Verdict
from leakcb.model.findings import Finding, place
from leakcb.model.gauges import HOST, MPS, SHARED_MEMORY, Memory, Readings
from leakcb.oom import breakdown, causes
from leakcb.oom.diagnosis import Diagnosis
from leakcb.oom.failure_state import FailureState, Past
from leakcb.probes import devices
from leakcb.support.oom_errors import is_out_of_shared_memory


@dataclass(frozen=True)
class Explanation:
    """It refers to neither the error nor the user's objects."""

    diagnosis: Diagnosis
    memory: Memory
    parts: list[breakdown.Part]
    asked: int
    census: Census
    findings: tuple[Finding, ...]

    @property
    def message(self) -> str:
        return str(self.diagnosis)

    @property
    def verdict(self) -> str:
        """The record's coarse word for the cause."""
        if self.diagnosis.verdict is Verdict.LEAK:
            return "leak"
        return "fragmentation" if self.diagnosis.cause == "fragmentation" else "step_too_big"

    def entry(self) -> dict[str, object]:
        """The fields of the record's `oom` entry."""
        return {
            "verdict": self.verdict,
            "cause": self.diagnosis.cause,
            "message": self.message,
            "headline": self.diagnosis.headline,
            "rows": [{"label": label, "text": text} for label, text in self.diagnosis.rows],
            "memory": self.memory,
            "asked": self.asked,
            "parts": [part._asdict() for part in self.parts],
        }


def explain(
    error: BaseException,
    readings: Readings,
    in_use: Mapping[Memory, devices.Device],
    past_of: Callable[[Memory], Past] = lambda _: Past(),
    seeds: Mapping[str, object] | None = None,
    step: int | None = None,
) -> Explanation:
    """The last three arguments are for an error in a watched loop."""
    memory = _memory_of(error, in_use)
    past = past_of(memory)
    with paused():
        failure = FailureState(error, memory, readings, past, seeds or {}, in_use.get(memory))
        diagnosis = causes.diagnose(failure)
        parts = breakdown.parts(failure)
        held = failure.inventory.held.values()
        census = Census(summed(Row(each.holder, each.device, each.kind, 1, each.size) for each in held))
    when = "" if step is None else f" at step {step:,}"
    diagnosis = diagnosis._replace(
        headline=f"out of memory {place(memory)}{when}: {diagnosis.headline}",
        details=[
            ("Failed", str(failure.calls.location or "")),
            ("Memory", breakdown.describe(parts, failure.figures)),
            *diagnosis.details,
        ],
    )
    return Explanation(diagnosis, memory, parts, failure.asked, census, past.findings)


def _memory_of(error: BaseException, in_use: Iterable[Memory]) -> Memory:
    if is_out_of_shared_memory(error):
        return SHARED_MEMORY
    for kind, device in devices.KINDS.items():
        if re.search(device.error_pattern, str(error)):
            number = re.search(r"(?:GPU|device) (\d+)", str(error))
            if number and kind != MPS:
                return Memory(f"{kind}:{number[1]}")
            return next((memory for memory in in_use if memory.kind == kind), Memory(kind))
    return HOST
