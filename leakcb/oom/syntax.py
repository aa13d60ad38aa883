"""The statements around a running line, from the source."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from leakcb.support.frames import Call

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Calls with these names tell of something or tidy up, and do none of a job's work.
_REPORTING = re.compile(
    r"p?print\w*|log\w*|debug|info|warn\w*|error|exception|critical|write|flush|close|finish|shutdown|format\w*"
    r"|str|repr|type|len|int|float|time|item|empty_cache|collect|\w*memory_\w+|destroy_process_group"
)


class Surrounding(NamedTuple):
    """A statement that contains the running line, with the list that it is in and the node that has that list."""

    statement: ast.stmt
    block: list[ast.stmt]
    owner: ast.AST

    @property
    def following(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.statement) + 1 :]


def source_of(call: Call) -> str:
    return "".join(linecache.getlines(call.code.co_filename))


def surroundings(call: Call) -> list[Surrounding]:
    """From the running statement out to its function's or module's own block. It is empty without the source."""
    try:
        owner: ast.AST = ast.parse(source_of(call))
    except (SyntaxError, ValueError, MemoryError):
        return []
    found: list[Surrounding] = []
    while inner := next((each for each in _inside(owner) if _has_line(each.statement, call.line)), None):
        if isinstance(owner, _FUNCTIONS):
            found.clear()
        found.append(inner)
        owner = inner.statement
    return found[::-1]


def _inside(owner: ast.AST) -> Iterator[Surrounding]:
    blocks = [getattr(owner, name, []) for name in ("body", "orelse", "finalbody")]
    blocks += [each.body for name in ("handlers", "cases") for each in getattr(owner, name, [])]
    return (Surrounding(statement, block, owner) for block in blocks for statement in block)


def _has_line(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def last_name(node: ast.AST) -> str:
    """That of a variable, an attribute, or what a call calls."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return getattr(node, "attr", "") or getattr(node, "id", "")


def called(node: ast.AST) -> list[str]:
    return [last_name(each) for each in ast.walk(node) if isinstance(each, ast.Call)]


def only_reports(node: ast.AST) -> bool:
    return all(map(_REPORTING.fullmatch, called(node)))
