"""The causes that lie in no tensor: a full /dev/shm, other users of the memory, and fragmentation."""

from __future__ import annotations

from leakcb.model.gauges import HOST, SHARED_MEMORY
from leakcb.model.sizes import GIB, format_bytes
from leakcb.oom.diagnosis import NOTABLE_SHARE, Diagnosis
from leakcb.oom.failure_state import FailureState
from leakcb.oom.repairs.wording import Fix, Repair
from leakcb.oom.sums import size_of
from leakcb.probes import limits

# A device's context and libraries take up to this much in any process.
_CONTEXT = GIB
# With this much free in /dev/shm after the error, a worker's batches are not the likeliest reason for it.
_AMPLE_SHARED_MEMORY = 8 * GIB
# For each kind of device, the tool that lists its processes and the variable that picks one.
_TOOLS = {"cuda": ("nvidia-smi", "CUDA_VISIBLE_DEVICES"), "xpu": ("xpu-smi", "ZE_AFFINITY_MASK")}


def shared_memory(failure: FailureState) -> Diagnosis | None:
    if failure.memory != SHARED_MEMORY:
        return None
    why = "Workers pass their batches through /dev/shm, and get a bus error when it is full."
    room = limits.shared_memory_room()
    if room:
        why += f" It holds {format_bytes(room.limit)}."
    if room and room.free >= _AMPLE_SHARED_MEMORY:
        why += f" Now {format_bytes(room.free)} is free, so the cause may instead be a mapped file that was cut short."
    headline = "a DataLoader worker found no room for its batch"
    return Diagnosis("outside_torch", headline, [Repair(Fix.ENLARGE_SHARED_MEMORY)], [("Why", why)])


def other_users(failure: FailureState) -> Diagnosis | None:
    """Another process, or a library that does not use torch's allocator."""
    if not _is_crowded_out(failure):
        return None
    figures, kind = failure.figures, failure.memory.kind
    tool, variable = _TOOLS.get(kind, ("", ""))
    end_process = Repair(Fix.END_DEVICE_PROCESS, tool, setting=variable)
    if figures.others is None or kind == "mps":
        who = f"another process, or a library outside torch, holds {format_bytes(figures.outside)}"
        repairs = [end_process, Repair(Fix.LIMIT_LIBRARY_IF_ALONE, tool)]
    elif figures.others >= figures.outside / 2:
        who = f"other processes hold {format_bytes(figures.others)}"
        repairs = [end_process]
    else:
        who = f"this process holds, outside torch's allocator, {format_bytes(figures.outside - figures.others)}"
        repairs = [Repair(Fix.LIMIT_LIBRARY)]
    if not tool:
        repairs = [Repair(Fix.END_HOST_PROCESSES)]
    return Diagnosis("outside_torch", f"{who} of the {format_bytes(figures.total)}", repairs)


def _is_crowded_out(failure: FailureState) -> bool:
    """Whether others have taken much of the memory, and the step would have fitted in that."""
    figures = failure.figures
    if not figures.total or 0 < figures.allowed < figures.allocated + figures.cached + figures.free:
        return False  # A process that has limited itself would gain nothing from what others gave back.
    if failure.on_host:
        taken = figures.others or 0
        least = figures.total / 2  # The host is shared as a rule, so others must have most of it.
    else:
        taken = figures.outside - _CONTEXT
        own_pile = failure.pile.size if failure.pile else 0
        least = max(figures.total / 8, own_pile, size_of(failure.idle))
    return taken >= least and figures.allocated + failure.still_needed <= failure.room + taken


def fragmentation(failure: FailureState) -> Diagnosis | None:
    figures = failure.figures
    free = figures.reusable + (figures.unreserved if figures.total else 0)
    in_use = failure.readings.get(HOST.used, 0) if failure.on_host else figures.allocated
    if not failure.asked or free < failure.still_needed or figures.reusable < NOTABLE_SHARE * in_use:
        return None
    if failure.on_host:
        fix = Fix.TRIM_HEAP
    elif failure.device and failure.device.could_use_expandable_segments():
        fix = Fix.EXPANDABLE_SEGMENTS
    else:
        fix = Fix.STEADY_SHAPES
    return Diagnosis("fragmentation", f"fragmentation; {format_bytes(free)} is free, but in pieces", [Repair(fix)])
