"""How much host memory it takes to write a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

from leakcb.heap import tree
from leakcb.heap.walk import paused
from leakcb.oom.calls import LIGHTNING, Calls
from leakcb.oom.survey import Survey

_SURVEY_SECONDS = 0.15
# A `BytesIO` grows by an eighth more than it needs.
_OVERALLOCATION = 1.125


def measure(seeds: Mapping[str, object]) -> float:
    """Lightning builds the whole file in memory. Others write tensor by tensor, but may copy the weights first."""
    with paused():
        survey = Survey(Calls(None), seeds, None, _SURVEY_SECONDS, in_depth=False)
        kinds = (tree.PARAMETERS, tree.OPTIMIZER) if survey.calls.framework == LIGHTNING else (tree.PARAMETERS,)
        held = [each for each in survey.inventory.held.values() if each.kind in kinds]
        return _OVERALLOCATION * sum(each.size for each in held)
