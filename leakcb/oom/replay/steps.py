"""Finds, in the calls that an error has passed through, what to run in order to repeat the whole step."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from leakcb.heap import tensors, tree
from leakcb.heap.objects import Kind, Reader, is_a
from leakcb.oom.calls import LIGHTNING, TRANSFORMERS, Calls, module_of
from leakcb.oom.replay import statements
from leakcb.oom.replay.copies import INERT, Copier
from leakcb.oom.replay.trace import CannotReplay
from leakcb.oom.shapes import Shape

_MAX_DEPTH = 4
_MOST_FIELDS = 64
_SEARCH_SECONDS = 1.0
# Sorting and filtering the next token's scores holds about this many copies of them.
_SCORES_OF_SAMPLING = 6


@dataclass
class Replayable:
    """`prepare` makes the copies, and gives the function that runs the step on them."""

    prepare: Callable[[Copier], Callable[[], object]]
    """That function returns what the loop keeps of a step until the next one."""
    given: object
    """What the step is given, among which is its batch."""
    keeps_gradients: bool = False
    """Whether the gradients of the step before are still there in the forward pass."""
    beside: object = None
    """The loop's other variables, which the step leaves as they are."""
    usual: Shape = ()
    """The shape of a typical sample, where the data set had to be searched for the one that failed."""

    def __post_init__(self) -> None:
        found = _tensors_in(self.given, Reader(), _MAX_DEPTH)
        self.batch = {id(each): each for each in found if not tensors.has_graph(each)}
        self.untouched = [
            each for each in _tensors_in(self.beside, Reader(), _MAX_DEPTH) if not tensors.has_graph(each)
        ]
        self.shapes = {number: tensors.layout(each)[0] for number, each in self.batch.items()}

    @property
    def input(self) -> Shape:
        """The first shape with the first dimension that most have."""
        shapes = [each for each in self.shapes.values() if len(each) > 1]
        counts = Counter(each[:1] for each in self.shapes.values())
        return max(shapes, key=lambda each: counts[each[:1]], default=())


def find(calls: Calls, *, finder_gave_up: bool) -> Replayable:
    if finder_gave_up:
        return _of_longest_sample(calls.trainer)
    if calls.generation:
        return _of_generation(calls)
    step = {TRANSFORMERS: _of_hugging_face, LIGHTNING: _of_lightning}.get(calls.framework)
    if step and (found := step(calls)):
        return found
    block = statements.of_step(calls)
    return Replayable(block.prepare, block.inputs, block.keeps_gradients, block.beside)


def _on_copies(run: Callable[..., object], *originals: object) -> Callable[[Copier], Callable[[], object]]:
    return lambda copier: functools.partial(run, *copier.copy(originals))


def _innermost(calls: Calls, module: str, *names: str) -> dict[str, Any]:
    """The variables of the innermost call in a module with this ending that has all of these."""
    found = (dict(call.variables) for call in reversed(calls.all) if module_of(call).endswith(module))
    return next((each for each in found if all(name in each for name in names)), {})


def _of_hugging_face(calls: Calls) -> Replayable | None:
    if calls.in_evaluation:
        own = _innermost(calls, "transformers.trainer", "inputs", "prediction_loss_only", "dataloader")
        names = ["model", "inputs", "prediction_loss_only", "ignore_keys"]
    else:
        own = _innermost(calls, "transformers.trainer", "inputs", "batch_samples")
        names = ["model", "inputs", "num_items_in_batch"]
    method = "prediction_step" if calls.in_evaluation else "training_step"
    if not own or not (calls.passes("", method) or calls.in_optimizer):
        return None

    def run(trainer: Any, *arguments: object) -> object:
        return getattr(trainer, method)(*arguments)

    return Replayable(_on_copies(run, calls.trainer, *(own[name] for name in names)), own["inputs"])


def _of_longest_sample(trainer: Any) -> Replayable:
    """The finder keeps none of its errors, and its last try was with a batch of one."""
    samples = vars(trainer).get("train_dataset") if trainer else None
    if samples is None or not (type(samples) is list or type(samples).__module__.startswith("datasets.arrow")):
        raise CannotReplay("the batch that failed is gone")
    deadline = time.process_time() + _SEARCH_SECONDS
    lengths: list[int] = []
    for sample in samples:
        lengths.append(len(sample["input_ids"]))
        if time.process_time() > deadline:
            break
    longest = samples[lengths.index(max(lengths))]
    fields = {name: longest[name] for name in longest if name in ("input_ids", "attention_mask", "labels")}
    batch = {name: torch.as_tensor(value)[None] for name, value in fields.items()}
    batch.setdefault("labels", batch["input_ids"])

    def run(copy: Any, inputs: object) -> object:
        return copy.training_step(copy.model_wrapped, inputs)

    return Replayable(_on_copies(run, trainer, batch), batch, usual=(1, sorted(lengths)[len(lengths) // 2]))


def _of_lightning(calls: Calls) -> Replayable | None:
    trains = not calls.in_evaluation
    if trains:
        own = _innermost(calls, "loops.training_epoch_loop", "data_fetcher", "kwargs")
        method, arguments = "training_step", list(own.get("kwargs", {}).values())
    else:
        own = _innermost(calls, "trainer.call", "hook_name", "args")
        method, arguments = own.get("hook_name", ""), own.get("args", ())
    in_step = calls.passes("", method) or calls.in_backward or calls.in_optimizer
    if not own or not method.endswith("_step") or not in_step:
        return None

    def run(trainer: Any, given: Any) -> None:
        model = trainer.lightning_module
        vars(model).update(log=INERT, log_dict=INERT, print=INERT)
        with trainer.precision_plugin.train_step_context(), torch.set_grad_enabled(trains):
            result = getattr(model, method)(*given)
        if trains and model.automatic_optimization:
            (result["loss"] if isinstance(result, dict) else result).backward()

    return Replayable(_on_copies(run, calls.trainer, arguments), arguments, keeps_gradients=trains)


def _of_generation(calls: Calls) -> Replayable:
    """The pass over the prompts, and then the cache of keys and values as it is at the last token."""
    own = calls.generation
    prompts = own.get("input_ids")
    options = own["model_kwargs"]
    if prompts is None or own["inputs_tensor"].dim() != 2 or "encoder_outputs" in options or "pixel_values" in options:
        raise CannotReplay("only generation from text by a decoder can be repeated")
    longest = own["generation_config"].max_length
    options = {name: options[name] for name in ("logits_to_keep", "use_cache") if name in options}

    def run(model: Any, tokens: torch.Tensor) -> None:
        with torch.no_grad():
            output = model(input_ids=tokens, **options)
            scores = output.logits[:, -1].float().repeat(_SCORES_OF_SAMPLING, 1)
            for layer in (layer for each in output.values() for layer in getattr(each, "layers", ())):
                for name in ("keys", "values"):
                    rows, heads, _, width = getattr(layer, name).shape
                    setattr(layer, name, getattr(layer, name).new_empty(rows, heads, longest, width))
        del scores

    return Replayable(_on_copies(run, own["self"], prompts), prompts)


def _tensors_in(value: Any, reader: Reader, depth: int) -> Iterator[torch.Tensor]:
    layout = reader.layout(value)
    if layout.kind is Kind.TENSOR and not is_a(value, torch.nn.Parameter):
        yield value
    elif depth and layout.kind in (Kind.CONTAINER, Kind.INSTANCE) and not (layout.module or layout.optimizer):
        if layout.container is None:
            inner = list(reader.variables(value).values())
        else:
            inner = list((dict.values if layout.container is dict else layout.container.__iter__)(value))
        if (depth == _MAX_DEPTH or len(inner) <= _MOST_FIELDS) and "Loader" not in tree.class_name(value):
            for each in inner:
                yield from _tensors_in(each, reader, depth - 1)
