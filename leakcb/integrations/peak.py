"""`peak(fn)`: what uses the memory in a step that fits."""

from __future__ import annotations

from collections.abc import Callable

from leakcb.engine import excepthook
from leakcb.oom.explanation import explain
from leakcb.peak.measure import measure
from leakcb.peak.result import Peak
from leakcb.probes.sampler import Sampler
from leakcb.support import clock, console
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.oom_errors import comes_from_lack_of_memory
from leakcb.support.time_budget import Budgets


def peak(fn: Callable[[], object]) -> Peak:
    """Call `fn()` once, and return what the tensors' memory held at its peak, by kind, module and line.

    The peak is that of the CUDA device if the call allocates on one, and otherwise the host's. The call's results and
    torch's peak statistics are as without leakcb. If it runs out of memory, the error is explained and passes on.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function that runs one step, as in peak(lambda: step(x))")
    try:
        return measure(fn)
    except BaseException as error:
        if comes_from_lack_of_memory(error) and excepthook.is_new(error):
            _explain(error)
        raise


def _explain(error: BaseException) -> None:
    errors = InternalErrors()
    with errors.contained("explaining the out-of-memory error"):
        sampler = Sampler({}, Budgets(clock.default()), errors)
        readings = sampler.read_all()
        sampler.close()
        console.warn(f"leakcb: {explain(error, readings, sampler.devices).message}")
