"""MPS compiles a graph for each shape. The driver's memory then grows while the tensors' does not."""

from __future__ import annotations

from collections.abc import Iterator

from leakcb.detection.series import Series
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.leaks.unexplained.detector import key_of
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import MPS
from leakcb.model.sizes import format_bytes

ADVICE = Advice(
    "MPS's graph cache is being fed new shapes, and keeps a compiled graph for each. Boolean masks, as in x[mask], "
    "are the usual source.",
    "Keep shapes fixed: use torch.where or masked_fill in place of x[mask], and pad or bucket inputs to a few sizes.",
)


class GraphCache(Detector):
    """Follows what the driver holds beyond the tensors."""

    def __init__(self) -> None:
        self._beyond_tensors = Series(tolerance=thresholds.GRAPH_CACHE_SIZE / 4)

    def examine(self, inspection: Inspection) -> Iterator[Evidence]:
        readings, urgent = inspection.at.readings, inspection.urgent
        if MPS.driver in readings and not inspection.final:
            self._beyond_tensors.add_reading(inspection.at, readings[MPS.driver] - readings[MPS.allocated])
        rise = self._beyond_tensors.rise(least_rises=2 if urgent else thresholds.LEAST_RISES)
        # The allocator's cache can grow by as much as the tensors do.
        if rise is None or rise.size < 2 * rise.gauge_change(MPS.allocated):
            return
        if not urgent and (rise.size < thresholds.GRAPH_CACHE_SIZE or not inspection.curves.growth(MPS.used)):
            inspection.pending = True
            return
        steady = Behaviour(unbounded=True, outlived=rise.epochs >= thresholds.EPOCHS_OUTLIVED)
        yield Evidence(
            key_of(MPS),
            "compile_cache",
            {MPS: rise.rate},
            rise.first.at,
            rise.steps,
            steady if rise.late_share >= thresholds.STEADY else Behaviour(expected_end=ExpectedEnd()),
            contents=f"{format_bytes(rise.size)} more in the driver, and none of it in tensors",
            advice=ADVICE,
            trains=rise.trains,
        )
