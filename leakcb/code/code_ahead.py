"""What the user's running code can still call, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from leakcb.code.bytecode.branches import successors
from leakcb.support import frames, user_code

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_MOST_ANSWERS = 64
_CLASS_TABLE = type.__dict__["__dict__"]

_Use = tuple[str, str]
"""A name, after the variable whose attribute it is, if there is one."""
_Code = tuple[types.CodeType, dict[str, Any]]


class Ahead(NamedTuple):
    """Names that are used directly or through the user's functions. What is in a module also has its dotted name."""

    repeated: set[str]
    """In the loops that are running."""
    later: set[str]
    """Anywhere from here on."""


_answers: dict[tuple[Any, ...], Ahead] = {}


def ahead(thread: int | None = None) -> Ahead:
    """For a thread, by default the current one. Code that only an error leads to is left out."""
    running = frames.running_code(thread)
    uses = [(_uses_from(code, offset), space) for code, offset, space in running]
    # Everywhere in one loop the answer is the same, so the user's functions need not be listed at each call.
    key = (len(sys.modules), *(both for both, _ in uses))
    if key in _answers:
        return _answers[key]
    if len(_answers) >= _MOST_ANSWERS:
        _answers.clear()
    functions: dict[str, list[_Code]] = defaultdict(list)
    for code, space in (*_user_functions(), *((code, space) for code, _, space in running)):
        for each in _with_inner(code):
            functions[each.co_name].append((each, space))
    repeated, later = ([(both[part], space) for both, space in uses] for part in (0, 1))
    # What a running function did before its present call was setting up, and is not part of the loop further in.
    begun = {code: both[1] for (code, _, _), (both, _) in zip(running, uses, strict=True)}
    answer = _answers[key] = Ahead(_names(repeated, functions, begun), _names(later, functions, {}))
    return answer


def used_by_methods(classes: Iterable[type], name: str) -> set[str]:
    """The names in those methods of the classes that use `name`. A framework may call any of them."""
    methods = (method for cls in classes for base in type.mro(cls) for method in _methods(base))
    return _names([(_all_uses(code), space) for code, space in methods if name in code.co_names], {}, {})


def _names(
    pending: list[tuple[frozenset[_Use], dict[str, Any]]],
    functions: dict[str, list[_Code]],
    begun: dict[types.CodeType, frozenset[_Use]],
) -> set[str]:
    names: set[str] = set()
    for uses, space in pending:  # The list grows.
        for variable, name in uses:
            if name not in names:
                pending += [(begun.get(code, _all_uses(code)), home) for code, home in functions.get(name, ())]
            names.add(name)
            value = dict.get(space, variable or name)
            if variable:  # A module that a function imports for itself is not among the globals.
                names.add(f"{user_code.namespace(value).get('__name__', variable)}.{name}")
            elif type(value) is types.BuiltinFunctionType or type(value) is types.FunctionType:
                names.add(f"{value.__module__}.{value.__name__}")
    return names


def _user_functions() -> Iterator[_Code]:
    for name in user_code.loaded_modules()[1]:
        for value in list(user_code.namespace(sys.modules.get(name)).values()):
            found = _methods(value) if issubclass(type(value), type) else _unwrapped(value)
            yield from (each for each in found if user_code.is_user_file(each[0].co_filename))


def _methods(cls: type) -> Iterator[_Code]:
    for value in list(_CLASS_TABLE.__get__(cls).values()):
        yield from _unwrapped(value.__func__ if type(value) is staticmethod or type(value) is classmethod else value)


def _unwrapped(function: Any) -> Iterator[_Code]:
    for _ in range(8):  # Decorators can be made to wrap each other in a circle.
        if type(function) is types.FunctionType:
            yield function.__code__, function.__globals__
            function = function.__dict__.get("__wrapped__")


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=1024)
def _all_uses(code: types.CodeType) -> frozenset[_Use]:
    return _uses_from(code, 0)[1]


@functools.lru_cache(maxsize=1024)
def _uses_from(code: types.CodeType, offset: int) -> tuple[frozenset[_Use], frozenset[_Use]]:
    """The uses that can both follow the instruction and lead back to it, and all that can follow it."""
    steps = list(dis.get_instructions(code))
    onward, back = successors(steps), [list[int]() for _ in steps]
    for source, targets in enumerate(onward):
        for target in targets:
            back[target].append(source)
    here = max((i for i, step in enumerate(steps) if step.offset <= offset), default=0)
    later = _reached(here, onward)
    return _uses(steps, later & _reached(here, back)), _uses(steps, later | {here})


def _reached(start: int, edges: list[list[int]]) -> set[int]:
    found, pending = set[int](), list(edges[start])
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += edges[each]
    return found


def _uses(steps: list[dis.Instruction], indices: set[int]) -> frozenset[_Use]:
    uses = set()
    for i in indices:
        step, before = steps[i], steps[i - 1]
        if step.opname in _ATTRIBUTE_LOADS:
            named = before.opname.startswith(_VARIABLE_LOADS) and type(before.argval) is str
            uses.add((before.argval if named else "", step.argval))
        elif step.opname.startswith(_VARIABLE_LOADS) and type(step.argval) is str:
            uses.add(("", step.argval))
    return frozenset(uses)
