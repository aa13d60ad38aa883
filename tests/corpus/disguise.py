"""Gives meaningless names to all that a case defines, line for line, to show that no verdict rests on a name."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from libraries import Libraries
from ownership import Function, Ownership, named_attribute, parameters_of

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_SCOPES = Function | ast.Lambda | ast.ClassDef | _COMPREHENSIONS


def disguise(source: str, foreign: Iterable[type] = ()) -> tuple[str, dict[str, str]]:
    """The new source, and the new name for each old one. `foreign` are classes of objects that the case is handed.

    Lines keep their numbers if `source` came from `ast.unparse`.
    """
    tree = ast.parse(source)
    renamer = _Renamer(tree, Ownership(tree, Libraries(tree, foreign)), set(re.findall(r"\w+", source)))
    renamer.visit(tree)
    # Ownership is judged by the old names, so none changes until all are decided.
    for node, field, value in renamer.edits:
        setattr(node, field, value)
    return ast.unparse(tree) + "\n", renamer.names


def restore(text: str, names: dict[str, str]) -> str:
    """Put the old names back into a message."""
    old = {new: name for name, new in names.items()}
    return re.sub(r"\w+", lambda word: old.get(word[0], word[0]), text)


def _inside(scope: ast.AST) -> Iterator[ast.AST]:
    """The scope's nodes, without the insides of the scopes that it contains."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _inside(node)


def _bound_in(scope: ast.AST) -> set[str]:
    names, outer = set(), set()
    for node in _inside(scope):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, Function | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
        elif isinstance(node, _COMPREHENSIONS):
            names |= {each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)}
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
    return names - outer


class _Renamer(ast.NodeVisitor):
    """Each scope on the stack says, of the names that it binds, whether they change."""

    def __init__(self, tree: ast.Module, ownership: Ownership, taken: set[str]) -> None:
        self.names: dict[str, str] = {}
        self.edits: list[tuple[ast.AST, str, Any]] = []
        self._ownership = ownership
        self._fresh = (name for number in itertools.count() if (name := f"q{number:03}") not in taken)
        declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
        self._scopes = [(tree, dict.fromkeys(declared, True) | self._bindings(tree))]

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name(name):
                self._rename(node, "id", self._changes(name))
            case ast.arg(name):
                self._rename(node, "arg", self._changes(name))
                return
            case ast.Attribute(owner, name):
                self._rename(node, "attr", self._is_own_attribute(owner, name))
            case ast.Global(names) | ast.Nonlocal(names):
                self.edits.append((node, "names", [self._new(each) if self._changes(each) else each for each in names]))
            case ast.Call():
                self._rename_arguments(node)
        if isinstance(node, Function | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            self._rename(node, "name", self._changes(node.name))
        if isinstance(node, _SCOPES):
            self._visit_scope(node)
        else:
            self.generic_visit(node)

    def _visit_scope(self, node: Any) -> None:
        """Decorators, bases, defaults, annotations and a comprehension's first iterable belong to the scope outside."""
        if isinstance(node, _COMPREHENSIONS):
            first, *rest = node.generators
            results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            outside, inside = [first.iter], [first.target, *first.ifs, *rest, *results]
        elif isinstance(node, ast.ClassDef):
            outside, inside = [*node.decorator_list, *node.bases, *node.keywords], node.body
        else:
            parameters = [each for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
            outside = [*node.args.defaults, *node.args.kw_defaults, *(each.annotation for each in parameters)]
            outside += [*node.decorator_list, node.returns] if isinstance(node, Function) else []
            inside = [*parameters, *(node.body if isinstance(node, Function) else [node.body])]
        for each in filter(None, outside):
            self.visit(each)
        self._scopes.append((node, self._bindings(node)))
        for each in inside:
            self.visit(each)
        self._scopes.pop()

    def _bindings(self, scope: Any) -> dict[str, bool]:
        ownership = self._ownership
        if isinstance(scope, ast.ClassDef):
            return {name: name in ownership.attributes for name in _bound_in(scope)}
        bindings = {name: not name.startswith("__") for name in _bound_in(scope)}
        if isinstance(scope, Function | ast.Lambda):
            is_hook = isinstance(scope, Function) and ownership.is_hook(scope)
            for place, name in enumerate(parameters_of(scope)):
                bindings[name] = name not in ownership.kept_keywords and not (is_hook and place)
        imported = (node for node in _inside(scope) if isinstance(node, ast.alias))
        return bindings | {(each.asname or each.name).partition(".")[0]: False for each in imported}

    def _changes(self, name: str) -> bool:
        for depth, (scope, bindings) in enumerate(reversed(self._scopes)):
            # A method does not see its class's variables.
            if name in bindings and not (depth and isinstance(scope, ast.ClassDef)):
                return bindings[name]
        return False

    def _is_own_attribute(self, owner: ast.expr, name: str) -> bool:
        return name in self._ownership.attributes and self._ownership.owner(owner) != "library"

    def _rename_arguments(self, call: ast.Call) -> None:
        ownership = self._ownership
        if named := named_attribute(call):
            self._rename(named[1], "value", self._is_own_attribute(named[0], named[1].value))
        for keyword in call.keywords:
            if ownership.makes_namespace(call):
                self._rename(keyword, "arg", keyword.arg in ownership.attributes)
            elif keyword.arg:
                self._rename(keyword, "arg", keyword.arg not in ownership.kept_keywords)

    def _rename(self, node: ast.AST, field: str, changes: bool) -> None:
        if changes:
            self.edits.append((node, field, self._new(getattr(node, field))))

    def _new(self, name: str) -> str:
        if name not in self.names:
            self.names[name] = next(self._fresh)
        return self.names[name]
