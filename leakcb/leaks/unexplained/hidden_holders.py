"""The catalogue's holders that live in torch's C++, where no walk reaches. Each is known by a sign that it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from leakcb.code import code_reading
from leakcb.detection.series import Rise
from leakcb.heap import graphs, search, tensors
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue import hidden
from leakcb.leaks.catalogue.entry import GrowthKind, KnownHolder
from leakcb.leaks.inspection import Detection, Detector, Inspection
from leakcb.leaks.unexplained.detector import key_of
from leakcb.leaks.unexplained.residual import Residual
from leakcb.model.advice import Advice
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST, Memory
from leakcb.model.sizes import format_bytes
from leakcb.support import torch_private

# The count must rise twice in a row, since one rise may be a model that is being set up.
_RISES = 2
_MOST_COUNTS = 12
# So many of the tensors that nothing reaches are checked for a graph that keeps them.
_CHECKED_GRAPHS = 24


def _unreached(inspection: Inspection) -> list[torch.Tensor]:
    """The tensors that require grad and that no variable leads to."""
    found = search.instances(search.newest_objects(), torch.Tensor)
    return [each for each in found if tensors.requires_grad(each) and not inspection.walk.reached(each)]


def _cached_leaves(inspection: Inspection) -> int:
    """The cast copy's graph refers to its leaf, so C++ holds each leaf beside its Python object."""
    leaves = [each for each in _unreached(inspection) if not tensors.has_graph(each)]
    return sum((torch_private.tensor_use_count(each) or 0) > 1 for each in leaves)


def _self_saved_outputs(inspection: Inspection) -> int:
    outputs = [each for each in _unreached(inspection) if tensors.has_graph(each)]
    checked = outputs[:: max(1, len(outputs) // _CHECKED_GRAPHS)]
    return len(outputs) if any(map(graphs.saves_itself, checked)) else 0


@dataclass(frozen=True)
class _Sign:
    """While `is_on` holds and memory grows without a holder, a `count` that keeps rising shows the entry at work."""

    entry: KnownHolder
    cause: str
    is_on: Callable[[Inspection], bool]
    count: Callable[[Inspection], int]
    least_size: float
    host_only: bool = False


_SIGNS = (
    _Sign(
        hidden.AUTOCAST,
        "tensor_accumulation",
        lambda _: torch_private.autocast_is_caching(),
        _cached_leaves,
        thresholds.LEAST_SIZE,
    ),
    _Sign(
        hidden.PACKED_OUTPUTS,
        "reference_cycle",
        lambda inspection: bool(inspection.program.sources.calls(hidden.PACKED_OUTPUTS.added_by)),
        _self_saved_outputs,
        thresholds.LEAST_SIZE,
    ),
    _Sign(
        hidden.PROFILER,
        "native_heap",
        lambda _: torch_private.profiler_is_recording(),
        lambda inspection: inspection.at.step,
        thresholds.UNATTRIBUTED_SIZE,
        host_only=True,
    ),
)


@dataclass
class _Tally:
    """What has been counted of one sign."""

    last: int | None = None
    rises: int = 0
    counts: int = 0
    where: Location | None = None


class HiddenHolders(Detector):
    """Runs before the search for other growth without a holder, which it spares."""

    def __init__(self) -> None:
        self._residuals: dict[Memory, Residual] = {}
        self._tallies = {sign: _Tally() for sign in _SIGNS}

    def examine(self, inspection: Inspection) -> Detection:
        detection = Detection()
        rises: dict[Memory, Rise] = {}
        for memory in inspection.memories:
            rise = self._residuals.setdefault(memory, Residual(memory)).update(inspection, disturbed=False)
            if rise and rise.size >= thresholds.SEARCH_SIZE and not _has_holder(inspection, memory, rise):
                rises[memory] = rise
        for sign in _SIGNS:
            own = {memory: rise for memory, rise in rises.items() if memory == HOST or not sign.host_only}
            if own and self._confirms(inspection, detection, sign):
                evidence = _evidence(inspection, sign, own, self._tallies[sign].where)
                detection.evidence.append(evidence)
                detection.look_again |= not evidence.significant
                break
        return detection

    def _confirms(self, inspection: Inspection, detection: Detection, sign: _Sign) -> bool:
        tally = self._tallies[sign]
        if inspection.final:  # the block may have ended with the loop
            return tally.rises >= _RISES
        if not sign.is_on(inspection):
            tally.last, tally.rises = None, 0
        elif tally.rises < _RISES and tally.counts < _MOST_COUNTS:
            before, tally.last = tally.last, sign.count(inspection)
            tally.rises = tally.rises + 1 if before is not None and tally.last > before else 0
            tally.counts += 1
            detection.look_again |= tally.last > 0
            if tally.rises == _RISES:
                tally.where = code_reading.first_call(inspection.program, sign.entry.added_by)
        return tally.rises >= _RISES


def _has_holder(inspection: Inspection, memory: Memory, rise: Rise) -> bool:
    holders = [each for each in inspection.found if memory in each.rates or each.cause == "autograd_graph"]
    claimed = sum(each.rates.get(memory, 0) for each in holders)
    return any(each.unmeasured for each in holders) or rise.rate < thresholds.EXPLAINED_SHARE * claimed


def _evidence(inspection: Inspection, sign: _Sign, rises: dict[Memory, Rise], where: Location | None) -> Evidence:
    rise, entry = max(rises.values(), key=lambda each: each.size), sign.entry
    behaviour = Behaviour(never_intended=True)
    if entry.growth is not GrowthKind.NEVER_INTENDED:
        waits = inspection.awaits_boundary(rise.epochs) and not inspection.run_length.only_epoch
        outlived = rise.epochs >= thresholds.EPOCHS_OUTLIVED
        behaviour = Behaviour(unbounded=True, outlived=outlived, expected_end=ExpectedEnd() if waits else None)
    significant = inspection.urgent or rise.size >= sign.least_size * inspection.scale
    return Evidence(
        # Growth without a holder is one finding in each memory, which this explains.
        frozenset([entry.name, *(key for memory in rises for key in key_of(memory))]),
        sign.cause,
        {memory: each.rate for memory, each in rises.items()},
        rise.first.at,
        rise.steps,
        behaviour,
        significant,
        holder=entry.name,
        location=where,
        contents=f"about {format_bytes(rise.size)}, inside torch",
        advice=Advice(entry.wording),
        trains=rise.trains,
        unmeasured=True,
    )
