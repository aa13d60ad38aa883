"""Explains an out-of-memory error: a leak, fragmentation, or one step that was too big."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from leakcb.diagnosis.advice import advise
from leakcb.heap.census import Census, take_census
from leakcb.model.findings import Finding, place
from leakcb.model.sizes import GIB, format_bytes, parse_bytes
from leakcb.probes import limits
from leakcb.probes.devices import Device
from leakcb.support import frames, user_code
from leakcb.support.oom_errors import is_out_of_shared_memory
from leakcb.usage import source

_ASKED = re.compile(r"(?:[Tt]ried to allocate|Unable to allocate|buffer size:) ([\d.]+ ?[A-Za-z]+)")
_FIXES = {
    "leak": "No holder was traced in time; see whether the largest one gains something at every step.",
    "step_too_big": "Use a smaller batch, or split it with leakcb.chunked_apply or leakcb.chunked_backward.",
}
_OTHER_ALLOCATIONS = re.compile(r"MPS allocated: ([\d.]+ \w+), other allocations: ([\d.]+ \w+)")
# With this much free in /dev/shm after the error, a worker's batches are not the likeliest reason for it.
_AMPLE_SHARED_MEMORY = 8 * GIB


@dataclass(frozen=True)
class PostMortem:
    verdict: str
    message: str
    census: Census


def memory_of(error: BaseException, memories: Sequence[str]) -> str:
    if is_out_of_shared_memory(error):
        return "shm"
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


def _graph_cache_bytes(error: BaseException) -> int:
    """What the driver of MPS holds outside the allocator, if that is most of the memory."""
    match = _OTHER_ALLOCATIONS.search(str(error))
    own, other = (
        (0 if float(size.split()[0]) == 0 else parse_bytes(size) for size in match.groups()) if match else (0, 0)
    )
    return other if other > own else 0


def _shared_memory_rows(*, fix: bool) -> list[tuple[str, str]]:
    room = limits.shared_memory_room()
    why = "Workers pass their batches through /dev/shm, and get a bus error when it is full."
    if room:
        why += f" It holds {format_bytes(room.limit)}."
    if room and room.free >= _AMPLE_SHARED_MEMORY:
        why += f" Now {format_bytes(room.free)} is free, so the cause may instead be a mapped file that was cut short."
    remedy = "Enlarge /dev/shm (docker run --shm-size=8g), or lower num_workers, prefetch_factor or the batch size."
    return [("Why", why), ("Fix", remedy if fix else "")]


def examine(
    error: BaseException,
    memory: str,
    step: int,
    readings: Mapping[str, float],
    findings: Sequence[Finding],
    grown: float,
    seeds: Mapping[str, object],
    device: Device | None,
) -> PostMortem:
    """`grown` is how much the memory had been rising by. Keeps no reference to the error or its frames."""
    census = take_census(seeds, error, thorough=False)
    asked = _asked(error)
    used = readings.get(f"{memory}/used", 0)
    if memory == "host":
        stranded = readings.get("host/slack", 0)
    else:
        stranded = readings.get(f"{memory}/reserved", 0) - readings.get(f"{memory}/allocated", 0)
        stranded -= readings.get(f"{memory}/pools", 0)
    size = f" ({format_bytes(asked)} more was asked for)" if asked else ""
    # A request that would not have fitted before the growth either is not the growth's fault.
    could_fit = asked <= grown + readings.get(f"{memory}/free", asked)
    in_graph_cache = _graph_cache_bytes(error)
    if in_graph_cache:
        verdict, headline = "leak", f"the driver holds {format_bytes(in_graph_cache)} that is in no tensor"
    elif could_fit and grown > 0 and (findings or grown >= 0.1 * used) and grown >= 0.02 * used:
        verdict, headline = "leak", f"a leak; memory had grown by {format_bytes(grown)}"
    elif asked and stranded >= max(asked, 0.1 * used):
        verdict, headline = "fragmentation", f"fragmentation; {format_bytes(stranded)} is free, but in pieces{size}"
    elif memory == "shm":
        verdict, headline = "step_too_big", "a DataLoader worker found no room for its batch"
    else:
        verdict, headline = "step_too_big", f"one step was too big{size}"
    rows = []
    own = [(file, line) for file, line in frames.traceback_lines(error) if user_code.is_user_file(file)]
    if own:
        rows.append(("Failed", str(source.location(*own[-1]))))
    largest = [row for row in census.rows if row.device == memory][:3]
    for index, row in enumerate(largest):
        kind = "" if row.kind == "tensors" else f" ({row.kind})"
        rows.append(("" if index else "Largest", f"{row.holder}   {format_bytes(row.bytes)}{kind}"))
    if memory == "shm":
        rows += _shared_memory_rows(fix=not (verdict == "leak" and findings))
    if in_graph_cache:
        rows += zip(("Why", "Fix"), advise("graph_cache"), strict=True)
    elif verdict == "leak" and findings:
        first = findings[0]
        rows += [("Held by", first.holder or ""), ("At", str(first.location or "")), ("Fix", first.fix)]
    elif verdict == "fragmentation" and memory == "host":
        rows.append(("Fix", "Add empty_cache to on_pressure, or set MALLOC_MMAP_THRESHOLD_=65536."))
    elif verdict == "fragmentation":
        rows.append(("Fix", device.fragmentation_fix() if device else ""))
    elif memory != "shm":
        rows.append(("Fix", _FIXES[verdict]))
    lines = [f"out of memory {place(memory)} at step {step:,}: {headline}"]
    return PostMortem(verdict, "\n".join(lines + [f"  {label:8} {text}" for label, text in rows if text]), census)
