"""The names that belong to the libraries which a case imports, found by importing them."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

# A case meets these modules' objects without importing them.
_ALWAYS_MET = ("builtins", "collections", "io", "numpy", "torch", "torch.autograd.function", "torch.return_types")


def members(cls: type) -> set[str]:
    """Those of the class, and those that its constructors give an instance."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names |= set(getattr(base, "__dataclass_fields__", ()))
        if isinstance(constructor := inspect.unwrap(vars(base).get("__init__", object)), types.FunctionType):
            names |= set(constructor.__code__.co_names)
    return names


class Libraries:
    """`attributes` has the members of the classes in every module that the case takes something from."""

    def __init__(self, tree: ast.Module, foreign: Iterable[type]) -> None:
        self.imported: dict[str, Any] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(ast.unparse(node), {}, self.imported)
        used = [each for node in ast.walk(tree) if (each := self.resolve(node)) is not None]
        homes = {each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", "") for each in used}
        modules = [sys.modules[name] for name in {*homes, *_ALWAYS_MET} if name in sys.modules]
        classes = [each for module in modules for each in list(vars(module).values()) if issubclass(type(each), type)]
        self.attributes = {name for cls in (*classes, *foreign) for name in members(cls)}

    def resolve(self, node: ast.AST) -> Any:
        """The object that a dotted name such as `nn.Module` stands for, or None."""
        if isinstance(node, ast.Name):
            return self.imported.get(node.id, getattr(builtins, node.id, None))
        if isinstance(node, ast.Attribute) and (owner := self.resolve(node.value)) is not None:
            return getattr(owner, node.attr, None)
        return None
