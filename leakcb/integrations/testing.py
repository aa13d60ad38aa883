"""`assert_no_leak`, for users' own tests."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

from leakcb.engine.engine import Engine
from leakcb.engine.loop import Loop
from leakcb.model.findings import LeakError, describe_unexplained
from leakcb.model.position import RunLength
from leakcb.policy.schema import TRIGGERS, Policy
from leakcb.support.clock import SimulatedClock

_LEAST_STEPS = 20
_LEAST_INSPECTIONS = 24


class _Calls(Loop):
    """A few hundred calls of one function, in which a leak of a KiB a step has to show."""

    scale = 1 / 8

    def __init__(self, step_fn: Callable[[], object], steps: int) -> None:
        self._step_fn = step_fn
        self.inspect_every = max(2, steps // _LEAST_INSPECTIONS)

    def ranks(self) -> tuple[int, int]:
        return 0, 1

    def run_length(self, phase: str) -> RunLength:
        """The calls stand for a loop with no end, after which nothing could use what they keep."""
        return RunLength(serves=True)

    def seeds(self) -> Mapping[str, object]:
        return {"step_fn": self._step_fn}


def assert_no_leak(step_fn: Callable[[], object], *, steps: int = 200) -> None:
    """Call `step_fn()` `steps` times and raise `LeakError` if memory leaks, by the same rules as in a run.

    It goes by steps and not by the clock, so a busy machine gives the same answer. It writes no files. Growth under
    1 KiB a step passes, and so does growth that stops before the last step or that the code bounds. Growth
    for which no explanation is found gives a `RuntimeWarning` with its size.
    """
    __tracebackhide__ = True
    if not isinstance(steps, int) or steps < _LEAST_STEPS:
        raise ValueError(f"steps is {steps!r}; pass {_LEAST_STEPS} or more, so that growth can be told from warm-up")
    silent = Policy(dict.fromkeys(TRIGGERS, ()))
    clock = SimulatedClock(work_is_free=True)
    engine = Engine(silent, None, _Calls(step_fn, steps), clock=clock, embedded=True)
    try:
        for _ in range(steps):
            step_fn()
            engine.step("train")
        engine.end()
    finally:
        engine.end("error")
    if leaks := [finding for finding in engine.growing_at_end if finding.status == "leak"]:
        raise LeakError("\n".join(map(str, leaks)), leaks)
    if engine.errors.has_told("starting", "watching", "diagnosis"):
        raise RuntimeError("leakcb could not check for a leak, since its own work failed; see the warning above")
    unknown = [each for each in engine.growing_at_end if each.cause in ("unknown", "native_heap")]
    sizes = {each.memory: float(each.bytes_per_step * (steps - each.since_step)) for each in unknown}
    sizes.update(engine.unexplained)
    if sizes:
        warnings.warn(f"leakcb: no leak found, but {describe_unexplained(sizes)}", RuntimeWarning, stacklevel=2)
