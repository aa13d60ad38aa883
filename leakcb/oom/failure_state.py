"""The facts about one failed allocation. They are stated here, and `causes` decides."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from leakcb.heap import tensors, tree
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES, Held, ModuleEntry
from leakcb.heap.objects import is_a
from leakcb.model.advice import Advice
from leakcb.model.findings import Finding
from leakcb.model.gauges import HOST, Memory, Readings
from leakcb.oom import figures, model_state, shapes
from leakcb.oom.batches import BatchShapes
from leakcb.oom.calls import Calls, variable
from leakcb.oom.sums import size_of, sizes_by
from leakcb.oom.survey import Survey
from leakcb.probes.devices import Device
from leakcb.support.frames import Call

_SURVEY_SECONDS = 1.0
# A tensor counts as large from this share of the room.
_LARGE_SHARE = 0.08
# The expressions of the running calls hold about this many unnamed tensors at most.
_MOST_TEMPORARIES = 6
# Where the caches of transformers keep each layer's keys and values.
_KEYS_AND_VALUES = re.compile(r"\.layers\[.*\]\.(keys|values)$|\.(key|value)_cache\[")


@dataclass(frozen=True)
class Past:
    """What watching had seen before the error."""

    findings: tuple[Finding, ...] = ()
    advice: Advice | None = None
    """That of the first finding."""
    grown: float = 0
    """How much the memory had been rising by."""
    phase: str = "train"
    train_steps: int = 0
    peak: float = 0
    """The high-water mark at the last sample."""
    batches: BatchShapes | None = None


class Layers(NamedTuple):
    """The like layers, or the one module, that saved most for backward."""

    path: str
    size: int
    ran: int
    total: int

    @property
    def to_come(self) -> int:
        return round(self.size / self.ran * (self.total - self.ran))


class Pile(NamedTuple):
    """What one list or variable has gathered."""

    holder: str
    size: int
    items: int
    has_graphs: bool
    example: Held

    @property
    def name(self) -> str:
        """The holder as the user would type it."""
        return self.holder.removesuffix(tree.EVERY)


class FailureState:
    """Use under `paused()`, and drop it afterwards: it refers to the user's objects."""

    def __init__(
        self,
        error: BaseException,
        memory: Memory,
        readings: Readings,
        past: Past,
        seeds: Mapping[str, object],
        device: Device | None,
    ) -> None:
        self._error = error
        self.memory = memory
        self.on_host = memory == HOST
        self.readings = readings
        self.past = past
        self.device = device
        self.calls = calls = Calls(error)
        self._trainer = seeds.get("trainer", calls.trainer)
        self.survey = Survey(calls, seeds, error, _SURVEY_SECONDS, in_depth=True)
        self.inventory = self.survey.inventory
        self.graphs = self.survey.graphs

        self.held = sorted(self.inventory.on(memory), key=lambda each: -each.size)
        """The storages in this memory, the largest first."""
        self.idle = [each for each in self.held if each.trail.root.tag.idle]
        self.saved = [each for each in self.held if each.kind == ACTIVATIONS]
        self.keys_and_values = [each for each in self.held if _KEYS_AND_VALUES.search(each.trail.path)]
        self.steps_own = [each for each in self.held if _is_steps_own(each)]

        found = size_of(self.held)
        self.figures = figures.at_failure(error, memory, readings, found)
        self.asked = self.figures.asked
        self.room = self.figures.capacity if self.figures.total else found + self.asked
        allocated = self.figures.allocated
        alive = max(found, min(allocated, round(readings.get(memory.allocated, found))))
        self.gone = max(0, allocated - alive)
        """What was freed as the error unwound the stack."""
        self._unfollowed = alive - found if self.graphs.hold_more else 0
        """What is still allocated, in the parts of a graph that were not followed."""
        self.activations = size_of(self.in_use(ACTIVATIONS)) + self._unfollowed
        self.step_size = size_of(self.steps_own) + self._unfollowed + self.gone + self.asked
        self.beside_step = allocated + self.asked - self.step_size
        """What a step of any size would have to share the memory with."""

        trains = calls.expects_backward is not False and bool(self.inventory.optimizers or calls.in_backward)
        self.state = model_state.measure(self.inventory, memory, trains=trains, arriving=self._arriving())

    def in_use(self, *kinds: str) -> list[Held]:
        return [each for each in self.held if each.kind in kinds and not each.trail.root.tag.idle]

    @property
    def lost_more_than_temporaries(self) -> bool:
        """Whether the unwinding freed more than a few tensors as large as the step's others."""
        return self.gone > _MOST_TEMPORARIES * max(self.asked, size_of(self.steps_own[:1]))

    @cached_property
    def layers(self) -> Layers | None:
        sizes = sizes_by((each for each in self.saved if each.module), lambda each: each.holder)
        if not sizes:
            return None
        path, size = sizes.most_common(1)[0]
        like = self._modules_at(path)
        running = self.survey.running
        if running is None or running.layer not in like:
            return Layers(path, size, ran=len(like), total=len(like))
        if self._unfollowed:  # The layers whose graphs were not followed have what is not accounted for.
            size += self._unfollowed
            last = like.index(running.layer)
        else:
            savers = {each.module.layer for each in self.saved if each.holder == path and each.module}
            last = max((index for index, each in enumerate(like) if each in savers), default=len(like) - 1)
        return Layers(path, size, ran=len(like) if self.calls.in_backward else last + 1, total=len(like))

    @cached_property
    def cache_to_come(self) -> int:
        """The keys and values of the layers that have stored none yet."""
        running = self.survey.running
        stored = sum(each.trail.weight for each in self.keys_and_values)
        if not running or not stored:
            return 0
        in_the_end = 2 * len(self._modules_at(running.layer.path))
        return max(0, round(size_of(self.keys_and_values) * (in_the_end / stored - 1)))

    @cached_property
    def still_needed(self) -> int:
        """The least that the step would have gone on to ask for, with the request that failed."""
        freed_by_update = self.gone if self.calls.in_optimizer else self.step_size
        at_update = self.state.needed - self.state.present - freed_by_update
        in_forward = max(self.asked, self.layers.to_come if self.layers else 0, self.cache_to_come)
        if self.calls.expects_backward and not self.calls.in_backward:
            in_forward += size_of(self.saved[:1])  # The largest activation will get a gradient.
        return max(in_forward, at_update)

    @cached_property
    def pile(self) -> Pile | None:
        """The largest collection, or the tensor that the failed line makes longer."""
        groups: dict[str, list[Held]] = {}
        lengthened = self.calls.stopped(self.calls.users[-1]).lengthened if self.calls.users else None
        for each in self.held:
            if each.kind in (tree.TENSORS, tree.ARRAYS, tree.GRAPH):
                groups.setdefault(each.holder, []).append(each)
        piles = []
        for holder, group in groups.items():
            items = self.graphs.kept.get(holder) or round(sum(each.trail.weight for each in group))
            is_growing = holder.rpartition(".")[2] == lengthened
            if is_growing or (tree.EVERY in holder and items > 1) or self.is_gathered_by_trainer(group[0]):
                has_graphs = any(each.kind == tree.GRAPH for each in group)
                piles.append(Pile(holder, size_of(group), items, has_graphs, example=group[0]))
        return max(piles, key=lambda each: each.size, default=None)

    def is_gathered_by_trainer(self, held: Held) -> bool:
        """Hugging Face's evaluation keeps its results in containers of its own, and Lightning's in a list."""
        is_container = tree.class_name(held.trail.root.value) == "EvalLoopContainer"
        return self.calls.in_evaluation and (is_container or (held.trail.library and "predictions" in held.trail.path))

    @cached_property
    def large(self) -> shapes.Large | None:
        """The largest tensor of the step, which may be the one that was asked for."""
        least = _LARGE_SHARE * self.room
        for largest in self.steps_own[:1]:
            if largest.size >= least and largest.size > 2 * self.asked:
                return shapes.Large(largest.shape, largest.size, held=largest)
        if self.asked < least:
            return None
        alive = [each for each in self.held if each.kind not in tree.STATE and each.size >= least / 2]
        alive.sort(key=_is_steps_own, reverse=True)
        return shapes.asked_for(self._error, self.asked, self.calls, alive)

    @cached_property
    def like_large(self) -> list[Held]:
        """The step's tensors with as many elements as the large one."""
        return self._as_many_elements(self.large.shape) if self.large and self.large.shape else []

    @property
    def large_count(self) -> int:
        """How many such tensors the step has, with the one that it asked for."""
        asked_for_one = self.large is not None and 2 * self.asked >= self.large.size
        return len(self.like_large) + asked_for_one

    def kind_of(self, shape: shapes.Shape) -> str:
        weights = [each.shape for each in self.inventory.held.values() if each.kind == tree.PARAMETERS]
        normalized = any("Softmax" in each.saved_by for each in self._as_many_elements(shape))
        return shapes.kind_of(shape, weights, self.calls, normalized=normalized)

    @cached_property
    def input(self) -> shapes.Shape:
        """The shape of the step's batch, with the batch dimension first; empty if it is not known."""
        if self.calls.forwards:
            found = _argument_shapes(self.calls.forwards[0])
        else:
            with_graphs = [each.shape for each in self.steps_own if each.kind == ACTIVATIONS or each.has_graph]
            found = _with_usual_first_dimension(with_graphs)
        shape = next((each for each in found if len(each) > 1), ())
        time_first = any(vars(each.module).get("batch_first") is False for each in self.inventory.modules.values())
        return (shape[1], shape[0], shape[2]) if time_first and len(shape) == 3 else shape

    @property
    def batch_size(self) -> int:
        """It is 0 if it is not known."""
        return self.input[0] if self.input else 0

    def setting(self, name: str) -> Any:
        """An option of the Trainer, read without running its code."""
        variables = self.inventory.reader.variables
        own = variables(self._trainer)
        return own.get(name, variables(own.get("args")).get(name))

    def _modules_at(self, path: str) -> list[ModuleEntry]:
        return [each for each in self.inventory.modules.values() if each.path == path]

    def _as_many_elements(self, shape: shapes.Shape) -> list[Held]:
        return [each for each in self.steps_own if math.prod(each.shape) == math.prod(shape)]

    def _arriving(self) -> int:
        """The parameters of a model that is being built or moved, beyond those that were found in this memory."""
        if not self.calls.builds_model:
            return 0
        on_host = self.inventory.on(HOST) if self.memory.is_device else []
        to_move = size_of(each for each in on_host if each.kind == tree.PARAMETERS and not each.trail.root.tag.idle)
        return self.gone + max(self.asked, to_move)


def _is_steps_own(held: Held) -> bool:
    """Whether this step has made the storage, or works on it."""
    tag = held.trail.root.tag
    if held.kind in tree.STATE or tag.idle:
        return False
    return bool(held.kind in (ACTIVATIONS, TEMPORARIES) or held.has_graph or tag.in_step)


def _argument_shapes(forward: Call) -> list[shapes.Shape]:
    given = [*(variable(forward, "args") or ()), *(variable(forward, "kwargs") or {}).values()]
    given += [inner for each in given if type(each) in (list, tuple) for inner in each[:4]]
    given += [inner for each in given if type(each) is dict for inner in each.values()]
    return [tensors.layout(each)[0] for each in given if is_a(each, torch.Tensor)]


def _with_usual_first_dimension(found: list[shapes.Shape]) -> list[shapes.Shape]:
    """Outside any module, the batch size is taken to be the first dimension that most activations have."""
    # Linear layers flatten the first two of three dimensions, so shapes of a lower rank would mislead.
    rank = min(3, max(map(len, found), default=0))
    found = [each for each in found if len(each) >= rank]
    counts = Counter(each[:1] for each in found)
    return sorted(found, key=lambda each: -counts[each[:1]])[:1]
