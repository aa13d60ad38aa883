"""Finds the user's statements by name: the calls of a function, the stores to a variable, the additions to it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from leakcb.code.bytecode.routine import Does, Op, Site, Statement
from leakcb.code.effort import Effort, UnreadCodeError
from leakcb.code.functions import Function, Functions
from leakcb.support.frames import Line

_ADDING = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")
_UNITS = 350_000


class CodeSearch:
    """Its answers are in the order of the lines, and leave out what could not be read. So an empty one proves nothing.

    It has an effort of its own, so that it can still give a hint when a holder's code was too much to read.
    """

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._effort = Effort(_UNITS)

    def calls(self, pattern: str) -> list[Site]:
        """Of the functions and methods whose whole name matches."""
        sites = self._with_words(self._functions.words_like(pattern))
        calls = (site for site in sites if site.statement.does is Does.CALL)
        return [site for site in calls if re.fullmatch(pattern, site.statement.value.callee)]

    def stores(self, name: str) -> list[Site]:
        """To a variable or an attribute."""
        sites = self._with_words([name])
        return [site for site in sites if site.statement.target and site.statement.target.name == name]

    def additions(self, name: str) -> list[Site]:
        """The statements that add to a variable or an attribute, or compute it from itself."""
        return [site for site in self._with_words([name]) if _adds_to(site.statement, name)]

    def names_on(self, line: Line) -> set[str]:
        """The variables and attributes that the statements on a line use."""
        statements = [site.statement for site in self._on_line(line)]
        expressions = [each.value for each in statements] + [each.target for each in statements if each.target]
        return {name for expr in expressions for name in expr.names()}

    def _on_line(self, line: Line) -> list[Site]:
        return [site for site in self._sites(self._functions.on_line(line)) if site.line == line]

    def _with_words(self, words: Iterable[str]) -> list[Site]:
        return sorted(self._sites(self._functions.with_words(words)), key=lambda site: site.line)

    def _sites(self, functions: Iterable[Function]) -> list[Site]:
        found = []
        for function in functions:
            if function.is_users:
                with contextlib.suppress(UnreadCodeError):
                    routine = self._functions.routine(function, self._effort)
                    self._effort.spend(len(routine.statements))
                    found += routine.sites()
        return found


def _adds_to(statement: Statement, name: str) -> bool:
    value = statement.value
    if statement.does is Does.CALL and value.receiver:
        return value.callee in _ADDING and value.receiver.without_subscripts().name == name
    target = statement.target
    if target is None or target.without_subscripts().name != name:
        return False
    return target.op is Op.ITEM or name in value.names()
