"""The shapes of the batches that fitted, so that one which does not can be set beside them."""

from __future__ import annotations

import contextlib
import math
import re
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from leakcb.heap import tensors, vocabulary
from leakcb.heap.objects import Kind, Reader, is_a
from leakcb.heap.tree import Path
from leakcb.oom.calls import is_trainers, is_users, own_variables
from leakcb.oom.shapes import Shape
from leakcb.support import frames, torch_private
from leakcb.support.frames import Call

# Shapes are noted at each of the first steps, and then at steps that lie ever further apart: 100 times in a million.
_SPACING = 1.125
_KEPT_SHAPES = 32
_MOST_VARIABLES = 256
_MOST_NAMED = 3
# An object with more fields than this, or a tensor that lies deeper, is taken for no batch.
_MOST_FIELDS = 12
_MAX_DEPTH = 2
# A batch is outsized from this many times the usual one, if it is also this many times the largest that was seen.
_TIMES_USUAL = 1.75
_TIMES_LARGEST = 1.25
# The fields of a graph library's batch lie behind up to this many private attributes.
_MOST_PRIVATE = 2
# Hugging Face's Trainer keeps the batches of one update in this list, of which only one is running.
_QUEUED = "batch_samples"


class Outsized(NamedTuple):
    """A variable that is far larger than it was in earlier steps."""

    name: str
    shape: Shape
    usual: Shape
    largest: Shape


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
                    self._shapes.setdefault(key, deque(maxlen=_KEPT_SHAPES)).append(shape)

    def compare(self, calls: Iterable[Call]) -> tuple[list[Outsized], bool]:
        """The fields of the batch that have grown, the most telling first, and whether there was a batch to compare."""
        grown = []
        has_compared = False
        for key, shape in _variables(calls):
            earlier = sorted((each for each in self._shapes.get(key, ()) if len(each) == len(shape)), key=math.prod)
            if not earlier:
                continue
            has_compared |= len(shape) > 1
            usual, largest = earlier[len(earlier) // 2], earlier[-1]
            if math.prod(shape) >= max(_TIMES_USUAL * math.prod(usual), _TIMES_LARGEST * math.prod(largest)):
                name = "".join(map(vocabulary.public, key[2]))
                grown.append(Outsized(name, shape, usual, largest))
        if not grown:
            return [], has_compared
        # Inputs come before what is computed from them, and a label of one dimension says least.
        first = min(grown, key=lambda each: (len(each.shape) < 2, _root(each.name) == _QUEUED))
        by_shape = {first.shape: first}
        for each in grown:
            if _root(each.name) == _root(first.name):
                by_shape.setdefault(each.shape, each)
        return list(by_shape.values())[:_MOST_NAMED], has_compared


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _variables(calls: Iterable[Call]) -> Iterator[tuple[tuple[str, str, Path], Shape]]:
    """The shape of each tensor in the variables of the user's and the Trainer's calls, by file, function and path."""
    reader = Reader()
    for call in calls:
        if not is_users(call) and not is_trainers(call):
            continue
        for name, value in own_variables(call):
            if type(name) is str and name != "self" and not name.startswith("__"):
                for path, shape in _shapes((name,), value, reader, 0):
                    yield (call.code.co_filename, call.code.co_name, path), shape


def _shapes(path: Path, value: Any, reader: Reader, depth: int, private: int = 0) -> Iterator[tuple[Path, Shape]]:
    if is_a(value, torch.Tensor):
        if not is_a(value, torch.nn.Parameter) and (shape := tensors.layout(value)[0]):
            yield path, shape
    elif depth >= _MAX_DEPTH or is_a(value, (str, int, float, type, torch.nn.Module)):
        return
    elif is_a(value, (list, tuple, dict)):
        for label, inner in _items(value):
            yield from _shapes((*path, label), inner, reader, depth + 1, private)
    elif is_a(value, UserDict):  # A tokenizer's output is one.
        yield from _shapes(path, reader.variables(value).get("data"), reader, depth)
    elif reader.layout(value).kind is Kind.INSTANCE:  # A dataclass, or a graph library's batch.
        for name, inner in _attributes(value, reader):
            if not name.startswith("_"):
                yield from _shapes((*path, vocabulary.public(f".{name}", [value])), inner, reader, depth + 1, private)
            elif private < _MOST_PRIVATE and not is_a(inner, torch.Tensor):
                yield from _shapes(path, inner, reader, depth, private + 1)


def _items(container: Any) -> list[tuple[str, Any]]:
    """The methods of the built-in class are used, so that none of a subclass runs."""
    base: Any = next(each for each in (dict, list, tuple) if is_a(container, each))
    if base.__len__(container) > _MOST_FIELDS:
        return []
    if base is dict:
        items = list(dict.items(container))
        return [(vocabulary.key_label(key), inner) for key, inner in items if type(key) in (str, int)]
    return [(f"[{index}]", inner) for index, inner in enumerate(base.__iter__(container))]


def _attributes(value: object, reader: Reader) -> list[tuple[str, Any]]:
    own = reader.variables(value)
    slots = reader.layout(value).slots
    if dict.__len__(own) + len(slots) > _MOST_FIELDS:
        return []
    found = [(name, inner) for name, inner in list(dict.items(own)) if type(name) is str]
    for name, slot in slots:
        with contextlib.suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found
