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
from leakcb.support import torch_private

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


class _Stock(NamedTuple):
    """The storages and the modules at one moment, as names and numbers."""

    storages: dict[int, _Storage]
    modules: dict[int, str]
    optimizer: str
    cut_short: bool


def measure(fn: Callable[[], object]) -> Peak:
    recording = Recording()
    before, gauges = _take_stock(fn, recording), _read_devices()
    with recording.running():
        fn()
    after, now = _take_stock(fn, None), _read_devices()
    busy = {
        memory: now[memory].get(memory.turnover, 0) - gauges.get(memory, {}).get(memory.turnover, 0) for memory in now
    }
    reported = any(event[3] for event in recording.events)
    memory = max(busy, key=busy.__getitem__) if reported and busy else HOST
    earlier = {key: each for key, each in before.storages.items() if each.device == memory}
    sizes = {key: each.size for key, each in earlier.items()}
    replay = Timeline(recording, sizes, on_device=memory.is_device)
    start = round(gauges.get(memory, {}).get(memory.allocated, 0)) if memory.is_device else sum(sizes.values())
    rows: Counter[tuple[str, str]] = Counter()
    for key, each in earlier.items():
        rows[each.holder, each.kind] += each.size * replay.was_alive_at_peak(key)
    namer = _Namer(before, after, memory)
    for allocation in replay.at_peak():
        rows[namer.name(allocation)] += allocation.size
    total = start + replay.rise
    _reconcile(rows, total)
    line = replay.peak_line
    return Peak(
        str(memory),
        total,
        source.location(*line.line, hint=not line.sure) if line else None,
        tuple(PeakRow(*key, size) for key, size in rows.most_common() if size),
        tuple(_notes(before, after, replay, memory, busy)),
    )


class _Namer:
    """Says whose an allocation is, from when it was made and when it was freed."""

    def __init__(self, before: _Stock, after: _Stock, memory: Memory) -> None:
        self._modules, self._optimizer = {**after.modules, **before.modules}, after.optimizer or before.optimizer
        self._on_device = memory.is_device
        here = {key: each for key, each in after.storages.items() if each.device == memory}
        self._weights = {each.size: each.holder for each in here.values() if each.kind == tree.PARAMETERS}
        self._new: dict[int, list[_Storage]] = {}
        for key, each in here.items():
            if before.storages.get(key) != each and each.kind in (tree.PARAMETERS, tree.TENSORS):
                self._new.setdefault(each.size, []).append(each)

    def name(self, allocation: Allocation) -> tuple[str, str]:
        phase, module, outlives = allocation.phase, allocation.module, allocation.freed_in != allocation.phase
        while module and module.outer and module.identity not in self._modules:
            module = module.outer  # It was made for this call alone, as a loss or a compiled graph may be.
        if module:
            return self._modules.get(module.identity, module.name), ACTIVATIONS
        if phase == timeline.BACKWARD:
            owners = (holder for size, holder in self._weights.items() if self._fits(size, allocation))
            owner = next(owners, None) if outlives else None
            return (owner, tree.GRADIENTS) if owner else ("backward", TEMPORARIES)
        if phase == timeline.UPDATE and allocation.freed_in != timeline.BACKWARD:
            return (self._optimizer, tree.OPTIMIZER) if outlives else (f"{self._optimizer}.step()", TEMPORARIES)
        if not allocation.freed_in:
            kept = (each for size, each in self._new.items() if each and self._fits(size, allocation))
            if alike := next(kept, None):
                return alike.pop()[2:]
        file, line = allocation.line.line if allocation.line else ("", 0)
        holder = f"{os.path.basename(file)}:{line}" if line else "outside any module"
        return holder, ACTIVATIONS if allocation.freed_in == timeline.BACKWARD else tree.TENSORS

    def _fits(self, size: int, allocation: Allocation) -> bool:
        return timeline.fits(size, allocation.size, on_device=self._on_device)


def _take_stock(fn: object, recording: Recording | None) -> _Stock:
    with paused():
        inventory = Survey(Calls(None), {}, None, _SURVEY_SECONDS, in_depth=recording is not None).inventory
        owner = getattr(fn, "__self__", None) if type(fn) is types.MethodType else None
        name = "fn" if owner is None else tree.class_name(owner)
        inventory.add([Root(name, fn if owner is None else owner, tag=Variable(name))])
        if recording:
            recording.watch(_storages(inventory))
        held = {key: each for key, each in inventory.held.items() if each.kind != tree.ARRAYS}
        states = (each.holder for each in held.values() if each.kind == tree.OPTIMIZER)
        return _Stock(
            {key: _Storage(each.device, each.size, each.holder, each.kind) for key, each in held.items()},
            {key: _group(entry) for key, entry in inventory.modules.items()},
            next(states, "optimizer"),
            inventory.cut_short,
        )


def _storages(inventory: Inventory) -> Iterator[tuple[int, torch.UntypedStorage]]:
    for key, held in inventory.held.items():
        with contextlib.suppress(RuntimeError):  # A sparse tensor has no storage of its own.
            if held.tensor is not None:
                yield key, torch.Tensor.untyped_storage(held.tensor)


def _group(entry: ModuleEntry) -> str:
    """Like layers go together, each divided into its own parts and no further."""
    lineage = entry.lineage()
    repeated = next((index for index, each in enumerate(lineage) if tree.EVERY in each.path), None)
    return lineage[: _LEVELS if repeated is None else repeated + 2][-1].path


def _read_devices() -> dict[Memory, Readings]:
    try:
        return {device.memory: device.read() for device in Cuda.in_use()}
    except MissingReading:
        return {}


def _reconcile(rows: Counter[tuple[str, str]], total: int) -> None:
    """A device also has workspaces and rounding. Sampled lists are estimates, and may come to too much."""
    rows[_NOWHERE, tree.TENSORS] += max(0, total - sum(rows.values()))
    for key, size in sorted(rows.items(), key=lambda item: (item[0][1] != tree.TENSORS, -item[1])):
        if (excess := sum(rows.values()) - total) <= 0:
            break
        rows[key] -= min(size, excess)


def _notes(before: _Stock, after: _Stock, replay: Timeline, memory: Memory, busy: dict[Memory, float]) -> Iterator[str]:
    if replay.has_compiled_code:
        yield _COMPILED
    if before.cut_short:
        yield "The search of the variables was cut short, so some holders are missing."
    if memory.is_device and sum(map(bool, busy.values())) > 1:
        yield "The call used several devices, which the profiler does not tell apart; all it allocated is counted here."
    unseen = {each.device for each in after.storages.values() if Memory(each.device).kind in ("mps", "xpu")}
    unseen |= set(busy) if torch_private.cuda_allocator() != "native" else set()
    if memory == HOST and unseen:
        yield f"The allocator of {', '.join(sorted(unseen))} reports to no profiler, so this is the host's peak."
