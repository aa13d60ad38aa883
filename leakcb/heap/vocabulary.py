"""Tells names from data, so that no data reaches a message or a file as part of a path.

A key such as `'loss'` is a name, since the code spells it. A token or an e-mail address that is used as a key is data.
"""

from __future__ import annotations

import argparse
import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import torch

from leakcb.heap.objects import LRU_CACHE, Reader, is_a, of_class
from leakcb.support import frames, user_code, versions

HIDDEN_KEY = "[*]"
HIDDEN_ATTRIBUTE = ".*"
# These bound the work and the memory, also in a program that keeps generating code or modules.
_MOST_FUNCTIONS = 20_000
_MOST_MODULE_NAMES = 20_000
_MOST_PLACES = 16
_MOST_HOOKS = 8
# This matches `loss`, `val/top5` and `Loss/train`, and no token or address.
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z]*\d{0,2}([_/. ][A-Za-z][a-z]*\d{0,2})*")
_ASSIGNMENTS = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
# The attributes of these are whatever they were given.
_OPEN_RECORDS = (dict, types.SimpleNamespace, argparse.Namespace)


class KeyLabel(str):
    """The label of a dict's entry, such as `['loss']`. It must go through `public` before anyone sees it."""

    key: str | int


def key_label(key: str | int) -> KeyLabel:
    label = KeyLabel(f"[{key!r}]")
    label.key = key
    return label


class _Vocabulary:
    """It only ever grows, and keeps code and strings but none of the user's objects."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()
        self.is_stale = True
        self._names: set[str] = set()
        self._constants: dict[str | int, list[CodeType]] = {}
        """Each constant, with some of the code that has it."""
        self._codes: dict[int, CodeType] = {}
        self._classes: set[int] = set()

    def has(self, word: str | int) -> bool:
        if not self._has(word) and self.is_stale:
            self.is_stale = False
            self._learn_users_code()
        return self._has(word)

    def learn_class(self, cls: type) -> None:
        for base in of_class(cls, "__mro__"):
            if id(base) not in self._classes:
                self._classes.add(id(base))
                for value in list(of_class(base, "__dict__").values()):
                    self.learn_function(value)

    def _has(self, word: str | int) -> bool:
        if word in self._names or (type(word) is str and self.module_names.issuperset(word.split("."))):
            return True
        return any(_is_used_as_a_name(word, code) for code in self._constants.get(word, ()))

    def _learn_users_code(self) -> None:
        self._classes.clear()  # An id may have been reused.
        running = frames.running_calls() + frames.main_thread_calls()
        spaces = [user_code.namespace(sys.modules.get(name)) for name in user_code.loaded_modules()[1]]
        spaces += [call.namespace for call in running if user_code.is_user_file(call.code.co_filename)]
        for call in running:
            self._learn_code(call.code)
        for space in {id(each): each for each in spaces}.values():
            for value in list(space.values()):
                if not is_a(value, type):
                    self.learn_function(value)
                elif user_code.is_user_module(of_class(value, "__dict__").get("__module__")):
                    self.learn_class(value)

    def learn_function(self, value: Any) -> None:
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        if type(value) is types.FunctionType or type(value) is LRU_CACHE:
            for each in (value, vars(value).get("__wrapped__")):
                if type(each) is types.FunctionType:
                    self._learn_code(each.__code__)

    def _learn_code(self, code: CodeType) -> None:
        if id(code) in self._codes or len(self._codes) >= _MOST_FUNCTIONS:
            return
        self._codes[id(code)] = code
        self._names.update(code.co_names, code.co_varnames)
        for constant in _flattened(code.co_consts):
            if type(constant) is CodeType:
                self._learn_code(constant)
            elif type(constant) in (str, int):
                places = self._constants.setdefault(constant, [])
                if len(places) < _MOST_PLACES:
                    places.append(code)


_vocabulary = _Vocabulary()
learn_class = _vocabulary.learn_class


def expire() -> None:
    """The program has run on, and may have defined more code."""
    _vocabulary.is_stale = True


def add_module_names(names: Iterable[str]) -> None:
    """The names of a module's children, parameters and buffers, which are the keys of a state dict too."""
    if len(_vocabulary.module_names) < _MOST_MODULE_NAMES:
        _vocabulary.module_names.update(names)


def learn_function(function: types.FunctionType) -> None:
    """A closure's code may be out of reach of any module's globals."""
    if user_code.is_user_file(function.__code__.co_filename):
        _vocabulary.learn_function(function)


def public(label: str, owners: Iterable[object] = ()) -> str:
    """The label as it may be shown. `owners` are the objects on the way to it, whose classes may spell it too."""
    owners = list(owners)
    if type(label) is KeyLabel:
        word = label.key
        hidden = HIDDEN_KEY
    elif label.startswith(".") and not label.startswith(".<") and owners and _may_be_data(label, owners[-1]):
        word = label[1:]
        hidden = HIDDEN_ATTRIBUTE
    else:
        return label
    if not _vocabulary.has(word):
        for owner in owners:
            _vocabulary.learn_class(type(owner))
            _learn_hooks(owner)
    return str(label) if _vocabulary.has(word) else hidden


def logger_expression(name: str) -> str:
    """The call that gives this logger. Its name may be data, since a service may make one for each of its users."""
    is_name = not name or name in sys.modules or _vocabulary.has(name)
    return f"logging.getLogger({name!r})" if is_name else "logging.getLogger(...)"


def _learn_hooks(owner: object) -> None:
    """A library's hook may give a layer an attribute that no class spells."""
    variables = Reader().variables(owner) if is_a(owner, torch.nn.Module) else {}
    for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"):
        table: Any = dict.get(variables, name)
        for hook in list(dict.values(table))[:_MOST_HOOKS] if is_a(table, dict) else ():
            _vocabulary.learn_function(hook.__func__ if type(hook) is types.MethodType else hook)


def _may_be_data(label: str, owner: object) -> bool:
    """A library's objects have the attributes that its code gives them. Modules get theirs from both sides."""
    if is_a(owner, _OPEN_RECORDS):
        return True
    if is_a(owner, torch.nn.Module):
        return not label.startswith("._")
    cls: Any = owner if is_a(owner, type) else type(owner)
    return user_code.is_user_module(of_class(cls, "__dict__").get("__module__"))


def _flattened(constants: Iterable[Any]) -> Iterator[Any]:
    for constant in constants:
        if type(constant) in (tuple, frozenset):
            yield from _flattened(constant)
        else:
            yield constant


@functools.lru_cache(maxsize=256)
def _is_used_as_a_name(word: str | int, code: CodeType) -> bool:
    """Secrets are spelled in code too, as in `API_KEY = "..."`. So a constant must be a subscript or a plain word."""
    if not versions.knows_bytecode():
        return False
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    uses = [after for each, after in itertools.pairwise(instructions) if each.argval == word]
    if any(map(_is_subscript, uses)):
        return True
    is_only_assigned = bool(uses) and all(use.opname.startswith(_ASSIGNMENTS) for use in uses)
    return bool(_PLAIN_WORDS.fullmatch(str(word))) and not is_only_assigned


def _is_subscript(instruction: dis.Instruction) -> bool:
    """`table[key] += 1` begins by copying the table and the key."""
    name = instruction.opname
    copies_two = name == "DUP_TOP_TWO" or (name == "COPY" and instruction.arg == 2)
    return copies_two or name.endswith("_SUBSCR") or instruction.argrepr == "[]"
