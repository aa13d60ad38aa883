"""Explains an out-of-memory error: a leak, fragmentation, or one step that was too big."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from leakcb.diagnosis import source, user_code
from leakcb.diagnosis.census import Census, take_census
from leakcb.findings import Finding, place
from leakcb.sizes import format_bytes, parse_bytes

_ASKED = re.compile(r"(?:[Tt]ried to allocate|Unable to allocate|buffer size:) ([\d.]+ ?[A-Za-z]+)")
_FIXES = {
    "leak": "No holder was traced in time; see whether the largest one gains something at every step.",
    "step_too_big": "Use a smaller batch, or split it with leakcb.chunked_apply or leakcb.chunked_backward.",
    "fragmentation": "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or keep tensor shapes steady.",
}


@dataclass(frozen=True)
class PostMortem:
    verdict: str
    message: str
    census: Census


def memory_of(error: BaseException, memories: Sequence[str]) -> str:
    text = str(error)
    for kind, pattern in (
        ("cuda", r"CUDA|CUBLAS|cuDNN|HIP|would exceed allowed"),
        ("xpu", "XPU"),
        ("mps", "MPS|buffer size"),
    ):
        if re.search(pattern, text):
            index = re.search(r"(?:GPU|device) (\d+)", text)
            named = f"{kind}:{index[1]}" if index and kind != "mps" else None
            return named or next((each for each in memories if each.startswith(kind)), kind)
    return "host"


def _asked(error: BaseException) -> int:
    match = _ASKED.search(str(error))
    try:
        return parse_bytes(match[1]) if match else 0
    except ValueError:  # no bytes at all, or more than terabytes
        return 0


def examine(
    error: BaseException,
    memory: str,
    step: int,
    readings: Mapping[str, float],
    findings: Sequence[Finding],
    grown: float,
    seeds: Mapping[str, object],
) -> PostMortem:
    """`grown` is how much the memory had been rising by. Keeps no reference to the error or its frames."""
    frames = list(traceback.walk_tb(error.__traceback__))
    census = take_census(seeds, [frame for frame, _ in frames], thorough=False)
    asked = _asked(error)
    used = readings.get(f"{memory}/used", 0)
    if memory == "host":
        stranded = readings.get("host/slack", 0)
    else:
        stranded = readings.get(f"{memory}/reserved", 0) - readings.get(f"{memory}/allocated", 0)
    size = f" ({format_bytes(asked)} more was asked for)" if asked else ""
    # A request that would not have fitted before the growth either is not the growth's fault.
    could_fit = asked <= grown + readings.get(f"{memory}/free", asked)
    if could_fit and grown > 0 and (findings or grown >= 0.1 * used) and grown >= 0.02 * used:
        verdict, headline = "leak", f"a leak; memory had grown by {format_bytes(grown)}"
    elif asked and stranded >= max(asked, 0.1 * used):
        verdict, headline = "fragmentation", f"fragmentation; {format_bytes(stranded)} is free, but in pieces{size}"
    else:
        verdict, headline = "step_too_big", f"one step was too big{size}"
    rows = []
    own = [
        (frame.f_code.co_filename, line) for frame, line in frames if user_code.is_user_file(frame.f_code.co_filename)
    ]
    if own:
        rows.append(("Failed", str(source.location(*own[-1]))))
    largest = [row for row in census.rows if row.device == memory][:3]
    for index, row in enumerate(largest):
        kind = "" if row.kind == "tensors" else f" ({row.kind})"
        rows.append(("" if index else "Largest", f"{row.holder}   {format_bytes(row.bytes)}{kind}"))
    if verdict == "leak" and findings:
        first = findings[0]
        rows += [("Held by", first.holder or ""), ("At", str(first.location or "")), ("Fix", first.fix)]
    elif verdict == "fragmentation" and memory == "host":
        rows.append(("Fix", "Add empty_cache to on_pressure, or set MALLOC_MMAP_THRESHOLD_=65536."))
    else:
        rows.append(("Fix", _FIXES.get(verdict, "")))
    lines = [f"out of memory {place(memory)} at step {step:,}: {headline}"]
    return PostMortem(verdict, "\n".join(lines + [f"  {label:8} {text}" for label, text in rows if text]), census)
