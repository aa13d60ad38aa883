"""The user's source files as syntax trees, parsed only when they mention a name of interest."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from leakcb.code.effort import SOURCE_UNITS, Effort, TooMuchCodeError
from leakcb.model.findings import Location
from leakcb.model.secrets import statement
from leakcb.support import shell
from leakcb.support.signals import pass_on_signals

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.comprehension, ast.ListComp, ast.GeneratorExp)
_MAX_FILE_CHARS = 500_000
_REMEMBERING_SECONDS = 0.025
# The time to parse a file goes with its syntax nodes, and those go with these marks.
_MARKS, _MARK_COST = "\n,.([", 6
_FILE_COST, _CHARS_SEARCHED_PER_UNIT = 100, 50
_PARSED_FILE = "<parsed by leakcb>"
_IGNORE_PARSER = ("ignore", None, Warning, re.compile(_PARSED_FILE), 0)


def parse(text: str) -> ast.Module:
    """The syntax tree, which is empty if the text does not parse. The text's own warnings are not shown again."""
    # The functions of `warnings` that change filters also make Python forget which warnings it has shown. So the
    # list is edited directly, with a filter that matches this parse alone. From Python 3.14 a context can have its own.
    filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    try:
        filters.insert(0, _IGNORE_PARSER)  # type: ignore[union-attr]
        return ast.parse(text, _PARSED_FILE)
    except (SyntaxError, ValueError, RecursionError) as error:
        pass_on_signals(error)
        return ast.Module([], [])
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(_IGNORE_PARSER)  # type: ignore[union-attr]


def location(file: str, line: int, *, hint: bool = False) -> Location:
    return Location(file, line, statement(linecache.getline(file, line)), hint, shell.cell_number(file))


def remember(files: Iterable[str]) -> None:
    """Read files early: people edit them while a job runs, and its line numbers are those of the old text."""
    deadline = time.thread_time() + _REMEMBERING_SECONDS
    for file in files:
        if time.thread_time() < deadline:
            _text(file)


def identifier(node: ast.AST | None) -> str:
    """`x` for both `x` and `a.b.x`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def identifiers(node: ast.AST) -> set[str]:
    return {identifier(each) for each in ast.walk(node)} - {""}


class File:
    """A parsed source file, with each node's parent and an index of its names."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.tree: ast.AST = parse(text)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.named: dict[str, list[ast.AST]] = {}
        for node in ast.walk(self.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if key := node.name if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else identifier(node):
                self.named.setdefault(key, []).append(node)


@dataclass(frozen=True)
class SyntaxNode:
    """A node of a syntax tree, from which its ancestors can be reached."""

    file: File
    node: ast.AST

    @property
    def parent(self) -> SyntaxNode:
        return SyntaxNode(self.file, self.file.parents.get(self.node, self.file.tree))

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 0)

    def outwards(self) -> Iterator[SyntaxNode]:
        place = self
        while place.node in self.file.parents:
            yield (place := place.parent)

    def enclosing(self, kinds: type | tuple[type, ...]) -> SyntaxNode | None:
        return next((place for place in self.outwards() if isinstance(place.node, kinds)), None)

    def within_function(self) -> Iterator[tuple[ast.AST, ast.AST]]:
        """(child, parent) pairs up to and including the function."""
        child = self.node
        for place in self.outwards():
            yield child, place.node
            if isinstance(place.node, FUNCTIONS):
                return
            child = place.node

    @property
    def in_loop(self) -> bool:
        return any(isinstance(parent, LOOPS) for _, parent in self.within_function())

    @property
    def function_name(self) -> str:
        function = self.enclosing(FUNCTIONS)
        return getattr(function.node, "name", "<lambda>") if function else ""

    def conditions(self) -> list[tuple[ast.expr, bool]]:
        """The tests that decide whether this runs, each with the value that it needs; early exits count."""
        found: list[tuple[ast.expr, bool]] = []
        for child, parent in self.within_function():
            if isinstance(parent, (ast.If, ast.While)) and child is not parent.test:
                found.append((parent.test, child in parent.body))
            body = getattr(parent, "body", None)
            if isinstance(body, list) and child in body:
                found += [
                    (earlier.test, False)
                    for earlier in body[: body.index(child)]
                    if isinstance(earlier, ast.If)
                    and isinstance(earlier.body[-1], (ast.Return, ast.Continue, ast.Break))
                ]
        return found

    def location(self, *, hint: bool = False) -> Location:
        return location(self.file.name, self.line, hint=hint)


class Sources:
    """Make one for each inspection, and drop it: syntax trees are large."""

    def __init__(self, files: Iterable[str]) -> None:
        self._names = sorted(files)
        self._parsed: dict[str, File] = {}
        self.effort = Effort(SOURCE_UNITS)

    def named(self, name: str, only: str | None = None) -> list[SyntaxNode]:
        """Every variable, attribute, function and class of that name, in source order."""
        files = self._mentioning(name) if only is None else [self._parse(only)]
        places = [SyntaxNode(file, node) for file in files for node in file.named.get(name, ())]
        return sorted(places, key=lambda place: (place.file.name, place.line))

    def calls(self, pattern: str) -> list[SyntaxNode]:
        """The calls of functions and methods whose whole name matches."""
        return [
            SyntaxNode(file, file.parents[node])
            for file in self._mentioning(pattern)
            for name, nodes in file.named.items()
            if re.fullmatch(pattern, name)
            for node in nodes
            if getattr(file.parents[node], "func", None) is node
        ]

    def on_line(self, file: str, line: int) -> list[SyntaxNode]:
        parsed = self._parse(file)
        return [SyntaxNode(parsed, node) for node in parsed.parents if getattr(node, "lineno", 0) == line]

    def mention(self, word: str) -> bool:
        return any(word in _text(name) for name in self._names)

    def _mentioning(self, pattern: str) -> Iterator[File]:
        expression = re.compile(rf"\b(?:{pattern})\b")
        for name in self._names:
            text = self._affordable_text(name, lambda text: len(text) // _CHARS_SEARCHED_PER_UNIT)
            if expression.search(text):
                yield self._parse(name)

    def _parse(self, name: str) -> File:
        if name not in self._parsed:
            text = self._affordable_text(name, lambda text: _MARK_COST * sum(map(text.count, _MARKS)))
            self._parsed[name] = File(name, text)
        return self._parsed[name]

    def _affordable_text(self, name: str, cost: Callable[[str], int]) -> str:
        """A file for which the effort does not reach is taken to be empty."""
        try:
            self.effort.spend(_FILE_COST)
            text = _text(name)
            self.effort.spend(cost(text))
        except TooMuchCodeError:
            return ""
        return text


def _text(file: str) -> str:
    # linecache also has notebook cells.
    text = "".join(linecache.getlines(file)) if not file.endswith((".so", ".pyd", ".pyc")) else ""
    return text if len(text) <= _MAX_FILE_CHARS else ""
