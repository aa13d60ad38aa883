"""Connects a path in the heap to the code that deals with it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Collection
from types import FunctionType

from leakcb.code import source
from leakcb.code.aliases import word as word
from leakcb.code.code_index import CodeIndex
from leakcb.code.effort import Effort, TooMuchCodeError
from leakcb.code.holder_usage import HolderUsage, UsageReader
from leakcb.code.sighting import UNSEEN, Sighting
from leakcb.code.source import Sources
from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.heap.roots import Name, Roots, scope_of
from leakcb.heap.tree import Node, Path
from leakcb.heap.walk import Walk
from leakcb.model.findings import Location
from leakcb.support import frames
from leakcb.support.frames import Line


@dataclasses.dataclass
class Program:
    """The user's program at one moment: its variables, the objects that they reach, and its source."""

    roots: Roots
    walk: Walk
    sources: Sources

    @functools.cached_property
    def effort(self) -> Effort:
        """That for bytecode. The sources have their own, so that they can still give a hint."""
        return Effort()

    @functools.cached_property
    def code(self) -> CodeIndex:
        variables = [value for _, value in self.roots.first + self.roots.later]
        reached = [each for _, node in self.walk.top.descendants() for each in (node.example, type(node.example))]
        return CodeIndex(self.walk.reader, self.roots.calls, [*variables, *map(type, variables), *reached], self.effort)


def short_name(path: Path, nodes: list[Node]) -> str:
    """The last name on the path that the user chose."""
    for label, node in reversed(list(zip(path, nodes, strict=True))):
        if word(label) and (isinstance(label, Name) or tree.is_users(node.owner)):
            return word(label)
    return word(path[0])


def owned_by_user(path: Path, nodes: list[Node]) -> bool:
    """Whether the path's last name is one of the user's."""
    label, node = next(pair for pair in reversed(list(zip(path, nodes, strict=True))) if word(pair[0]))
    return not label.library if isinstance(label, Name) else tree.is_users(node.owner)


def usage_of(program: Program, path: Path, nodes: list[Node], seen: Sighting = UNSEEN, field: str = "") -> HolderUsage:
    root = path[0]
    if root.library and root.scope and root.scope not in program.code.functions:
        program.code.add_calls(call for call in frames.library_calls() if scope_of(call.code) == root.scope)
    try:
        return UsageReader(program.code, path, nodes, seen, users=owned_by_user(path, nodes), field=field).read()
    except TooMuchCodeError:
        return HolderUsage(unread=True)


def choose_location(usage: HolderUsage, seen_at: Line | None, *, sure: bool) -> Location | None:
    """What the watch saw, unless that line stores nothing and the source has one that does."""
    if seen_at:
        seen = source.location(*seen_at)
        if not usage.sites or seen in usage.sites or usage.stores_where_seen:
            return seen
    if not usage.sites:
        return None
    return dataclasses.replace(usage.sites[0], hint=not sure or len(usage.sites) > 1)


def keeping_graphs(lines: tuple[Location, ...]) -> tuple[Location, ...]:
    """Without the lines that store a plain value, if there are others."""
    return tuple(line for line in lines if not re.search(r"\.(item|detach|tolist)\(\)|float\(", line.source)) or lines


def home_files(path: Path, nodes: list[Node]) -> set[str]:
    """The files of the user's functions and classes that are on the path."""
    labels = [each for label, node in zip(path, nodes, strict=True) for each in (label, *dict(node.aliases))]
    files = {label.scope.file for label in labels if isinstance(label, Name) and label.scope and not label.library}
    classes = [
        node.owner if is_a(node.owner, type) else type(node.owner) for node in nodes if tree.is_users(node.owner)
    ]
    methods = (each for cls in classes for each in of_class(cls, "__dict__").values() if type(each) is FunctionType)
    return files | {each.__code__.co_filename for each in methods if tree.is_users(each)}


def first_call(
    program: Program, pattern: str, *, keyword: str = "", holder: str = "", homes: Collection[str] = ()
) -> Location | None:
    """A hint: the call of a matching function that is on a line with the holder, or likeliest to be repeated."""
    calls = program.sources.calls(pattern)
    if keyword:
        calls = [call for call in calls if any(each.arg == keyword for each in getattr(call.node, "keywords", ()))]
    # A call in another file, on a line without the holder, is too wild a guess.
    calls = [call for call in calls if not homes or call.file.name in homes or holder in call.location().source]
    running = {(call.code.co_filename, call.line) for call in program.roots.calls}
    near = {*homes, *_files_at_work(program.roots)}

    def unlikeliness(call: source.SyntaxNode) -> tuple[object, ...]:
        return (
            holder not in source.identifiers((call.enclosing(ast.stmt) or call).node),
            not call.in_loop and call.function_name in ("", "__init__"),
            call.file.name not in near,
            (call.file.name, call.line) not in running,
            not call.in_loop,
            call.file.name not in homes,
            call.file.name,
            call.line,
        )

    return min(calls, key=unlikeliness).location(hint=True) if calls else None


def _files_at_work(roots: Roots) -> set[str]:
    """The files of the running functions and of those in their variables, as against files that are only imported."""
    held = (value for call in roots.calls for _, value in call.variables if type(value) is FunctionType)
    return {call.code.co_filename for call in roots.calls} | {each.__code__.co_filename for each in held}
