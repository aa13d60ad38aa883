"""Where walks start: the names that the user would use, best first."""

from __future__ import annotations

import linecache
import logging
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from leakcb.heap import vocabulary
from leakcb.support import frames, shell, user_code

# These globals of libraries are walked in every run. Others are found when memory grows without a holder.
_REGISTRIES = {
    "torch.nn.modules.module": tuple(
        f"_global_{when}_hooks" for when in ("forward", "forward_pre", "backward", "backward_pre")
    ),
    "torch.optim.optimizer": ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
    "torch.fx.graph_module": ("_loader",),
    "sys": ("last_traceback",),
}
# A logger with more handlers than this may be gaining one at every call of a set-up function.
_USUAL_HANDLERS = 3
# Libraries make a logger for each of their modules, which comes to a few hundred.
_USUAL_LOGGERS = 2000


class Scope(NamedTuple):
    """A function, as its source identifies it."""

    file: str
    line: int
    name: str


class Name(NamedTuple):
    """The first part of a path."""

    text: str
    scope: Scope | None = None
    library: bool = False


@dataclass
class Roots:
    """The objects to start from. `later` has poorer or passing names, so it only gets what `first` does not reach."""

    first: list[tuple[Name, Any]] = field(default_factory=list)
    later: list[tuple[Name, Any]] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    """The user's source files."""
    callers: dict[Scope, list[tuple[str, int]]] = field(default_factory=dict)
    """For each running function of the user's, the lines that called it."""
    calls: list[frames.Call] = field(default_factory=list)
    """The running calls of the user's code, in all threads."""
    marks_epochs: bool = False
    """Whether the running code calls `epoch_end` somewhere."""
    stored: set[Name] = field(default_factory=set)
    """The variables of calls that an error has ended, which only the interpreter's copy of its traceback keeps."""
    history: set[Name] = field(default_factory=set)
    """The names under which IPython keeps the values of earlier cells."""

    def add_calls(self, calls: Iterable[frames.Call], *, main: bool) -> None:
        outer: list[tuple[str, int]] = []
        for call in calls:
            code = call.code
            scope = scope_of(code)
            if user_code.is_user_file(code.co_filename):
                self.files.add(code.co_filename)
                self.callers.setdefault(scope, list(outer))
                self.calls.append(call)
                self.marks_epochs |= "epoch_end" in code.co_names
                outer.append((code.co_filename, call.line))
                for name, value in call.variables:
                    wave = self.first if main and name not in ("self", "cls") else self.later
                    wave.append((Name(name, scope), value))
            elif main and outer:  # This may be a Trainer's loop that is gathering predictions.
                self.later += [(Name(name, scope, True), value) for name, value in call.variables]


def scope_of(code: types.CodeType) -> Scope:
    return Scope(code.co_filename, code.co_firstlineno, code.co_name)


def find_roots(seeds: Mapping[str, object] | None = None, error: BaseException | None = None) -> Roots:
    """`seeds` are objects with a given name, such as the model; the calls that `error` has left count as running."""
    roots = Roots(first=[(Name(name), value) for name, value in (seeds or {}).items()])
    running = frames.running_calls() + ([] if error is None else frames.traceback_calls(error))
    spaces = {id(c.namespace): ("", c.namespace) for c in running if user_code.is_user_file(c.code.co_filename)}
    for name in user_code.loaded_modules()[1]:
        module = sys.modules.get(name)
        space, main = user_code.namespace(module), module is sys.modules.get("__main__")
        spaces[id(space)] = ("" if main else f"{name.rpartition('.')[2]}.", space)
    for prefix, space in spaces.values():
        if type(file := space.get("__file__")) is str:
            roots.files.add(file)
        named = [(name, value) for name, value in list(space.items()) if type(name) is str]
        # In IPython, `Out` is a better name than `_oh`.
        for name, value in sorted(named, key=lambda item: item[0].startswith("_")):
            if name == "__warningregistry__":
                roots.later.append((Name(prefix + name, library=True), value))
            elif not (name.startswith("__") and name.endswith("__") and name.strip("_")):
                roots.first.append((Name(prefix + name), value))
    # A service's steps come from any thread, and a variable must get the same name whichever of them looks.
    roots.add_calls(frames.main_thread_calls(), main=True)
    roots.add_calls(running, main=True)
    for calls in frames.other_threads_calls():
        roots.add_calls(calls, main=False)
    ended = Roots()
    for stored in shell.stored_errors():
        ended.add_calls(frames.traceback_calls(stored), main=False)
    roots.stored = {name for name, _ in ended.later} - {name for name, _ in roots.first + roots.later}
    roots.later += ended.later
    roots.files |= ended.files
    roots.history = set(map(Name, shell.history_names()))
    for module_name, names in _REGISTRIES.items():
        space = user_code.namespace(sys.modules.get(module_name))
        roots.later += [(Name(f"{module_name}.{name}", library=True), space.get(name)) for name in names]
    if pyplot := user_code.namespace(sys.modules.get("matplotlib._pylab_helpers")).get("Gcf"):
        roots.later.append((Name("matplotlib._pylab_helpers.Gcf.figs", library=True), vars(pyplot).get("figs")))
    # leakcb itself reads files through linecache, so only generated code is followed there.
    # An entry of one item has no text yet.
    cached = linecache.cache.copy().items()
    generated = {file: entry for file, entry in cached if str(file).startswith("<") and len(entry) > 1}
    if len(logging.Logger.manager.loggerDict) > _USUAL_LOGGERS:
        roots.later.append((Name("logging.root.manager.loggerDict", library=True), logging.Logger.manager.loggerDict))
    roots.later.append((Name("linecache.cache", library=True), generated))
    for name, logger in [("", logging.root), *list(logging.Logger.manager.loggerDict.items())]:
        handlers = vars(logger)["handlers"] if type(logger) in (logging.Logger, logging.RootLogger) else ()
        if len(handlers) > _USUAL_HANDLERS:
            roots.later.append((Name(f"{vocabulary.logger_expression(name)}.handlers", library=True), handlers))
    return roots
