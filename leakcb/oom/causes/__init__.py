"""Decides why memory ran out. Each cause is a function that gives a `Diagnosis`, or None if it does not apply."""

from __future__ import annotations

from leakcb.oom.causes import growth, outside, size, waste
from leakcb.oom.diagnosis import Diagnosis
from leakcb.oom.failure_state import FailureState

# The first that applies is taken, so a cause that names a fault comes before one of mere size.
_FROM_THE_PAST = (growth.graph_cache, growth.over_steps, outside.shared_memory)
_FROM_THE_SIZES = (
    outside.other_users,
    growth.in_unmarked_loop,
    growth.in_comprehension,
    outside.fragmentation,
    waste.unused_variable,
    waste.needless_graph,
    size.model_state,
    size.outsized_batch,
    size.large_tensor,
    size.activations,
    size.large_variable,
    size.inference,
)


def diagnose(failure: FailureState) -> Diagnosis:
    # With no size in the error and no tensor in the memory, there is nothing to weigh.
    for test in _FROM_THE_PAST + (_FROM_THE_SIZES if failure.room else ()):
        if diagnosis := test(failure):
            return diagnosis
    return Diagnosis("unknown", "the cause is not clear from what is left of the step")
