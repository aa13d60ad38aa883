"""The shapes of the batches that fitted, so that one which does not can be set beside them."""

from __future__ import annotations

import contextlib
import math
import re
import statistics
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from leakcb.heap import tensors, vocabulary
from leakcb.heap.objects import Kind, Reader, is_a
from leakcb.heap.tree import Path
from leakcb.oom.calls import is_trainers, is_users
from leakcb.support import frames, torch_private
from leakcb.support.frames import Call

Shape = tuple[int, ...]
# Shapes are noted at each of the first steps, and then at steps that lie ever further apart: 100 times in a million.
_SPACING = 1.125
_KEPT, _MOST_VARIABLES, _MOST_FIELDS, _MAX_DEPTH = 32, 256, 12, 2
# A batch is outsized from this many times the usual one, if it is also this many times the largest that was seen.
_TIMES_USUAL, _TIMES_LARGEST = 1.75, 1.25
# An object may keep its fields in a private store, and that its own in a private dict.
_MOST_PRIVATE = 2
# Hugging Face's Trainer keeps the batches of one update in this list, of which only one is running.
_QUEUED = "batch_samples"


class Outsized(NamedTuple):
    """A variable that is far larger than it was in earlier steps."""

    name: str
    shape: Shape
    usual: Shape
    largest: Shape
    beside: tuple[Outsized, ...] = ()
    """The other fields of the same batch that are far larger too, each with a shape of its own."""


class BatchShapes:
    """Holds names and numbers only."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[str, str, Path], deque[Shape]] = {}
        self._due: dict[str, float] = {}
        self._first: dict[str, int] = {}

    def is_due(self, step: int, phase: str) -> bool:
        return step >= self._due.get(phase, 0)

    def note(self, step: int, phase: str) -> None:
        """Call at the end of a step, while the loop's variables still have its batch."""
        first = self._first.setdefault(phase, step - 1)
        self._due[phase] = first + (step - first) * _SPACING
        with torch_private.no_torch_function():
            for key, shape in _variables(frames.running_calls()):
                if key in self._shapes or len(self._shapes) < _MOST_VARIABLES:
                    self._shapes.setdefault(key, deque(maxlen=_KEPT)).append(shape)

    def compare(self, calls: Iterable[Call]) -> tuple[Outsized | None, bool]:
        """The variable that has grown, if any, and whether there was a batch to compare."""
        found, compared = [], False
        for key, shape in _variables(calls):
            earlier = sorted((each for each in self._shapes.get(key, ()) if len(each) == len(shape)), key=math.prod)
            if not earlier:
                continue
            compared |= len(shape) > 1
            usual, size = statistics.median_high(map(math.prod, earlier)), math.prod(shape)
            if size >= _TIMES_USUAL * usual and size >= _TIMES_LARGEST * math.prod(earlier[-1]):
                name = "".join(map(vocabulary.public, key[2]))
                found.append(Outsized(name, shape, earlier[len(earlier) // 2], earlier[-1]))
        # Inputs come before what is computed from them, and a label of one dimension says least.
        first = min(found, key=lambda each: (len(each.shape) < 2, _root(each.name) == _QUEUED), default=None)
        if first is None:
            return None, compared
        fields = {each.shape: each for each in reversed(found) if _root(each.name) == _root(first.name)}
        beside = [each for each in reversed(fields.values()) if each.shape != first.shape]
        return first._replace(beside=tuple(beside[:2])), compared


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _variables(calls: Iterable[Call]) -> Iterator[tuple[tuple[str, str, Path], Shape]]:
    reader = Reader()
    for call in calls:
        if is_users(call) or is_trainers(call):
            at_top = call.code.co_name == "<module>"
            for name, value in list(call.namespace.items()) if at_top else call.variables:
                if type(name) is str and name != "self" and not name.startswith("__"):
                    for path, shape in _shapes((name,), value, reader, 0):
                        yield (call.code.co_filename, call.code.co_name, path), shape


def _shapes(path: Path, value: Any, reader: Reader, depth: int, private: int = 0) -> Iterator[tuple[Path, Shape]]:
    if is_a(value, torch.Tensor):
        if not is_a(value, torch.nn.Parameter) and (shape := tensors.layout(value)[0]):
            yield path, shape
        return
    if depth >= _MAX_DEPTH or is_a(value, (str, int, float, type, torch.nn.Module)):
        return
    fields: list[tuple[Any, Any]] = []
    if is_a(value, (list, tuple)):
        base: Any = list if is_a(value, list) else tuple
        fields = list(enumerate(base.__getitem__(value, slice(_MOST_FIELDS + 1))))
    elif is_a(value, dict):
        fields = list(dict.items(value)) if dict.__len__(value) <= _MOST_FIELDS else []
    elif is_a(value, UserDict):  # A tokenizer's output is one.
        yield from _shapes(path, reader.variables(value).get("data"), reader, depth)
    elif reader.shape(value).kind is Kind.INSTANCE:  # A dataclass, or a graph library's batch.
        for name, inner in _attributes(value, reader):
            if not name.startswith("_"):
                yield from _shapes((*path, vocabulary.public(f".{name}", [value])), inner, reader, depth + 1, private)
            elif private < _MOST_PRIVATE and not is_a(inner, torch.Tensor):
                yield from _shapes(path, inner, reader, depth, private + 1)
    for key, inner in fields if len(fields) <= _MOST_FIELDS else ():
        if type(key) in (str, int):
            label = vocabulary.key_label(key) if is_a(value, dict) else f"[{key}]"
            yield from _shapes((*path, label), inner, reader, depth + 1, private)


def _attributes(value: object, reader: Reader) -> list[tuple[str, Any]]:
    """An object with many is no batch, and gives none."""
    own, slots = reader.variables(value), reader.shape(value).slots
    if dict.__len__(own) + len(slots) > _MOST_FIELDS:
        return []
    found = [(name, inner) for name, inner in list(dict.items(own)) if type(name) is str]
    for name, slot in slots:
        with contextlib.suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found
