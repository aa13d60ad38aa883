"""Whether the user's code will cut a result off from its graph, as a metric does, so that no backward reaches it."""

from __future__ import annotations

import ast
from typing import Any

from leakcb.code import source
from leakcb.code.source import FUNCTIONS, SyntaxNode
from leakcb.heap.objects import Reader
from leakcb.oom.calls import Calls, is_users, module_of, variable
from leakcb.support.frames import Call

# No gradient passes through these methods and attributes, nor through these functions.
_METHODS = ("item", "tolist", "detach", "data", "argmax", "argmin", "argsort", "indices", "shape", "size")
_FUNCTIONS = ("float", "int", "argmax", "argmin", "argsort")
# A result is followed through this many assignments.
_DEPTH = 4


def is_variable_cut_off(name: str, call: Call, calls: Calls) -> bool:
    """It is false wherever the source leaves a doubt."""
    stopped = calls.stopped(call)
    if stopped.statement is None or stopped.origin(name) is None:
        return False
    reads = _reads(name, stopped.statement)
    return bool(reads) and all(_is_cut(each, _DEPTH) for each in reads)


def is_forward_cut_off(calls: Calls) -> bool:
    """For the result that the running module has yet to give."""
    if not calls.forwards:
        return False
    depth = calls.depth_of(calls.forwards[0])
    before, inside = calls.all[:depth], filter(is_users, calls.all[depth:])
    if any(calls.stopped(call).reaches_backward(this_round=False) for call in inside):
        return False  # The module takes a gradient itself, as one that predicts forces does.
    caller = next((call for call in reversed(before) if not module_of(call).startswith("torch.")), None)
    statement = calls.stopped(caller).statement if caller and is_users(caller) else None
    if caller is None or statement is None:
        return False
    module, reader = variable(calls.forwards[0], "self"), Reader()
    nodes = (each for each in ast.walk(statement.node) if isinstance(each, ast.Call))
    own = [SyntaxNode(statement.file, each) for each in nodes if _value(each.func, caller, reader) is module]
    return bool(own) and all(_is_cut(place, _DEPTH) for place in own)


def _value(node: ast.AST, call: Call, reader: Reader) -> Any:
    """What a name or a chain of attributes stands for, read without running any code."""
    if isinstance(node, ast.Name):
        return dict(call.variables).get(node.id, dict.get(call.namespace, node.id))
    if isinstance(node, ast.Attribute):
        own = reader.variables(_value(node.value, call, reader))
        children = own.get("_modules")
        return own.get(node.attr, children.get(node.attr) if isinstance(children, dict) else None)
    return None


def _is_cut(place: SyntaxNode, depth: int) -> bool:
    for child, parent in place.within_function():
        if isinstance(parent, ast.Compare) or (isinstance(parent, ast.Attribute) and parent.attr in _METHODS):
            return True
        if isinstance(parent, ast.Call) and child is not parent.func and source.identifier(parent.func) in _FUNCTIONS:
            return True
        if isinstance(parent, ast.NamedExpr):
            return False
        if isinstance(parent, ast.stmt):
            targets = parent.targets if isinstance(parent, ast.Assign) else []
            names = [each.id for each in targets if isinstance(each, ast.Name)]
            if not depth or len(names) != 1 or len(targets) != 1:
                return False
            reads = _reads(names[0], place)
            return bool(reads) and all(_is_cut(each, depth - 1) for each in reads)
    return False


def _reads(name: str, beside: SyntaxNode) -> list[SyntaxNode]:
    """Everywhere in the function, since a loop may bring an earlier line round again."""
    function = beside.enclosing(FUNCTIONS)
    names = (each for each in ast.walk(function.node if function else beside.file.tree) if isinstance(each, ast.Name))
    return [SyntaxNode(beside.file, each) for each in names if each.id == name and isinstance(each.ctx, ast.Load)]
