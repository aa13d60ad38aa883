"""Looks inside objects without running their code: no property, `__getattr__`, `__len__`, `__hash__` or `__repr__`.

Everything is read through the C-level slots of the built-in base type, in calls that hold the GIL throughout, so
another thread cannot change a container halfway.
"""

from __future__ import annotations

import array
import builtins
import enum
import functools
import gc
import io
import itertools
import math
import mmap
import socket
import struct
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from leakcb.support import frames, user_code

Edge = tuple[str, Any]
"""A label such as `.name`, and the object. An empty label is a reference that has no name."""


class Kind(enum.Enum):
    ATOM = enum.auto()
    BUFFER = enum.auto()
    STOP = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    CONTAINER = enum.auto()
    FUNCTION = enum.auto()
    GENERATOR = enum.auto()
    CLASS = enum.auto()
    INSTANCE = enum.auto()


LRU_CACHE: Any = type(functools.lru_cache(len))
TEE: type = type(itertools.tee(())[0])
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_KINDS: tuple[tuple[Any, Kind], ...] = (
    ((type(None), int, float, complex, np.generic, range, torch.dtype, torch.device), Kind.ATOM),
    ((str, bytes, bytearray, array.array), Kind.BUFFER),
    ((types.ModuleType, types.CodeType, enum.Enum), Kind.STOP),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (_CONTAINERS, Kind.CONTAINER),
    (types.FunctionType, Kind.FUNCTION),
    (types.GeneratorType, Kind.GENERATOR),
    (type, Kind.CLASS),
)
# Their objects lead everywhere and hold nothing of a run's.
_UNWALKED = ("leakcb.", "IPython.", "ipykernel.", "_pytest.", "pluggy.", "typing", "importlib", "_frozen_importlib")
_HANDLES = (io.FileIO, socket.socket, mmap.mmap, threading.Thread)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_SLOT_TYPES = (types.GetSetDescriptorType, types.MemberDescriptorType)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_POINTER = struct.calcsize("P")


def of_class(cls: type, name: str) -> Any:
    """An attribute of a class, past any metaclass."""
    return type.__dict__[name].__get__(cls)


def is_a(obj: object, classes: Any) -> bool:
    """`isinstance` asks the object for its `__class__`, and an abstract base class runs hooks."""
    mro = of_class(type(obj), "__mro__")
    return any(base is cls for cls in (classes if type(classes) is tuple else (classes,)) for base in mro)


@dataclass(slots=True)
class Shape:
    """How to read the instances of one class."""

    cls: type
    kind: Kind
    container: Any
    dict_slot: Any
    slots: list[tuple[str, Any]]
    sizeof: Any
    user: bool
    native: bool
    """It has fields in C, which only the garbage collector can list."""
    foreign: bool
    """It comes from an extension module, and may have memory that nothing here can measure."""
    module: bool
    handle: bool


class Reader:
    """Caches a `Shape` by class; make one for each walk, since it keeps those classes alive."""

    def __init__(self) -> None:
        self.shapes: dict[int, Shape] = {}

    def shape(self, obj: object) -> Shape:
        return self.shapes.get(id(type(obj))) or self.shapes.setdefault(id(type(obj)), _shape(type(obj)))

    def variables(self, obj: object) -> dict[Any, Any]:
        slot = self.shape(obj).dict_slot
        try:
            found = slot.__get__(obj) if slot else None
        except Exception:  # a proxy in C whose target is gone
            return {}
        return found if issubclass(type(found), dict) else {}  # type: ignore[return-value]

    def edges(self, obj: Any, shape: Shape) -> list[Edge]:
        """All that `obj` refers to, except the elements of a container."""
        kind = shape.kind
        if kind is Kind.CLASS:
            if not user_code.is_user_module(of_class(obj, "__dict__").get("__module__")):
                return []
            bases = [("", base) for base in of_class(obj, "__bases__")]
            return _attributes(list(of_class(obj, "__dict__").items())) + bases
        edges: list[Edge] = []
        variables = self.variables(obj) if shape.dict_slot else {}
        if dict.__len__(variables) > 512:
            edges.append(("", variables))
        elif variables:
            edges = _attributes(list(dict.items(variables)))
        if shape.module:
            edges = self._unfold_module(edges)
        for name, slot in shape.slots:
            try:
                edges.append((f".{name}", slot.__get__(obj)))
            except AttributeError:
                continue
        if kind is Kind.FUNCTION:
            edges += _function_edges(obj)
        elif kind is Kind.GENERATOR:
            edges += [(f".<locals>.{name}", value) for name, value in generator_locals(obj)]
        if shape.cls is TEE:
            edges.append(("", _backlog(obj)))
        elif shape.native:
            named = {id(value) for _, value in edges} | {id(variables), id(shape.cls)}
            unnamed = [each for each in gc.get_referents(obj) if id(each) not in named]
            edges += [("", unnamed)] if len(unnamed) > 8 else [("", each) for each in unnamed]
        return edges

    @staticmethod
    def _unfold_module(edges: list[Edge]) -> list[Edge]:
        """`model._modules['head']` is `model.head` to the user."""
        unfolded: list[Edge] = []
        for label, value in edges:
            if label[1:] not in _MODULE_TABLES or not issubclass(type(value), dict):
                unfolded.append((label, value))
            elif dict.__len__(value) > 128:
                unfolded.append(("", value))
            else:
                named = _attributes(list(dict.items(value)))
                unfolded += [(f"[{name[1:]}]" if name[1:].isdigit() else name, each) for name, each in named]
        return unfolded


def generator_locals(generator: Any) -> list[tuple[str, Any]]:
    return frames.generator_variables(generator)


def length(obj: Any, shape: Shape) -> int:
    return int(shape.container.__len__(obj))


def cached_entries(cache: Any) -> int:
    return int(LRU_CACHE.cache_info(cache).currsize)


def elements(obj: Any, shape: Shape, most: int) -> list[tuple[Any, Any]]:
    """About `most` (key or index, value) pairs, spread evenly."""
    base = shape.container
    # No multiple of 2, 3 or 5, so that it does not fall in step with groups of elements, such as an lru_cache's threes.
    even = max(1, -(-length(obj, shape) // most))
    stride = next(even + shift for shift in (0, 1, -1, 2, -2, 3) if math.gcd(even + shift, 30) == 1)
    if base is dict:
        return list(itertools.islice(dict.items(obj), 0, None, stride))
    if base in (list, tuple):
        values: Iterable[Any] = base.__getitem__(obj, slice(None, None, stride))
    else:
        values = list(itertools.islice(base.__iter__(obj), 0, None, stride))
    return list(zip(itertools.count(0, stride), values, strict=False))


def own_size(obj: Any, shape: Shape) -> int:
    try:
        return int(shape.sizeof(obj)) + 2 * _POINTER
    except Exception:
        return 4 * _POINTER


def _backlog(tee: Any) -> list[Any]:
    """What `itertools.tee` keeps for an iterator that lags, beyond the one block that it always keeps."""
    items: list[Any] = []
    block = gc.get_referents(tee)[-1]
    while len(items) < 1_000_000 and type((referents := gc.get_referents(block))[-1]) is type(block):
        *values, block = referents
        items += values[-57:]  # a block's length; before them come the source and, from 3.12, the type
    return items


def _attributes(items: list[tuple[Any, Any]]) -> list[Edge]:
    return [(f".{name}" if type(name) is str else "", value) for name, value in items]


def _function_edges(function: types.FunctionType) -> list[Edge]:
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount][-len(defaults) :]
    pairs = [*zip(names, defaults, strict=False), *(function.__kwdefaults__ or {}).items()]
    edges = [(f".<default>.{name}", value) for name, value in pairs]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        edges += [(f".<closure>.{name}", value) for value in gc.get_referents(cell)]
    return edges


def _is_stock(cls: type) -> bool:
    package = str(of_class(cls, "__module__")).partition(".")[0]
    if package == "builtins":  # also what an extension's class says when it names no module
        return any(cls is known for module in (builtins, types) for known in vars(module).values()) or "_" in of_class(
            cls, "__name__"
        )
    return package in sys.stdlib_module_names or package in ("torch", "numpy")


def _shape(cls: type) -> Shape:
    mro = of_class(cls, "__mro__")
    tables = [of_class(base, "__dict__") for base in mro]
    bases = set(map(id, mro))

    def derives(classes: Any) -> bool:
        return any(id(each) in bases for each in (classes if type(classes) is tuple else (classes,)))

    def first(name: str, accepted: tuple[type, ...]) -> Any:
        return next((table[name] for table in tables if issubclass(type(table.get(name)), accepted)), None)

    home = tables[0].get("__module__")
    user = user_code.is_user_module(home)
    kind = next((kind for classes, kind in _KINDS if derives(classes)), Kind.INSTANCE)
    if type(home) is str and home.startswith(_UNWALKED) and not user:
        kind = Kind.STOP
    slots = [
        (name, slot)
        for table in tables
        if "__slots__" in table
        for name, slot in list(table.items())
        if type(slot) is types.MemberDescriptorType
    ]
    flags = [of_class(base, "__flags__") for base in mro[:-1]]
    in_c = any(flag & _IMMUTABLE_TYPE or not flag & _HEAP_TYPE for flag in flags)
    in_c = in_c or any(table.get("__module__") == "pybind11_builtins" for table in tables if "__new__" in table)
    return Shape(
        cls=cls,
        kind=kind,
        container=next((base for base in _CONTAINERS if derives(base)), None),
        dict_slot=first("__dict__", _SLOT_TYPES) if kind is not Kind.CLASS else None,
        slots=slots,
        sizeof=first("__sizeof__", (types.MethodDescriptorType,)),
        user=user,
        native=kind is Kind.GENERATOR or (kind is Kind.INSTANCE and in_c),
        foreign=in_c and kind is Kind.INSTANCE and not _is_stock(cls),
        module=derives(torch.nn.Module),
        handle=derives(_HANDLES),
    )
