"""Finds the line that adds to a holder, and what else the code does with it."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Hashable

from leakcb.code import code_reading, source
from leakcb.code.code_reading import Program
from leakcb.code.holder_usage import HolderUsage
from leakcb.code.sighting import UNSEEN, Sighting
from leakcb.leaks.holders import kinds
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.model.findings import Location
from leakcb.support import pause

_MOST_REMEMBERED = 256
_LONGEST_VALUE = 60
# Code that was left unread is tried again if other holders had used more than this share of the effort,
# or much of the time was gone.
_FAIR_START = 0.25


class Locator:
    """Remembers what it has read, since reading code is slow."""

    def __init__(self) -> None:
        self._usages: dict[Hashable, HolderUsage] = {}

    def locate(
        self,
        program: Program,
        group: HolderGroup,
        seen: Sighting = UNSEEN,
        kind: kinds.HolderKind | None = None,
    ) -> tuple[HolderUsage, Location | None]:
        path, nodes = group.lead.path, group.lead.nodes
        if group.known and not group.known.entry.watchable:
            seen = UNSEEN
        if len(self._usages) > _MOST_REMEMBERED:
            self._usages.clear()
        usage, seen_at = self._usages.get((path, seen)), seen.line
        if usage is None:
            had_its_chance = program.effort.share_spent < _FAIR_START and pause.has_time_for_a_search()
            usage = code_reading.usage_of(program, path, nodes, seen, group.filled_field())
            if had_its_chance or not usage.unread:
                self._usages[path, seen] = usage
        if kind in (kinds.GRAPHS, kinds.VIEWS, kinds.SHARED_TENSORS):
            usage = dataclasses.replace(usage, sites=code_reading.keeping_graphs(usage.sites))
        where = code_reading.choose_location(usage, seen_at, sure=code_reading.owned_by_user(path, nodes))
        added_by = group.known.entry.added_by if group.known else kind.added_by if kind else ""
        if added_by and not seen_at and (where is None or kind is kinds.HOOKS or group.known):
            name, homes = code_reading.short_name(path, nodes), code_reading.home_files(path, nodes)
            call = code_reading.first_call(program, added_by, holder=name, homes=homes)
            if where is None or kind is kinds.HOOKS or (call and name in call.source):
                where = call
        return usage, where


def stored_value(where: Location | None) -> str:
    """The expression that the line stores, if a method can be called on it."""
    statements = source.parse(where.source).body if where else []
    if where is None or len(statements) != 1:
        return ""
    value = getattr(statements[0], "value", None)
    if isinstance(statements[0], ast.Expr):
        adds = source.identifier(getattr(value, "func", None)) in ("append", "appendleft", "add", "put")
        value = value.args[0] if isinstance(value, ast.Call) and adds and value.args else None
    if not isinstance(value, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp)):
        return ""
    text = ast.get_source_segment(where.source, value) or ""
    if len(text) > _LONGEST_VALUE or source.identifier(getattr(value, "func", None)) in ("dict", "list", "tuple"):
        return ""
    return f"({text})" if isinstance(value, (ast.BinOp, ast.UnaryOp)) else text
