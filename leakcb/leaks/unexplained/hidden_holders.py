"""The catalogue's holders that live in torch's C++, where no walk reaches. Each is known by a sign that it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from leakcb.code import code_reading
from leakcb.detection.series import Rise
from leakcb.heap import tensors, tracked
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue import hidden
from leakcb.leaks.catalogue.entry import GrowthKind, KnownHolder
from leakcb.leaks.inspection import Detection, Inspection
from leakcb.leaks.unexplained.residual import key_of
from leakcb.model.advice import Advice
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST, Memory
from leakcb.model.sizes import format_bytes
from leakcb.support import torch_private

# The count must rise twice in a row, since one rise may be a model that is being set up.
_RISES = 2
_MOST_COUNTS = 12


def _unreached(inspection: Inspection) -> list[torch.Tensor]:
    """The tensors that require grad and that no variable leads to."""
    found = tracked.instances(tracked.newest_objects(), torch.Tensor)
    return [each for each in found if tensors.requires_grad(each) and not inspection.walk.reached(each)]


def _cached_leaves(inspection: Inspection) -> int:
    """The cast copy's graph refers to its leaf, so C++ holds each leaf beside its Python object."""
    leaves = [each for each in _unreached(inspection) if not tensors.has_graph(each)]
    return sum((torch_private.tensor_use_count(each) or 0) > 1 for each in leaves)


@dataclass(frozen=True)
class _Sign:
    """While `is_on` holds and memory grows without a holder, a `count` that keeps rising shows the entry at work."""

    entry: KnownHolder
    cause: str
    is_on: Callable[[Inspection], bool]
    count: Callable[[Inspection], int]
    least_size: float = thresholds.LEAST_SIZE
    host_only: bool = False


_SIGNS = (
    _Sign(
        hidden.AUTOCAST,
        cause="tensor_accumulation",
        is_on=lambda _: torch_private.autocast_is_caching(),
        count=_cached_leaves,
    ),
    _Sign(
        hidden.PROFILER,
        cause="native_heap",
        is_on=lambda _: torch_private.profiler_is_recording(),
        count=lambda inspection: inspection.at.step,
        least_size=thresholds.UNATTRIBUTED_SIZE,
        host_only=True,
    ),
)


@dataclass
class _SignCounts:
    """What has been counted of one sign."""

    last: int | None = None
    rises: int = 0
    taken: int = 0
    where: Location | None = None

    def take(self, inspection: Inspection, sign: _Sign) -> bool:
        """Count the sign again if that can still tell something. Return whether there was anything to count."""
        if not sign.is_on(inspection):
            self.last = None
            self.rises = 0
            return False
        if self.rises >= _RISES or self.taken >= _MOST_COUNTS:
            return False
        count = sign.count(inspection)
        has_risen = self.last is not None and count > self.last
        self.rises = self.rises + 1 if has_risen else 0
        self.last = count
        self.taken += 1
        if self.rises == _RISES:
            self.where = code_reading.first_call(inspection.program, sign.entry.added_by)
        return count > 0


class HiddenHolders:
    """Growth that one of these explains needs no search of the heap."""

    def __init__(self) -> None:
        self._counts = {sign: _SignCounts() for sign in _SIGNS}

    def examine(self, inspection: Inspection, rises: dict[Memory, Rise]) -> Detection:
        """`rises` are those for which no holder is known."""
        detection = Detection()
        for sign, counts in self._counts.items():
            own = {memory: rise for memory, rise in rises.items() if memory == HOST or not sign.host_only}
            if not own:
                continue
            # At the end the sign may be off, since a `with` block can end together with the loop.
            if not inspection.final:
                detection.look_again |= counts.take(inspection, sign)
            if counts.rises >= _RISES:
                evidence = _evidence(inspection, sign, own, counts.where)
                detection.evidence.append(evidence)
                detection.look_again |= not evidence.significant
                break
        return detection


def _evidence(inspection: Inspection, sign: _Sign, rises: dict[Memory, Rise], where: Location | None) -> Evidence:
    entry = sign.entry
    rise = max(rises.values(), key=lambda each: each.size)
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
        behaviour=behaviour,
        significant=significant,
        holder=entry.name,
        location=where,
        contents=f"about {format_bytes(rise.size)}, inside torch",
        advice=Advice(entry.wording),
        trains=rise.trains,
        unmeasured=True,
    )
