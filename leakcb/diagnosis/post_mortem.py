"""Explains an out-of-memory error: a leak, fragmentation, or one step that was too big."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from leakcb.diagnosis.detectors import graph_cache
from leakcb.heap.census import Census, take_census
from leakcb.model.findings import Finding, place
from leakcb.model.gauges import HOST, MPS, SHARED_MEMORY, Memory, Readings
from leakcb.model.sizes import GIB, format_bytes, parse_bytes
from leakcb.probes import devices, limits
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
# Growth or free pieces are to blame from this share of the memory in use, and growth with a finding from the second.
_NOTABLE_SHARE, _LEAST_SHARE = 0.1, 0.02


@dataclass(frozen=True)
class PostMortem:
    """The explanation of one error. `verdict` is `leak`, `fragmentation` or `step_too_big`."""

    verdict: str
    message: str
    census: Census


def memory_of(error: BaseException, in_use: Sequence[Memory]) -> Memory:
    if is_out_of_shared_memory(error):
        return SHARED_MEMORY
    for kind, device in devices.KINDS.items():
        if re.search(device.error_pattern, str(error)):
            if number := re.search(r"(?:GPU|device) (\d+)", str(error)) if kind != MPS else None:
                return Memory(f"{kind}:{number[1]}")
            return next((memory for memory in in_use if memory.kind == kind), Memory(kind))
    return HOST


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
    memory: Memory,
    step: int,
    readings: Readings,
    findings: Sequence[Finding],
    grown: float,
    seeds: Mapping[str, object],
    device: devices.Device | None,
) -> PostMortem:
    """`grown` is how much the memory had been rising by. Keeps no reference to the error or its frames."""
    census = take_census(seeds, error, thorough=False)
    asked = _asked(error)
    used = readings.get(memory.used, 0)
    if memory == HOST:
        stranded = readings.get(HOST.slack, 0)
    else:
        stranded = readings.get(memory.reserved, 0) - readings.get(memory.allocated, 0)
        stranded -= readings.get(memory.pools, 0)
    size = f" ({format_bytes(asked)} more was asked for)" if asked else ""
    # A request that would not have fitted before the growth either is not the growth's fault.
    could_fit = asked <= grown + readings.get(memory.free, asked)
    in_graph_cache = _graph_cache_bytes(error)
    if in_graph_cache:
        verdict, headline = "leak", f"the driver holds {format_bytes(in_graph_cache)} that is in no tensor"
    elif could_fit and grown > 0 and (findings or grown >= _NOTABLE_SHARE * used) and grown >= _LEAST_SHARE * used:
        verdict, headline = "leak", f"a leak; memory had grown by {format_bytes(grown)}"
    elif asked and stranded >= max(asked, _NOTABLE_SHARE * used):
        verdict, headline = "fragmentation", f"fragmentation; {format_bytes(stranded)} is free, but in pieces{size}"
    elif memory == SHARED_MEMORY:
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
    if memory == SHARED_MEMORY:
        rows += _shared_memory_rows(fix=not (verdict == "leak" and findings))
    if in_graph_cache:
        rows += zip(("Why", "Fix"), graph_cache.ADVICE, strict=True)
    elif verdict == "leak" and findings:
        first = findings[0]
        rows += [("Held by", first.holder or ""), ("At", str(first.location or "")), ("Fix", first.fix)]
    elif verdict == "fragmentation" and memory == HOST:
        rows.append(("Fix", "Add empty_cache to on_pressure, or set MALLOC_MMAP_THRESHOLD_=65536."))
    elif verdict == "fragmentation":
        rows.append(("Fix", device.fragmentation_fix() if device else ""))
    elif memory != SHARED_MEMORY:
        rows.append(("Fix", _FIXES[verdict]))
    lines = [f"out of memory {place(memory)} at step {step:,}: {headline}"]
    return PostMortem(verdict, "\n".join(lines + [f"  {label:8} {text}" for label, text in rows if text]), census)
