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
from leakcb.heap.inventory import ACTIVATIONS, TEMPORARIES, Held
from leakcb.heap.objects import is_a
from leakcb.model.advice import Advice
from leakcb.model.findings import Finding
from leakcb.model.gauges import Memory, Readings
from leakcb.oom import figures, model_state, shapes
from leakcb.oom.batches import BatchShapes
from leakcb.oom.calls import Calls, variable
from leakcb.oom.survey import Survey
from leakcb.probes.devices import Device

_SURVEY_SECONDS = 1.0
# A tensor counts as large from this share of the room.
_LARGE_SHARE = 0.08
# The expressions of the running calls hold about this many unnamed tensors at most.
_MOST_TEMPORARIES = 6
_STEPS_OWN = (ACTIVATIONS, TEMPORARIES)
# Where the caches of transformers keep each layer's keys and values.
_KEYS_AND_VALUES = re.compile(r"\.layers\[.*\]\.(keys|values)$|\.(key|value)_cache\[")
_GROWING_TENSOR = re.compile(r"([\w.]+) *= *.*(?:cat|concatenate|stack)\(.*\b\1\b")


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
        self.memory, self.readings, self.past, self.device, self._error = memory, readings, past, device, error
        self.calls = calls = Calls(error)
        self.survey = survey = Survey(calls, seeds, error, _SURVEY_SECONDS, in_depth=True)
        self.inventory, self.graphs = survey.inventory, survey.graphs
        self.held = sorted(self.inventory.on(memory), key=lambda each: -each.size)
        found = sum(each.size for each in self.held)
        self.figures = figures.at_failure(error, memory, readings, found)
        alive = min(self.figures.allocated, round(readings.get(memory.allocated, found)))
        self.unfound = max(0, alive - found)
        """Still allocated, in no variable and in no part of a graph that was followed."""
        self.gone = max(0, self.figures.allocated - found - self.unfound)
        """Freed as the error unwound the stack."""
        self.room = self.figures.capacity if self.figures.total else found + self.figures.asked
        self.trainer = seeds.get("trainer", calls.trainer)
        trains = calls.expects_backward is not False and bool(self.inventory.optimizers or calls.in_backward)
        self.state = model_state.measure(self.inventory, memory, trains=trains, arriving=self._arriving())

    def size_of(self, *kinds: str) -> int:
        return sum(each.size for each in self.held if each.kind in kinds and not is_idle(each))

    @cached_property
    def steps_own(self) -> list[Held]:
        """What this step has made, or works on."""
        made = (each for each in self.held if each.kind not in tree.STATE and not is_idle(each))
        return [each for each in made if each.kind in _STEPS_OWN or each.has_graph or each.trail.root.tag.in_step]

    @cached_property
    def step_size(self) -> int:
        """With the temporaries that are gone, and the request."""
        unfollowed = self.unfound if self.graphs.hold_more else 0
        return sum(each.size for each in self.steps_own) + unfollowed + self.gone + self.figures.asked

    @property
    def lost_more_than_temporaries(self) -> bool:
        """Whether the unwinding freed more than a few tensors as large as the step's others."""
        largest = max([self.figures.asked, *(each.size for each in self.steps_own)])
        return self.gone > _MOST_TEMPORARIES * largest

    @cached_property
    def activations(self) -> int:
        return self.size_of(ACTIVATIONS) + (self.unfound if self.graphs.hold_more else 0)

    @cached_property
    def layers(self) -> Layers | None:
        saved = [each for each in self.held if each.kind == ACTIVATIONS and each.module]
        sizes: Counter[str] = Counter()
        for each in saved:
            sizes[each.holder] += each.size
        if not sizes:
            return None
        path, size = sizes.most_common(1)[0]
        like = [each for each in self.inventory.modules.values() if each.path == path]
        ran = {id(each.module.layer) for each in saved if each.holder == path and each.module}
        running = self.survey.running
        last = max((index for index, each in enumerate(like) if id(each) in ran), default=len(like) - 1)
        if self.graphs.hold_more and self.unfound and running and running.layer in like:
            # The layers that were not followed have what is not accounted for.
            size, last = size + self.unfound, like.index(running.layer)
        is_past = self.calls.in_backward or not (running and running.layer.path == path)
        return Layers(path, size, len(like) if is_past else last + 1, len(like))

    @cached_property
    def keys_and_values(self) -> list[Held]:
        return [each for each in self.held if _KEYS_AND_VALUES.search(each.trail.path)]

    @cached_property
    def cache_to_come(self) -> int:
        """The keys and values of the layers that have stored none yet."""
        running, cache = self.survey.running, self.keys_and_values
        if not running or not cache:
            return 0
        layers = sum(each.path == running.layer.path for each in self.inventory.modules.values())
        stored = sum(each.trail.weight for each in cache)
        return max(0, round(sum(each.size for each in cache) * (2 * layers / stored - 1)))

    @cached_property
    def still_needed(self) -> int:
        """The least that the step would have gone on to ask for, with the request that failed."""
        state = self.state
        at_update = state.needed - state.present - (0 if self.calls.in_optimizer else self.step_size)
        at_update -= self.gone if self.calls.in_optimizer else 0
        in_forward = max(self.figures.asked, self.layers.to_come if self.layers else 0, self.cache_to_come)
        if self.calls.expects_backward and not self.calls.in_backward:  # The largest activation will get a gradient.
            in_forward += max((each.size for each in self.held if each.kind == ACTIVATIONS), default=0)
        return max(in_forward, at_update)

    @cached_property
    def idle(self) -> list[Held]:
        return [each for each in self.held if is_idle(each)]

    @cached_property
    def pile(self) -> Pile | None:
        """The largest collection, or the tensor that the failed line makes longer."""
        groups: dict[str, list[Held]] = {}
        grows = _GROWING_TENSOR.match(self.calls.location.source) if self.calls.location else None
        for each in self.held:
            if each.kind in (tree.TENSORS, tree.ARRAYS, tree.GRAPH):
                groups.setdefault(each.holder, []).append(each)
        piles = []
        for holder, group in groups.items():
            items = self.graphs.kept.get(holder) or round(sum(each.trail.weight for each in group))
            is_growing = bool(grows and holder.rpartition(".")[2] == grows[1].rpartition(".")[2])
            if is_growing or (tree.EVERY in holder and items > 1) or self.is_gathered_by_trainer(group[0]):
                graphs = any(each.kind == tree.GRAPH for each in group)
                piles.append(Pile(holder, sum(each.size for each in group), items, graphs, group[0]))
        return max(piles, key=lambda each: each.size, default=None)

    def is_gathered_by_trainer(self, held: Held) -> bool:
        """Hugging Face's evaluation keeps its results in containers of its own, and Lightning's in a list."""
        is_container = tree.class_name(held.trail.root.value) == "EvalLoopContainer"
        return self.calls.in_evaluation and (is_container or (held.trail.library and "predictions" in held.trail.path))

    @cached_property
    def large(self) -> shapes.Large | None:
        """The largest tensor of the step, which may be the one that was asked for."""
        asked, least = self.figures.asked, _LARGE_SHARE * self.room
        alive = [each for each in self.held if each.kind not in tree.STATE and each.size >= least / 2]
        own = set(self.steps_own)
        alive.sort(key=lambda each: each not in own)
        largest = next((each for each in alive if each in own and each.size >= least), None)
        if largest and largest.size > 2 * asked:
            return shapes.Large(largest.shape, largest.size, held=largest)
        if asked < least:
            return None
        return shapes.asked_for(self._error, asked, self.calls, alive) or shapes.Large((), asked)

    @cached_property
    def like_large(self) -> list[Held]:
        """The step's tensors with as many elements as the large one."""
        elements = math.prod(self.large.shape) if self.large and self.large.shape else -1
        return [each for each in self.steps_own if math.prod(each.shape) == elements]

    def kind_of(self, shape: shapes.Shape) -> str:
        weights = [each.shape for each in self.inventory.held.values() if each.kind == tree.PARAMETERS]
        elements = math.prod(shape)
        normalized = any(math.prod(each.shape) == elements and "Softmax" in each.saved_by for each in self.steps_own)
        return shapes.kind_of(shape, weights, self.calls, normalized=normalized)

    @cached_property
    def input(self) -> shapes.Shape:
        """The shape of the step's batch, with the batch dimension first; empty if it is not known."""
        calls = self.calls
        if calls.forwards:
            outermost = calls.forwards[0]
            given = [*(variable(outermost, "args") or ()), *(variable(outermost, "kwargs") or {}).values()]
            given += [inner for each in given if type(each) in (list, tuple) for inner in each[:4]]
            given += [inner for each in given if type(each) is dict for inner in each.values()]
            found = [tensors.layout(each)[0] for each in given if is_a(each, torch.Tensor)]
        else:
            found = [each.shape for each in self.steps_own if each.kind == ACTIVATIONS or each.has_graph]
            rank = min(3, max(map(len, found), default=0))
            leading = Counter(each[0] for each in found if len(each) >= rank and each)
            found = (
                [each for each in found if len(each) >= rank and each[:1] == (leading.most_common(1)[0][0],)]
                if leading
                else []
            )
        shape = next((each for each in found if len(each) > 1), ())
        modules = self.inventory.modules.values()
        time_first = any(vars(each.module).get("batch_first") is False for each in modules)
        return (shape[1], shape[0], *shape[2:]) if time_first and len(shape) == 3 else shape

    @property
    def batch_size(self) -> int | None:
        return self.input[0] if self.input else None

    def setting(self, name: str) -> Any:
        """An option of the Trainer, read without running its code."""
        own = self.inventory.reader.variables(self.trainer)
        return own.get(name, self.inventory.reader.variables(own.get("args")).get(name))

    def _arriving(self) -> int:
        """The parameters of a model that is being built or moved, beyond those that were found in this memory."""
        if not self.calls.builds_model:
            return 0
        elsewhere = self.inventory.on("host") if self.memory.is_device else []
        to_move = sum(each.size for each in elsewhere if each.kind == tree.PARAMETERS and not is_idle(each))
        return self.gone + max(self.figures.asked, to_move)


def is_idle(held: Held) -> bool:
    return bool(held.trail.root.tag.idle)
