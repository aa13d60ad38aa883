"""What a function that is stopped at a line will still do: which variables it reads, and whether backward comes."""

from __future__ import annotations

import ast
import enum
from collections.abc import Container, Iterable, Iterator, Sequence
from types import CodeType

from leakcb.code import source
from leakcb.code.source import FUNCTIONS, Sources, SyntaxNode

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BACKWARD = ("backward", "manual_backward", "chunked_backward", "grad")
_FILLING = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")
# With one of these, any variable may be read.
_REFLECTION = frozenset(("locals", "vars", "globals", "eval", "exec"))
# A call of the user's own function is followed this many levels down in search of backward.
_CALL_DEPTH = 3


class Need(enum.Enum):
    """When a variable's present value will be read."""

    NOW = enum.auto()
    """By the running statement, or within a loop around it."""
    LATER = enum.auto()
    """Only once the loops are over."""
    NEVER = enum.auto()


class Stopped:
    """A call of the user's function, module or cell, stopped at a line. `statement` is None without its source."""

    def __init__(self, code: CodeType, line: int, sources: Sources, running: Container[str] = ()) -> None:
        self._sources, self._running = sources, running
        self.statement = _statement(code, line, sources)
        pairs = list(self.statement.within_function()) if self.statement else []
        self._scope = pairs[-1][1] if pairs else None
        self._levels = [(child, parent) for child, parent in pairs if isinstance(child, (ast.stmt, ast.ExceptHandler))]
        self.loops = [parent for child, parent in self._levels if isinstance(parent, _LOOPS) and child in parent.body]
        """The loops around the line, innermost first."""
        if self.statement and isinstance(self.statement.node, _LOOPS):
            self.loops.insert(0, self.statement.node)
        names = (node for node in ast.walk(self._scope) if isinstance(node, ast.Name)) if self._scope else ()
        self._names: dict[str, list[ast.Name]] = {}
        for node in names:
            self._names.setdefault(node.id, []).append(node)

    def need(self, name: str) -> Need:
        if self.statement is None or self._names.keys() & _REFLECTION:
            return Need.NOW
        reads = [node for node in self._names.get(name, ()) if isinstance(node.ctx, ast.Load)]
        running = self.statement.node
        if any(self._is_captured(node, name) for node in reads) or _reads(_header(running), name):
            return Need.NOW
        if any(_reads(_header(parent), name) for _, parent in self._levels if isinstance(parent, ast.stmt)):
            return Need.NOW
        if not reads or _binds(running, name):
            return Need.NEVER
        loops_left = len(self.loops)
        for block, ends_loop in self._ahead():
            if (read := _first_use(block, name)) is not None:
                if read:
                    return Need.NOW if loops_left or not self.loops else Need.LATER
                if not ends_loop:  # The loop may end here, so a next round that binds the name settles nothing.
                    return Need.NEVER
            loops_left -= ends_loop
        return Need.NEVER

    def is_from_this_round(self, name: str) -> bool:
        """Whether the innermost loop has bound the name on its way to this line."""
        if not self.loops or self.statement is None:
            return False
        first, line = self.loops[0].lineno, self.statement.line
        return any(
            isinstance(each.ctx, ast.Store) and first <= each.lineno < line for each in self._names.get(name, ())
        )

    def is_bound_in_loop(self, name: str) -> bool:
        stores = [each.lineno for each in self._names.get(name, ()) if isinstance(each.ctx, ast.Store)]
        return any(loop.lineno <= line <= (loop.end_lineno or 0) for loop in self.loops[-1:] for line in stores)

    def origin(self, name: str) -> ast.AST | None:
        """The last statement before this line that binds the name."""
        if self.statement is None:
            return None
        line = self.statement.line
        stores = [each for each in self._names.get(name, ()) if isinstance(each.ctx, ast.Store) and each.lineno < line]
        last = max(stores, key=lambda each: each.lineno, default=None)
        place = SyntaxNode(self.statement.file, last).enclosing(ast.stmt) if last else None
        return place.node if place else None

    def reaches_backward(self, *, this_round: bool) -> bool:
        """Whether the code from this line on calls backward; with `this_round`, before the innermost loop goes on."""
        ahead: list[ast.AST] = list(_header(self.statement.node)) if self.statement else []
        for block, ends_loop in self._ahead():
            if ends_loop and this_round:
                break
            ahead += () if ends_loop else block
        return self._leads_to_backward(ahead, _CALL_DEPTH)

    def _leads_to_backward(self, nodes: Sequence[ast.AST], depth: int) -> bool:
        if calls_backward(nodes):
            return True
        # What is left of a running function is judged from its own line.
        names = (name for name in _called(nodes) if depth and name not in self._running)
        places = (place for name in names for place in self._sources.named(name))
        bodies = [place.node for place in places if isinstance(place.node, FUNCTIONS)]
        return bool(bodies) and self._leads_to_backward(bodies, depth - 1)

    def _ahead(self) -> Iterator[tuple[Sequence[ast.AST], bool]]:
        """The blocks that may run next, in order, each with whether it is a loop's next round."""
        running = self.statement.node if self.statement else ast.Pass()
        if inner := [each for each in ast.iter_child_nodes(running) if isinstance(each, ast.stmt)]:
            yield inner, isinstance(running, _LOOPS)
        for child, parent in self._levels:
            for block in (getattr(parent, field, None) for field in ("body", "orelse", "finalbody")):
                if isinstance(block, list) and child in block:
                    yield block[block.index(child) + 1 :], False
            if isinstance(parent, ast.Try):
                yield [*parent.orelse, *parent.finalbody], False
            if isinstance(parent, _LOOPS) and child in parent.body:
                targets = [] if isinstance(parent, ast.While) else [ast.Assign([parent.target], ast.Constant(None))]
                yield [*targets, *parent.body], True

    def _is_captured(self, node: ast.Name, name: str) -> bool:
        """Whether an inner function reads it, at a time that cannot be told."""
        assert self.statement is not None
        function = SyntaxNode(self.statement.file, node).enclosing(FUNCTIONS)
        if function is None or function.node is self._scope:
            return False
        inner = list(ast.walk(function.node))
        shared = any(isinstance(each, (ast.Global, ast.Nonlocal)) and name in each.names for each in inner)
        own = any(isinstance(each, ast.arg) and each.arg == name for each in inner) or any(
            isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store) for each in inner
        )
        return shared or not own


def lines_that_fill(name: str, sources: Sources) -> list[tuple[str, int]]:
    """Where the user's code adds to a variable or an attribute of this name."""
    return [(place.file.name, place.line) for place in sources.named(name) if _is_filled(place)]


def _is_filled(place: SyntaxNode) -> bool:
    while isinstance(place.parent.node, ast.Subscript) and place.parent.node.value is place.node:
        place = place.parent
    node, parent = place.node, place.parent.node
    if isinstance(parent, ast.Attribute):
        return parent.attr in _FILLING
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        return False
    if isinstance(node, ast.Subscript) or isinstance(parent, ast.AugAssign):
        return True
    return isinstance(parent, ast.Assign) and source.identifier(node) in source.identifiers(parent.value)


def is_read_only_in(attribute: str, functions: Sequence[str], sources: Sources) -> bool:
    """Whether the user's code sets this attribute, and reads it in none but these functions."""
    places = [place for place in sources.named(attribute) if isinstance(place.node, ast.Attribute)]
    stored = [isinstance(getattr(place.node, "ctx", None), ast.Store) for place in places]
    reads = [place for place, store in zip(places, stored, strict=True) if not store]
    by_name = sources.mention(f'"{attribute}"') or sources.mention(f"'{attribute}'")
    return any(stored) and not by_name and all(place.function_name in functions for place in reads)


def _statement(code: CodeType, line: int, sources: Sources) -> SyntaxNode | None:
    if code.co_name.startswith("<") and code.co_name != "<module>" and not code.co_name.startswith("<cell"):
        return None  # A lambda or a comprehension has no statements.
    for place in reversed(sources.on_line(code.co_filename, line)):
        statement = place if isinstance(place.node, ast.stmt) else place.enclosing(ast.stmt)
        if statement and statement.function_name == ("" if code.co_name.startswith("<") else code.co_name):
            return statement
    return None


def _header(node: ast.AST) -> list[ast.AST]:
    """The parts of a statement that run before any block of it."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return []
    blocks = (ast.stmt, ast.ExceptHandler, ast.match_case)
    parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, blocks)]
    # `x += y` reads x, though its node says only that it is stored.
    return [*parts, ast.Name(node.target.id, ast.Load())] if _is_augmented(node) else parts  # type: ignore[attr-defined]


def _is_augmented(node: ast.AST) -> bool:
    return isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)


def _reads(nodes: Iterable[ast.AST], name: str) -> bool:
    return any(
        (isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Load))
        or (_is_augmented(each) and each.target.id == name)  # type: ignore[attr-defined]
        for node in nodes
        for each in ast.walk(node)
    )


def _binds(statement: ast.AST, name: str) -> bool:
    """Whether it is sure to give the name another value, or none."""
    if not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Delete)):
        return False
    names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return any(each.id == name and not isinstance(each.ctx, ast.Load) for each in names)


def _first_use(block: Sequence[ast.AST], name: str) -> bool | None:
    """True if the block may read the name's present value, False if it is sure to replace it first."""
    for statement in block:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            continue
        if _reads(_header(statement), name):
            return True
        if _binds(statement, name):
            return False
        if isinstance(statement, (ast.With, ast.AsyncWith)):
            if (read := _first_use(statement.body, name)) is not None:
                return read
        elif isinstance(statement, (ast.If, *_LOOPS)):
            rebinds = name in source.identifiers(getattr(statement, "target", ast.Pass()))
            if (not rebinds and _first_use(statement.body, name)) or _first_use(statement.orelse, name):
                return True
        elif _reads([statement], name):
            return True
    return None


def _called(nodes: Iterable[ast.AST]) -> set[str]:
    calls = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    return {source.identifier(call.func) for call in calls} - {""}


def calls_backward(nodes: Iterable[ast.AST]) -> bool:
    return not _called(nodes).isdisjoint(_BACKWARD)
