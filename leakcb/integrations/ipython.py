"""`%load_ext leakcb`: the magics `%leakcb`, `%leakcb free` and `%%leakcb`."""

from __future__ import annotations

import ast
import contextlib
import gc
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from leakcb.heap import tree
from leakcb.heap.census import Census, take_census
from leakcb.heap.roots import Roots, find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.integrations import leftovers
from leakcb.model.findings import place
from leakcb.model.gauges import HOST
from leakcb.model.sizes import MIB, format_bytes
from leakcb.probes import devices, host, malloc
from leakcb.support import console, frames, shell
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.oom_errors import is_out_of_memory

Watch = Callable[[str], contextlib.AbstractContextManager[None]]
"""Given a policy, finds and watches the steps of the code that runs inside it."""

# Less than this is not worth a line.
_LEAST_SIZE = MIB
_MOST_NAMED = 3
_NO_VARIABLE = "(no variable found)"


def load(ipython: Any, watch: Watch) -> None:
    def leakcb(line: str, cell: str | None = None) -> None:
        """Find and free tensor memory.

        %leakcb            lists what holds it.
        %leakcb free       drops the outputs and the traceback that alone keep 1 MiB or more, and no variable of yours.
        %%leakcb [POLICY]  watches this cell for leaks, and lists what it leaves behind.
        """
        __tracebackhide__ = True  # IPython leaves such a call out of the traceback that it shows.
        if cell is not None:
            _watch_cell(ipython, cell, watch(line.strip() or "warn"))
        elif line.strip() == "free":
            _free()
        elif line.strip():
            raise UsageError(f"%leakcb takes no {line.strip()!r}; use %leakcb, %leakcb free, or %%leakcb on a cell")
        else:
            _show(take_census())

    ipython.register_magic_function(leakcb, "line_cell")
    unload(ipython)
    ipython.events.register("post_run_cell", _after_cell)


def unload(ipython: Any) -> None:
    with contextlib.suppress(ValueError):
        ipython.events.unregister("post_run_cell", _after_cell)


def _show(census: Census) -> None:
    if any(row.holder == _NO_VARIABLE and row.bytes >= _LEAST_SIZE for row in census.rows):
        note = "What has no variable may be uncollected garbage, which %leakcb free collects."
        census = Census(census.rows, (*census.notes, note))
    display(census)


def _after_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is None or not is_out_of_memory(error):
        return
    with InternalErrors().contained("looking at the traceback"):
        if pinned := _pinned():
            lines = ["leakcb: the error's traceback keeps the failed call's variables"]
            lines += _rows("Held by", pinned)
            lines += _rows("Fix", ["Run %leakcb free. The kernel needs no restart."])
            console.warn("\n".join(lines))


def _rows(label: str, texts: list[str]) -> list[str]:
    """The first few texts, of which only the first has the label."""
    return [f"  {'' if index else label:8} {text}" for index, text in enumerate(texts[:_MOST_NAMED])]


def _pinned() -> list[str]:
    """The variables that only a stored traceback keeps, the largest first."""
    with paused():
        roots = find_roots()
        live = [root for root in roots.first + roots.later if root[0] not in roots.stored and not root[0].library]
        top = Walk(Roots(live, [root for root in roots.later if root[0] in roots.stored])).top
        found = [
            (size, f"{tree.render((name,), [node])}   {format_bytes(size)} {place(memory)}")
            for name, node in top.children.items()
            if name in roots.stored
            for memory, size in tree.bytes_by_memory(node.total).items()
            if size >= _LEAST_SIZE
        ]
    return [text for _, text in sorted(found, reverse=True)]


def _free() -> None:
    before = take_census()
    levels = _levels()
    dropped = leftovers.drop_large()
    gc.collect()
    _empty_caches()
    after = take_census()
    now = _levels()

    falls = {memory: level - now.get(memory, level) for memory, level in levels.items()}
    back = [f"{format_bytes(fall)} came back {place(memory)}" for memory, fall in falls.items() if fall >= _LEAST_SIZE]
    names = ", ".join(f"{name} ({format_bytes(size)})" for name, size in dropped.items())
    freed = []
    for row in (before - after).rows:
        if row.bytes >= _LEAST_SIZE:
            holder = "uncollected garbage" if row.holder == _NO_VARIABLE else row.holder
            freed.append(f"{holder}   {format_bytes(row.bytes)}")
    lines = [f"leakcb: {', and '.join(back) or 'no memory came back'}"]
    lines += _rows("Dropped", [names or "nothing, since no output or traceback alone keeps 1 MiB"])
    lines += _rows("Freed", freed)
    lines.append("These still hold tensors:" if after.rows else "Nothing holds any tensor now.")
    print("\n".join(lines))
    if after.rows:
        display(after)


def _in_use() -> list[devices.Device]:
    return [device for kind in devices.KINDS.values() for device in kind.in_use()]


def _levels() -> dict[str, float]:
    """What the process has taken from the system, in each memory."""
    with contextlib.closing(host.Resident()) as resident:
        levels: dict[str, float] = {HOST: resident()[HOST.used]}
    for device in _in_use():
        readings, memory = device.read(), device.memory
        levels[memory] = readings.get(memory.reserved, readings.get(memory.driver, readings.get(memory.allocated, 0)))
    return levels


def _empty_caches() -> None:
    for device in _in_use():
        device.empty_cache()
    malloc.trim_heap()


def _watch_cell(ipython: Any, cell: str, watching: contextlib.AbstractContextManager[None]) -> None:
    __tracebackhide__ = True
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(watching)
        except (ValueError, OSError) as error:
            raise UsageError(f"%%leakcb: {error}") from None
        before = _lasting()
        # The first line is left blank, so that the others keep the numbers that the user sees.
        blank_lines = 1 + len(cell) - len(cell.lstrip("\n"))
        code = ipython.transform_cell(cell).lstrip("\n")
        _run(ipython, "\n" * blank_lines + code)
    change = _lasting() - before
    if rows := tuple(row for row in change.rows if abs(row.bytes) >= _LEAST_SIZE):
        print("leakcb: what this cell has changed:")
        display(Census(rows, change.notes))


def _lasting() -> Census:
    """A Trainer that the cell has replaced is garbage, which would otherwise be counted as a gain."""
    gc.collect()
    return take_census()


def _run(ipython: Any, code: str) -> None:
    """Not through `run_cell`, which would show an error itself and let the cells after this one run."""
    __tracebackhide__ = True
    numbers = [number for file, _ in frames.running_lines() if (number := shell.cell_number(file)) is not None]
    file = ipython.compile.cache(code, numbers[-1] if numbers else ipython.execution_count, raw_code=code)
    module = ipython.compile.ast_parse(code, file)
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    exec(ipython.compile(module, file, "exec"), ipython.user_global_ns, ipython.user_ns)
    if last is not None:
        exec(ipython.compile(ast.Interactive([last]), file, "single"), ipython.user_global_ns, ipython.user_ns)
