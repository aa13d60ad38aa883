"""Spells one step of a path so that evaluating it gives the very object that the walk has met."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import keyword
import types
from typing import Any

import torch

from leakcb.heap.objects import Reader, is_a, of_class
from leakcb.support import user_code

# Python has no syntax for these parts of a function or a generator.
_INSIDES = {
    ".<closure>": "inspect.getclosurevars({}).nonlocals[{!r}]",
    ".<default>": "inspect.signature({}, follow_wrapped=False).parameters[{!r}].default",
    ".<locals>": "inspect.getgeneratorlocals({})[{!r}]",
}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MOST_SKIPPED = 4
_MOST_SUBMODULES = 32
_BY_KEY = (torch.nn.ModuleDict, torch.nn.ParameterDict)
_BY_POSITION = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)
# A getter with only these instructions returns an attribute as it is.
_PLAIN_GETTER = ("RESUME", "LOAD_FAST", "LOAD_ATTR", "RETURN_VALUE")


def extended(text: str, label: str, owner: object) -> str:
    """`text` evaluates to `owner`, and the result to what that has under the label."""
    part, _, name = label.rpartition(".")
    if part in _INSIDES:
        return _INSIDES[part].format(text, name)
    if "*" in label or "<" in label or owner is None:
        return text + label
    if label.startswith("."):
        return text + _attribute(owner, label[1:])
    return text + (_child(owner, label) if is_a(owner, torch.nn.Module) else label)


def skipped(outer: object, inner: object, depth: int = _MOST_SKIPPED) -> str:
    """The attributes that lead from one object to another, where a walk has passed them without a label."""
    if outer is inner or not depth:
        return ""
    for name, value in _unlabelled(outer):
        if value is inner:
            return f".{name}"
        if rest := skipped(value, inner, depth - 1):
            return f".{name}{rest}"
    return ""


def submodule(outer: object, inner: object) -> str:
    """The labels that lead from a module to one inside it; empty if it is not among the nearest."""
    pending = [("", outer)]
    for text, module in itertools.islice(pending, _MOST_SUBMODULES):  # The list grows.
        if module is inner:
            return text
        children: Any = Reader().variables(module).get("_modules") if is_a(module, torch.nn.Module) else None
        for name, child in dict.items(children) if is_a(children, dict) else ():
            pending.append((extended(text, f"[{name}]" if name.isdigit() else f".{name}", module), child))
    return ""


def _unlabelled(obj: object) -> list[tuple[str, object]]:
    """The fields of a method and of a partial, and the dicts of an object with very many attributes or layers."""
    if type(obj) is types.MethodType:
        return [("__self__", obj.__self__), ("__func__", obj.__func__)]
    if type(obj) is functools.partial:
        return [("func", obj.func), ("args", obj.args), ("keywords", obj.keywords)]
    variables = Reader().variables(obj)
    tables = [(name, dict.get(variables, name)) for name in _MODULE_TABLES if dict.__contains__(variables, name)]
    return [("__dict__", variables), *tables] if dict.__len__(variables) else []


def _attribute(owner: object, name: str) -> str:
    is_hidden = type(_in_class(owner, name)) is property and name in Reader().variables(owner)
    if is_hidden or not name.isidentifier() or keyword.iskeyword(name):
        return f".{_table_with(owner, name)}[{name!r}]"
    return f".{name[1:]}" if _has_public_name(owner, name) else f".{name}"


def _child(module: object, label: str) -> str:
    """Only torch's containers can be indexed, and a slice of a `Sequential` keeps its layers' old numbers."""
    key = ast.literal_eval(label[1:-1])
    name = str(key)
    if is_a(module, _BY_KEY):
        return f"[{name!r}]"
    table = _table_with(module, name)
    if is_a(module, _BY_POSITION) and type(key) is int:
        names = list(Reader().variables(module).get(table, ()))
        if names[key : key + 1] == [name]:
            return label
    return f".{table}[{name!r}]"


def _table_with(owner: object, name: str) -> str:
    variables = Reader().variables(owner) if is_a(owner, torch.nn.Module) else {}
    tables = (each for each in _MODULE_TABLES if is_a(variables.get(each), dict))
    return next((each for each in tables if dict.__contains__(variables[each], name)), "__dict__")


def _has_public_name(owner: object, name: str) -> bool:
    """Whether a library's `_name` has a property `name` that does nothing but return it."""
    found = _in_class(owner, name[1:]) if name.startswith("_") else None
    if type(found) is not property or type(found.fget) is not types.FunctionType:
        return False
    code = found.fget.__code__
    if code.co_names != (name,) or user_code.is_user_file(code.co_filename):
        return False
    return all(each.opname.startswith(_PLAIN_GETTER) for each in dis.get_instructions(code))


def _in_class(owner: object, name: str) -> object:
    tables = (of_class(cls, "__dict__") for cls in of_class(type(owner), "__mro__"))
    return next((table[name] for table in tables if name in table), None)
