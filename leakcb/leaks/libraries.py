"""Completes evidence whose line is in an installed library, with the package and the user's call that leads there.

A detector need only give the library's line as its location, and its `Wording` a `way_round`.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re
from dataclasses import replace
from pathlib import Path

from leakcb.code import source
from leakcb.code.line_finder import LineFinder
from leakcb.leaks.inspection import Detection
from leakcb.model.advice import Advice
from leakcb.model.evidence import Evidence
from leakcb.model.findings import Location
from leakcb.model.gauges import WORKERS
from leakcb.support import frames, user_code

_AFTER_CALL = "after that call"
# Where one call of the user's runs the whole loop, the module that runs it says which hook follows each step.
_HOOKS = {
    "lightning.": "in a callback's on_train_batch_end",
    "pytorch_lightning.": "in a callback's on_train_batch_end",
    "transformers.trainer": "in a callback's on_step_end",
}
_IN_SOME_HOOK = "after each step, from a callback"


class Libraries:
    """Asks for a watch of each such line, since only that shows which of the user's calls leads to it."""

    def __init__(self, lines: LineFinder) -> None:
        self._lines = lines
        self._asked: set[frames.Line] = set()

    def complete(self, detection: Detection, *, may_wait: bool) -> None:
        """Evidence on a new line is held back for one inspection, so that its first message has the call."""
        for index, evidence in enumerate(detection.evidence):
            where = evidence.location
            # A worker has completed its own evidence.
            if where is None or not user_code.is_installed(where.file) or evidence.root == WORKERS:
                continue
            line = where.file, where.line
            if where.caller is None:
                self._lines.request_callers(line)
                if may_wait and line not in self._asked:
                    evidence = replace(evidence, significant=False)
                    detection.look_again = True
            where = replace(where, package=package_of(where.file), caller=where.caller or self._caller(line))
            detection.evidence[index] = replace(evidence, location=where, advice=self._advice(evidence, where))
        self._asked.update((each.location.file, each.location.line) for each in detection.evidence if each.location)

    def _advice(self, evidence: Evidence, where: Location) -> Advice | None:
        # An adopted package that no script is seen to call is the user's own program.
        if evidence.advice is None or (where.caller is None and user_code.is_user_file(where.file)):
            return evidence.advice
        when = self._when(where.caller)
        path = evidence.advice.path or (evidence.holder or evidence.advice.name).partition(" in ")[0]
        line = where.caller.source if where.caller and when == _AFTER_CALL else ""
        name = source.spelled(path, line)
        siblings = evidence.advice.siblings
        if siblings and name.startswith("self."):  # The call is inside the model, or another object of the user's.
            is_layers = siblings.among.endswith(".modules()")
            siblings = siblings._replace(among="self.modules()" if is_layers else source.spelled(siblings.among, line))
        return replace(evidence.advice, name=name, when=when, siblings=siblings)

    def _caller(self, line: frames.Line) -> Location | None:
        callers = self._lines.seen(line).callers
        return source.location(*callers[0], hint=len(callers) > 1) if callers else None

    def _when(self, caller: Location | None) -> str:
        if caller is None:
            return "after each step"
        line = caller.file, caller.line
        # A call that is still running, and that no watch has seen to begin, is not made again at each step.
        if line not in frames.running_lines() or self._lines.has_run(line):
            return _AFTER_CALL
        running = frames.running_modules()
        hooks = (hook for module, hook in _HOOKS.items() if any(each.startswith(module) for each in running))
        return next(hooks, _IN_SOME_HOOK)


@functools.lru_cache(maxsize=64)
def package_of(file: str) -> str:
    """The name and version of the distribution that installed this file, or else the name that it is imported by."""
    found = re.fullmatch(r"(.*(?:site|dist)-packages).(.+)", file)
    if found is None:
        return ""
    folder, inner = found[1], Path(found[2])
    for distribution in importlib.metadata.distributions(path=[folder]):
        if f"\n{inner.as_posix()}," in f"\n{distribution.read_text('RECORD')}":
            return f"{distribution.name} {distribution.version}"
    return inner.parts[0].removesuffix(".py")
