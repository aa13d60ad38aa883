"""The one way through the heap: what an object refers to, where a search stops, and how much it may cost.

The walk, `why_alive` and the searches of libraries and garbage differ only in their order and in what they note.
"""

from __future__ import annotations

import gc
import math
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from leakcb.heap import objects, tensors, tree, vocabulary
from leakcb.heap.objects import ClassLayout, Edge, Kind, Reader, is_a, of_class
from leakcb.support import pause, user_code

MAX_NAMED_ELEMENTS = 8
"""A container with more elements than this is taken for a collection of like things, not for a record."""
_MAX_NAMED_KEYS = 24
_MAX_KEY_CHARS = 40
# Beyond these sizes, an object's attributes or a module's children are treated as one container, which can be sampled.
_MAX_ATTRIBUTES, _MAX_CHILDREN = 512, 128
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
# These bound the lists that have to be built for an array of objects and for the backlog of `itertools.tee`.
_MAX_ARRAY_OBJECTS, _MAX_BACKLOG = 100_000, 1_000_000
_TEE_BLOCK_LENGTH = 57


class Traversal:
    """The state of one pass over the heap. `effort` is the number of objects that it may still visit."""

    follows_array_bases = True
    """Whether a NumPy view has an edge to the array that owns its memory."""

    def __init__(self, effort: int = sys.maxsize, seconds: float = math.inf) -> None:
        self.reader = Reader()
        self.effort, self.deadline = effort, time.thread_time() + seconds
        self.cut_short = False
        self._namespaces = user_code.loaded_modules()[0]
        # Modules' globals lead everywhere, so they count as visited from the start.
        self.visited: dict[int, tuple[Any, Any]] = dict.fromkeys(self._namespaces, (None, None))
        """By id: the object, which is kept so that its id cannot be reused, and the caller's note on it."""

    def reached(self, obj: object) -> bool:
        return id(obj) in self.visited

    def within_limits(self, queued: int = 0, extra_seconds: float = 0.0) -> bool:
        return self.effort > queued and time.thread_time() <= min(self.deadline + extra_seconds, pause.deadline())

    def edges(self, obj: Any, shape: ClassLayout) -> list[Edge]:
        """All that `obj` refers to, except the elements of a container."""
        edges = self.attributes(obj, shape)
        if shape.kind is Kind.TENSOR:
            edges += tensors.hidden_edges(obj)
        elif shape.kind is Kind.ARRAY:
            owner = tensors.array_owner(obj)
            if owner is not obj and (self.follows_array_bases or not is_a(owner, np.ndarray)):
                edges.append(("", owner))
            if (plain := np.ndarray.view(obj, np.ndarray)).dtype.kind == "O":
                edges.append(("", plain.flat[:_MAX_ARRAY_OBJECTS].tolist()))
        return edges

    def attributes(self, obj: Any, shape: ClassLayout) -> list[Edge]:
        """The edges that Python itself knows of: attributes, slots, closures, and the fields of a class in C."""
        kind = shape.kind
        if kind is Kind.CLASS:
            bases = [("", base) for base in of_class(obj, "__bases__")]
            return _named(list(of_class(obj, "__dict__").items())) + bases if tree.is_users(obj) else []
        edges: list[Edge] = []
        variables = self.reader.variables(obj) if shape.dict_slot else {}
        if dict.__len__(variables) > _MAX_ATTRIBUTES:
            edges.append(("", variables))
        elif variables:
            edges = _named(list(dict.items(variables)))
        if shape.module:
            edges = _unfold_module(edges)
        for name, slot in shape.slots:
            try:
                edges.append((f".{name}", slot.__get__(obj)))
            except AttributeError:
                continue
        if kind is Kind.FUNCTION:
            edges += _function_edges(obj)
        elif kind is Kind.GENERATOR:
            edges += [(f".<locals>.{name}", value) for name, value in objects.generator_locals(obj)]
        if shape.cls is objects.TEE:
            edges.append(("", _backlog(obj)))
        elif shape.native:
            named = {id(value) for _, value in edges} | {id(variables), id(shape.cls)}
            unnamed = [each for each in gc.get_referents(obj) if id(each) not in named]
            edges += [("", unnamed)] if len(unnamed) > MAX_NAMED_ELEMENTS else [("", each) for each in unnamed]
        return edges

    def leads_to(self, starts: Iterable[Any], goal: object, most: int, through: Callable[[Any], bool]) -> bool:
        """Whether references that the garbage collector sees lead to `goal`, over at most `most` objects."""
        queue, passed = deque(starts), set[int]()
        while queue and len(passed) < most:
            if (each := queue.popleft()) is goal:
                return True
            if id(each) not in passed and id(each) not in self._namespaces and through(each):
                passed.add(id(each))
                queue += gc.get_referents(each)
        return False


def is_boundary(obj: object, shape: ClassLayout) -> bool:
    """Whether every traversal stops here: at a module, at a library's class, or at one of leakcb's own objects."""
    return shape.kind is Kind.STOP or (shape.kind is Kind.CLASS and not tree.is_users(obj))


def grouped_elements(container: Any, shape: ClassLayout, size: int) -> list[Edge] | None:
    """A small container's edges, where only a record's fields get labels of their own. None if it must be sampled."""
    fields = _fields(shape, size)
    if size > (_MAX_NAMED_KEYS if shape.container is dict or fields else MAX_NAMED_ELEMENTS):
        return None
    pairs = objects.elements(container, shape, _MAX_NAMED_KEYS)
    if fields:
        return [(f".{fields[index]}", value) for index, value in pairs]
    if shape.container is dict and not all(_is_name(key) for key, _ in pairs):
        return None
    labelled = shape.container is dict or shape.container is tuple
    return [(_label(key, shape) if labelled else tree.EVERY, value) for key, value in pairs]


def indexed_elements(container: Any, shape: ClassLayout, most: int) -> Iterator[Edge]:
    """About `most` of a container's edges, each labelled with its index or key if the user could type that."""
    fields = _fields(shape, objects.length(container, shape))
    for key, value in objects.elements(container, shape, most):
        if fields:
            yield f".{fields[key]}", value
        elif (type(key) is int or _is_name(key)) and shape.container not in (set, frozenset):
            yield _label(key, shape), value
        else:
            yield from ((tree.EVERY, value), (".<key>", key))


def _fields(shape: ClassLayout, size: int) -> tuple[str, ...]:
    """The names of a named tuple's elements, also those of one written in C, such as `torch.max` returns."""
    if shape.container is not tuple or shape.cls is tuple:
        return ()
    tables = (of_class(cls, "__dict__") for cls in of_class(shape.cls, "__mro__"))
    names = next((table["__match_args__"] for table in tables if "__match_args__" in table), None)
    return names if type(names) is tuple and len(names) == size and all(map(_is_name, names)) else ()


def members(container: Any, shape: ClassLayout, ids: set[int]) -> list[Edge]:
    """The elements with these ids, wherever they are in the container. Each gets a label other than `[*]`."""
    return [
        (_label(key, shape) if type(key) is int or _is_name(key) else f"[<{tree.class_name(key)}>]", value)
        for key, value in objects.elements_among(container, shape, ids)
    ]


def _label(key: str | int, shape: ClassLayout) -> str:
    """A position is no data, but a key may be."""
    return f"[{key}]" if shape.container in (list, tuple, deque) else vocabulary.key_label(key)


def _is_name(key: object) -> bool:
    return type(key) is str and len(key) <= _MAX_KEY_CHARS


def _named(items: list[tuple[Any, Any]]) -> list[Edge]:
    return [(f".{name}" if type(name) is str else "", value) for name, value in items]


def _unfold_module(edges: list[Edge]) -> list[Edge]:
    """Label `model._modules['head']` as `model.head`, which is what the user writes."""
    unfolded: list[Edge] = []
    for label, value in edges:
        if label[1:] not in _MODULE_TABLES or not issubclass(type(value), dict):
            unfolded.append((label, value))
        elif dict.__len__(value) > _MAX_CHILDREN:
            unfolded.append(("", value))
        else:
            named = _named(list(dict.items(value)))
            vocabulary.add_module_names(name[1:] for name, _ in named)
            unfolded += [(_child_label(name[1:]), each) for name, each in named]
    return unfolded


def _child_label(name: str) -> str:
    """A `ModuleList` is indexed by number, and a `ModuleDict` may have keys that cannot follow a dot."""
    return f".{name}" if name.isidentifier() else f"[{name}]" if name.isdigit() else name and f"[{name!r}]"


def _function_edges(function: types.FunctionType) -> list[Edge]:
    vocabulary.learn_function(function)
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount][-len(defaults) :]
    pairs = [*zip(names, defaults, strict=False), *(function.__kwdefaults__ or {}).items()]
    edges = [(f".<default>.{name}", value) for name, value in pairs]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        edges += [(f".<closure>.{name}", value) for value in gc.get_referents(cell)]
    return edges


def _backlog(tee: Any) -> list[Any]:
    """What `itertools.tee` keeps for an iterator that lags, beyond the one block that it always keeps."""
    items: list[Any] = []
    block = gc.get_referents(tee)[-1]
    while len(items) < _MAX_BACKLOG and type((referents := gc.get_referents(block))[-1]) is type(block):
        *values, block = referents
        # Before its items, a block lists the source iterator and, from Python 3.12, its own type.
        items += values[-_TEE_BLOCK_LENGTH:]
    return items
