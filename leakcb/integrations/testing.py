"""`assert_no_leak`, for users' own tests."""

from __future__ import annotations

import time
from collections.abc import Callable

from leakcb.detection.curves import Curves
from leakcb.detection.series import Position
from leakcb.diagnosis.inspector import Inspector
from leakcb.diagnosis.suspects import RunLength, Suspect
from leakcb.engine.finding_tracker import FindingTracker
from leakcb.model.findings import LeakError
from leakcb.probes.sampler import Sampler
from leakcb.support.internal_errors import InternalErrors

_LEAST_STEPS = 20
_LOOKS = 24


def assert_no_leak(step_fn: Callable[[], object], *, steps: int = 200) -> None:
    """Call `step_fn()` `steps` times and raise `LeakError` if memory leaks, by the same rules as in a run.

    It looks at fixed steps, not by the clock, so a busy machine gives the same answer. It writes no files. Growth
    under 1 KiB a step passes, and so does growth that stops before the last step or that the code bounds.
    """
    __tracebackhide__ = True
    if not isinstance(steps, int) or steps < _LEAST_STEPS:
        raise ValueError(f"steps is {steps!r}; pass {_LEAST_STEPS} or more, so that growth can be told from warm-up")
    sampler, curves, ledger = Sampler({}, InternalErrors()), Curves(scale=1 / 8), FindingTracker(0)
    investigator = Inspector((), scale=1 / 8)
    gap = max(2, steps // _LOOKS)
    suspects: list[Suspect] = []
    try:
        for step in range(1, steps + 1):
            step_fn()
            investigator.watching.poll(step)
            readings = {**sampler.read_all(), **sampler.read()}
            at = Position(step, step, 0, time.perf_counter(), step, readings=readings)
            curves.add(at, readings)
            if (steps - step) % gap == 0:
                suspects = investigator.look(at, RunLength(), curves, {"step_fn": step_fn}, urgent=False)
                investigator.watching.begin(step, allowed=step < steps)
    finally:
        investigator.close()
        sampler.close()
    for suspect in suspects:
        if suspect.verdict == "leak" or suspect.leak_at_end:
            ledger.enter(suspect, "leak", at, RunLength(), None)
    if ledger.findings:
        raise LeakError("\n".join(map(str, ledger.findings)), ledger.findings)
