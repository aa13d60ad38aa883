"""Runs a function once, and turns its recording into rows."""

from __future__ import annotations

import contextlib
import os
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from leakcb.code import source
from leakcb.heap import tree
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES, Inventory, ModuleEntry, Root
from leakcb.heap.walk import paused
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.oom.calls import Calls
from leakcb.oom.survey import Survey, Variable
from leakcb.peak import timeline
from leakcb.peak.recording import Recording
from leakcb.peak.result import Peak, PeakRow
from leakcb.peak.timeline import Allocation, Timeline
from leakcb.probes.devices.cuda import Cuda
from leakcb.probes.missing import MissingReading
from leakcb.support import cuda_private

_SURVEY_SECONDS = 0.3
_NOWHERE = "(no variable found)"
# A module that is in no repeated layer is named down to this many levels.
_LEVELS = 3
_COMPILED = (
    "Compiled code calls no module and runs no line that can be seen. Its memory is in the total, and goes to the "
    "module or the line that called it."
)


class _Storage(NamedTuple):
    device: str
    size: int
    holder: str
    kind: str


class _Contents(NamedTuple):
    """The storages and the modules at one moment, as names and numbers."""

    storages: dict[int, _Storage]
    modules: dict[int, str]
    optimizer: str
    cut_short: bool
    readings: Readings

    def on(self, memory: Memory) -> dict[int, _Storage]:
        return {key: each for key, each in self.storages.items() if each.device == memory}


def measure(fn: Callable[[], object]) -> Peak:
    recording = Recording()
    before = _contents(fn, recording)
    with recording.running():
        fn()
    after = _contents(fn, None)

    allocated_by_device = {
        gauge.memory: value - before.readings.get(gauge, 0)
        for gauge, value in after.readings.items()
        if gauge.quantity is Memory.turnover
    }
    memory = HOST
    if allocated_by_device and any(on_device for *_, on_device in recording.events):
        memory = max(allocated_by_device, key=allocated_by_device.__getitem__)
    earlier = before.on(memory)
    sizes = {key: each.size for key, each in earlier.items()}
    replay = Timeline(recording, sizes, on_device=memory.is_device)
    start = round(before.readings.get(memory.allocated, 0)) if memory.is_device else sum(sizes.values())
    total = start + replay.rise

    rows: Counter[tuple[str, str]] = Counter()
    for key, each in earlier.items():
        if replay.was_alive_at_peak(key):
            rows[each.holder, each.kind] += each.size
    namer = _Namer(before, after, memory)
    for allocation in replay.at_peak():
        rows[namer.name(allocation)] += allocation.size
    _make_add_up(rows, total)
    line = replay.peak_line
    return Peak(
        device=str(memory),
        total_bytes=total,
        location=source.location(*line.line, hint=not line.sure) if line else None,
        rows=tuple(PeakRow(holder, kind, size) for (holder, kind), size in rows.most_common() if size),
        notes=tuple(_notes(before, after, replay, memory, allocated_by_device)),
    )


class _Namer:
    """Says whose an allocation is, from when it was made and when it was freed."""

    def __init__(self, before: _Contents, after: _Contents, memory: Memory) -> None:
        self._modules = after.modules | before.modules
        self._optimizer = after.optimizer or before.optimizer
        self._on_device = memory.is_device
        here = after.on(memory)
        self._weights = {each.size: each.holder for each in here.values() if each.kind == tree.PARAMETERS}
        self._new: dict[int, list[_Storage]] = {}
        for key, each in here.items():
            if before.storages.get(key) != each and each.kind in (tree.PARAMETERS, tree.TENSORS):
                self._new.setdefault(each.size, []).append(each)

    def name(self, allocation: Allocation) -> tuple[str, str]:
        """Its holder and its kind."""
        module = allocation.module
        while module and module.outer and module.identity not in self._modules:
            module = module.outer  # It was made for this call alone, as a loss or a compiled graph may be.
        if module:
            return self._modules.get(module.identity, module.name), ACTIVATIONS

        outlives_its_phase = allocation.freed_in != allocation.phase
        if allocation.phase == timeline.BACKWARD:
            if outlives_its_phase:
                for size, holder in self._weights.items():
                    if self._fits(size, allocation):
                        return holder, tree.GRADIENTS
            return "backward", TEMPORARIES
        if allocation.phase == timeline.UPDATE and allocation.freed_in != timeline.BACKWARD:
            if outlives_its_phase:
                return self._optimizer, tree.OPTIMIZER
            return f"{self._optimizer}.step()", TEMPORARIES

        if not allocation.freed_in:  # A variable has it after the call.
            for size, alike in self._new.items():
                if alike and self._fits(size, allocation):
                    storage = alike.pop()
                    return storage.holder, storage.kind
        kind = ACTIVATIONS if allocation.freed_in == timeline.BACKWARD else tree.TENSORS
        if allocation.line is None:
            return "outside any module", kind
        file, number = allocation.line.line
        return f"{os.path.basename(file)}:{number}", kind

    def _fits(self, size: int, allocation: Allocation) -> bool:
        return timeline.fits(size, allocation.size, on_device=self._on_device)


def _contents(fn: object, recording: Recording | None) -> _Contents:
    """A `recording` is made to watch for the freeing of each storage."""
    with paused():
        inventory = Survey(Calls(None), {}, None, _SURVEY_SECONDS, in_depth=recording is not None).inventory
        name = "fn"
        if type(fn) is types.MethodType:
            fn = fn.__self__
            name = tree.class_name(fn)
        inventory.add([Root(name, fn, tag=Variable(name))])
        if recording:
            recording.watch(_storages(inventory))
        storages = {
            key: _Storage(each.device, each.size, each.holder, each.kind)
            for key, each in inventory.held.items()
            if each.kind != tree.ARRAYS
        }
        return _Contents(
            storages,
            modules={key: _group(entry) for key, entry in inventory.modules.items()},
            optimizer=next((each.holder for each in storages.values() if each.kind == tree.OPTIMIZER), "optimizer"),
            cut_short=inventory.cut_short,
            readings=_read_devices(),
        )


def _storages(inventory: Inventory) -> Iterator[tuple[int, torch.UntypedStorage]]:
    for key, held in inventory.held.items():
        with contextlib.suppress(RuntimeError):  # A sparse tensor has no storage of its own.
            if held.tensor is not None:
                yield key, torch.Tensor.untyped_storage(held.tensor)


def _group(entry: ModuleEntry) -> str:
    """Like layers go together, each divided into its own parts and no further."""
    lineage = entry.lineage()
    for index, each in enumerate(lineage):
        if tree.EVERY in each.path:
            return lineage[: index + 2][-1].path
    return lineage[:_LEVELS][-1].path


def _read_devices() -> Readings:
    try:
        return {gauge: value for device in Cuda.in_use() for gauge, value in device.read().items()}
    except MissingReading:
        return {}


def _make_add_up(rows: Counter[tuple[str, str]], total: int) -> None:
    """No row has a device's workspaces and rounding, and the estimate of a sampled list may be too large."""
    excess = rows.total() - total
    if excess < 0:
        rows[_NOWHERE, tree.TENSORS] -= excess
        return
    plain_tensors_first = sorted(rows.most_common(), key=lambda row: row[0][1] != tree.TENSORS)
    for key, size in plain_tensors_first:
        cut = min(size, excess)
        rows[key] -= cut
        excess -= cut


def _notes(
    before: _Contents, after: _Contents, replay: Timeline, memory: Memory, allocated_by_device: dict[Memory, float]
) -> Iterator[str]:
    if replay.has_compiled_code:
        yield _COMPILED
    if before.cut_short:
        yield "The search of the variables was cut short, so some holders are missing."
    if memory.is_device and sum(map(bool, allocated_by_device.values())) > 1:
        yield "The call used several devices, which the profiler does not tell apart; all it allocated is counted here."
    unseen = {each.device for each in after.storages.values() if Memory(each.device).kind in ("mps", "xpu")}
    if cuda_private.allocator() != "native":
        unseen.update(gauge.memory for gauge in after.readings)
    if memory == HOST and unseen:
        yield f"The allocator of {', '.join(sorted(unseen))} reports to no profiler, so this is the host's peak."
