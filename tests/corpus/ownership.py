"""Decides which of a case's attributes and parameters are its own, and which a library needs by name.

The source has no types, so this errs on the side of leaving a name alone.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Literal

from libraries import Libraries, members

Owner = Literal["case", "library", "unknown"]
Function = ast.FunctionDef | ast.AsyncFunctionDef

# These calls take an attribute's name as a string: a method as its first argument, a built-in as its second.
_DEFINING_METHODS = ("register_buffer", "register_parameter", "add_module", "add_state")
_BUILT_INS = ("getattr", "setattr", "hasattr", "delattr")
# With any of these, a string anywhere in the case may be meant as an attribute's name.
_REFLECTION = re.compile(r"named_\w+|get_submodule|attrgetter|methodcaller|vars|asdict|__dict__|__slots__")
_LITERALS = (ast.List, ast.Dict, ast.Set, ast.Tuple, ast.ListComp, ast.DictComp, ast.SetComp, ast.JoinedStr)


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def named_attribute(call: ast.Call) -> tuple[ast.expr, ast.Constant] | None:
    """The object and the string in a call such as `getattr(x, "name")` or `x.register_buffer("name", ...)`."""
    match call:
        case ast.Call(ast.Name(function), [owner, ast.Constant(str()) as name, *_]) if function in _BUILT_INS:
            return owner, name
        case ast.Call(ast.Attribute(owner, method), [ast.Constant(str()) as name, *_]) if method in _DEFINING_METHODS:
            return owner, name
    return None


def parameters_of(function: Function | ast.Lambda) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def class_variables(cls: ast.ClassDef) -> Iterator[str]:
    for statement in cls.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


class Ownership:
    """`attributes` can be renamed wherever their object is not a library's. `kept_keywords` must stay as parameters."""

    def __init__(self, tree: ast.Module, libraries: Libraries) -> None:
        self._libraries, self._nodes = libraries, list(ast.walk(tree))
        self._classes = [node for node in self._nodes if isinstance(node, ast.ClassDef)]
        self._methods = [node for cls in self._classes for node in cls.body if isinstance(node, Function)]
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self._strings = {n.value for n in self._nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
        self._owners = self._find_owners()
        bases = (
            libraries.resolve(getattr(b, "value", b) if isinstance(b, ast.Subscript) else b) for b in self._bases()
        )
        self._inherited = {name for base in bases if isinstance(base, type) for name in members(base)}
        self.attributes = self._find_attributes()
        self.kept_keywords = self._find_kept_keywords()
        # A dataclass's field is both an attribute and a keyword.
        fields = {name for cls in self._classes for name in class_variables(cls)}
        self.attributes -= fields & self.kept_keywords
        self.kept_keywords |= fields - self.attributes

    def owner(self, node: ast.expr) -> Owner:
        """Whose class the expression's value is of."""
        if isinstance(node, (*_LITERALS, ast.Constant)):
            return "library"
        if isinstance(node, ast.Call):
            return "case" if last_name(node.func) == "super" else self._made_by(node)
        if self._is_imported(node):
            return "library"
        owners = self._owners.get(last_name(node), set())
        return next(iter(owners)) if len(owners) == 1 else "unknown"

    def is_hook(self, function: Function) -> bool:
        """Whether a library calls this method, and so may pass arguments by the names that it documents."""
        ordinary = function.name in self.attributes or function.name == "forward" or function.name.startswith("__")
        return function in self._methods and function.name in self._inherited and not ordinary

    def makes_namespace(self, call: ast.Call) -> bool:
        return self._libraries.resolve(call.func) is SimpleNamespace

    def takes(self, call: ast.Call, keyword: str) -> bool:
        """Whether the keyword goes to a parameter that the case defines."""
        name = last_name(call.func)
        if (
            isinstance(call.func, ast.Attribute)
            and name not in self.attributes
            and self.owner(call.func.value) != "case"
        ):
            return False
        functions = [node for node in self._nodes if isinstance(node, Function) and node.name == name]
        functions += self._returned_by(call.func) if isinstance(call.func, ast.Call) else []
        for cls in self._lineage(name):
            functions += [node for node in cls.body if isinstance(node, Function) and node.name == "__init__"]
            if keyword in class_variables(cls):
                return True
        library_init = name == "__init__" and keyword in self._inherited
        return not library_init and any(keyword in parameters_of(each) and not self.is_hook(each) for each in functions)

    def _returned_by(self, call: ast.Call) -> list[Function]:
        """The inner functions that the called function returns, if it returns nothing else."""
        name = call.func.id if isinstance(call.func, ast.Name) else None
        body = [each for node in self._nodes if isinstance(node, Function) and node.name == name for each in node.body]
        inner = {each.name: each for each in body if isinstance(each, Function) and not each.decorator_list}
        own = (node for each in body if not isinstance(each, Function) for node in ast.walk(each))
        returned = {getattr(node.value, "id", "") for node in own if isinstance(node, ast.Return)}
        return [inner[each] for each in returned] if returned <= inner.keys() else []

    def _bases(self) -> list[ast.expr]:
        return [base for cls in self._classes for base in cls.bases]

    def _lineage(self, name: str) -> Iterator[ast.ClassDef]:
        for cls in self._classes:
            if cls.name == name:
                yield cls
                for base in cls.bases:
                    yield from self._lineage(base.id) if isinstance(base, ast.Name) and base.id != name else ()

    def _is_imported(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self._libraries.imported and node.id not in self._owners

    def _made_by(self, call: ast.Call) -> Owner:
        if self.makes_namespace(call) or (isinstance(call.func, ast.Name) and any(self._lineage(call.func.id))):
            return "case"
        # A library's function may hand back the case's own object, as `copy.deepcopy` does.
        return "library" if isinstance(self._libraries.resolve(call.func), type) else "unknown"

    def _find_owners(self) -> dict[str, set[Owner]]:
        """For each variable or attribute, the owners of all that is assigned to that name."""
        values: dict[ast.AST, ast.expr] = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    pairs = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                    values.update(zip(target.elts, node.value.elts, strict=False) if pairs else [(target, node.value)])
        owners: dict[str, set[Owner]] = defaultdict(set)
        for node in self._nodes:
            if isinstance(node, ast.ClassDef):
                owners[node.name].add("case")
            elif isinstance(node, ast.arg):
                owners[node.arg].add("case" if node.arg in ("self", "cls") else "unknown")
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                value = values.get(node)
                made = self._made_by(value) if isinstance(value, ast.Call) else "unknown"
                owners[last_name(node)].add("library" if isinstance(value, _LITERALS) else made)
        return dict(owners)

    def _find_attributes(self) -> set[str]:
        uses = [(n.value, n.attr, isinstance(n.ctx, ast.Store)) for n in self._nodes if isinstance(n, ast.Attribute)]
        for call in self._calls:
            if named := named_attribute(call):
                uses.append((named[0], named[1].value, last_name(call.func) in ("setattr", *_DEFINING_METHODS)))
        uses = [use for use in uses if self.owner(use[0]) != "library"]
        read = {name for _, name, stores in uses if not stores}
        # What the case defines and never reads is there for a library, such as `write` on a file-like object.
        defined = {name for owner, name, stores in uses if stores and (name in read or self.owner(owner) == "case")}
        defined |= read & {node.name for cls in self._classes for node in cls.body if hasattr(node, "name")}
        defined |= {name for cls in self._classes for name in class_variables(cls)}
        defined |= {
            each.arg for call in self._calls if self.makes_namespace(call) for each in call.keywords if each.arg
        }
        doubtful = {name for owner, name, _ in uses if self.owner(owner) == "unknown"} & self._libraries.attributes
        return {name for name in defined - doubtful - self._inherited - self._reflected() if not name.startswith("__")}

    def _reflected(self) -> set[str]:
        computed = any(last_name(call.func) in _BUILT_INS and not named_attribute(call) for call in self._calls)
        if computed or any(_REFLECTION.fullmatch(last_name(node)) for node in self._nodes):
            return {word for text in self._strings if " " not in text for word in re.findall(r"\w+", text)}
        return set()

    def _find_kept_keywords(self) -> set[str]:
        """A keyword that goes to a library may come back, as through `partial` or a batch that is a dict."""
        calls = [call for call in self._calls if not self.makes_namespace(call)]
        kept = {each.arg for call in calls for each in call.keywords if each.arg and not self.takes(call, each.arg)}
        saved = {n.attr for n in self._nodes if isinstance(n, ast.Attribute) and last_name(n.value) == "hparams"}
        forwards = {name for method in self._methods if method.name == "forward" for name in parameters_of(method)}
        spreads = any(each.arg is None for call in self._calls for each in call.keywords)
        # transformers' Trainer looks for `labels` in the signature of `forward`.
        return kept | saved | (self._strings if spreads else self._strings & forwards) | (forwards & {"labels"})
