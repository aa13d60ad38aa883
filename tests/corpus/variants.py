"""Cuts a case down to its fault or to its repair."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any, NamedTuple


class Variant(NamedTuple):
    source: str
    origins: dict[int, set[str]]
    """For each line of `source`, the case's lines that it came from."""


class ChooseBranch(ast.NodeTransformer):
    """Replaces the `leaky` switch by a constant and drops the code that it rules out."""

    def __init__(self, leaky: bool) -> None:
        self.leaky = leaky

    def visit(self, node: Any) -> Any:
        node = self.generic_visit(node)
        match node:
            case ast.Name(id="leaky", ctx=ast.Load()) | ast.Attribute(attr="leaky", ctx=ast.Load()):
                return ast.copy_location(ast.Constant(self.leaky), node)
            case ast.UnaryOp(op=ast.Not(), operand=ast.Constant(value=bool(value))):
                return ast.copy_location(ast.Constant(not value), node)
            case ast.BoolOp(op=op, values=[ast.Constant(value=bool(value)) as first, second]):
                return first if value == isinstance(op, ast.Or) else second
            case ast.If(test=ast.Constant(value=bool(value))) | ast.IfExp(test=ast.Constant(value=bool(value))):
                return (node.body if value else node.orelse) or ast.copy_location(ast.Pass(), node)
        return node


def variant_of(case: Path, leaky: bool) -> Variant:
    original = case.read_text().splitlines()
    tree = ChooseBranch(leaky).visit(ast.parse("\n".join(original)))
    source = ast.unparse(tree) + "\n"
    origins: dict[int, set[str]] = {}
    for old, new in zip(ast.walk(tree), ast.walk(ast.parse(source)), strict=True):
        if hasattr(new, "lineno"):
            origins.setdefault(new.lineno, set()).add(original[old.lineno - 1].strip())
    return Variant(source, origins)
