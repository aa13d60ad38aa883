"""Whether a line that stores tensors may be given plain numbers too, on which a tensor's method would raise."""

from __future__ import annotations

from leakcb.code import source
from leakcb.code.bytecode.routine import VARIABLES, Expr, Op, Routine
from leakcb.code.effort import UnreadCodeError
from leakcb.code.live_code import LiveCode
from leakcb.model.findings import Location
from leakcb.support.frames import Line

_MOST_DEPTH = 5


def takes_numbers(code: LiveCode, where: Location) -> bool:
    """For the value that this line stores or adds. A meter that is given each statistic of a dict in turn is one."""
    try:
        return _stores_numbers(code, (where.file, where.line))
    except UnreadCodeError:
        return True


def _stores_numbers(code: LiveCode, line: Line) -> bool:
    routines = map(code.functions.routine, code.functions.on_line(line))
    for routine, statement in (site for each in routines for site in each.sites() if site.line == line):
        value = statement.value
        if statement.target:
            stored = value.parts[1:] if statement.is_augmented else (value,)
        else:
            stored = value.arguments[:1] if value.callee in source.ADDING else ()
        if any(_may_be_number(code, routine, each) for each in stored):
            return True
    return False


def _may_be_number(code: LiveCode, routine: Routine, expr: Expr, depth: int = _MOST_DEPTH) -> bool:
    if expr.op in (Op.ARITHMETIC, Op.UNARY):
        # An attribute beside a variable is mostly a setting, such as a weight.
        operands = [part for part in expr.parts if part.op is not Op.ATTRIBUTE] or expr.parts
        return all(_may_be_number(code, routine, part, depth) for part in operands)
    if expr.op is Op.EITHER:
        return any(_may_be_number(code, routine, part, depth) for part in expr.parts)
    if expr.op is Op.FIELD:
        return _may_be_number(code, routine, expr.parts[0], depth)
    if expr.op is Op.ITEM:
        return expr.parts[1].op in VARIABLES
    if expr.op is Op.ELEMENT:
        return expr.parts[0].calls("items", "values")
    if expr.op is Op.CONSTANT:
        return type(expr.value) in (int, float, tuple)
    if expr.op is Op.ATTRIBUTE and depth:
        stores = (site for site in code.functions.stores(routine, expr) if site.routine.is_users)
        return any(_may_be_number(code, site.routine, site.statement.value, depth - 1) for site in stores)
    if expr.op is not Op.LOCAL:
        return expr.callee in ("item", "len") or (expr.callee == "float" and not expr.receiver)
    if not depth:
        return False
    sources = [(routine, each) for each in routine.assigned(expr) if expr.name not in each.names()]
    for caller, statement in code.functions.callers(routine) if expr.name in routine.parameters else ():
        callees = code.callees(caller, statement.value)
        sources += [(caller, given[expr.name]) for each, given in callees if each is routine and expr.name in given]
    return any(_may_be_number(code, owner, each, depth - 1) for owner, each in sources)
