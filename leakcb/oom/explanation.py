"""Explains an out-of-memory error: its cause, where the memory was, and what would make it fit."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from leakcb.heap.census import Census, Row, summed
from leakcb.heap.walk import paused
from leakcb.model.findings import Finding, place
from leakcb.model.gauges import HOST, MPS, SHARED_MEMORY, Memory, Readings
from leakcb.model.sizes import format_bytes
from leakcb.oom import breakdown, causes
from leakcb.oom.failure_state import FailureState, Past
from leakcb.probes import devices
from leakcb.support.oom_errors import is_out_of_shared_memory


@dataclass(frozen=True)
class Explanation:
    """The explanation of one error. `verdict` is `leak`, `fragmentation` or `step_too_big`; `cause` is finer."""

    verdict: str
    cause: str
    message: str
    memory: Memory
    parts: tuple[breakdown.Part, ...]
    asked: int
    census: Census
    findings: tuple[Finding, ...]

    def entry(self) -> dict[str, object]:
        """The fields of the record's `oom` entry."""
        told = {name: getattr(self, name) for name in ("verdict", "cause", "message", "memory", "asked")}
        return {**told, "parts": [part._asdict() for part in self.parts]}


def _memory_of(error: BaseException, in_use: Sequence[Memory]) -> Memory:
    if is_out_of_shared_memory(error):
        return SHARED_MEMORY
    for kind, device in devices.KINDS.items():
        if re.search(device.error_pattern, str(error)):
            if number := re.search(r"(?:GPU|device) (\d+)", str(error)) if kind != MPS else None:
                return Memory(f"{kind}:{number[1]}")
            return next((memory for memory in in_use if memory.kind == kind), Memory(kind))
    return HOST


def explain(
    error: BaseException,
    readings: Readings,
    in_use: Mapping[Memory, devices.Device],
    past_of: Callable[[Memory], Past] = lambda _: Past(),
    seeds: Mapping[str, object] | None = None,
    step: int | None = None,
) -> Explanation:
    """Keeps no reference to the error or its frames. `step` is None outside a watched loop."""
    memory = _memory_of(error, list(in_use))
    past = past_of(memory)
    with paused():
        failure = FailureState(error, memory, readings, past, seeds or {}, in_use.get(memory))
        found, parts = causes.diagnose(failure), breakdown.parts(failure)
        held = failure.inventory.held.values()
        census = Census(summed(Row(each.holder, each.device, each.kind, 1, each.size) for each in held))
    figures, location = failure.figures, failure.calls.location
    asked = f"{format_bytes(figures.asked)} more was asked for" if figures.asked else ""
    rows = [
        ("Failed", str(location or "")),
        ("Memory", "; ".join(filter(None, [breakdown.describe(parts, figures.total, figures.allowed), asked]))),
        *found.rows,
        *(("" if index else "Fix", fix) for index, fix in enumerate(found.fixes)),
    ]
    when = "" if step is None else f" at step {step:,}"
    lines = [f"out of memory {place(memory)}{when}: {found.headline}"]
    lines += [f"  {label:8} {text}" for label, text in rows if text]
    verdict = "leak" if found.grew else "fragmentation" if found.cause == "fragmentation" else "step_too_big"
    return Explanation(
        verdict, found.cause, "\n".join(lines), memory, tuple(parts), figures.asked, census, past.findings
    )
