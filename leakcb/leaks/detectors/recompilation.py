"""torch.compile that keeps compiling."""

from __future__ import annotations

from collections.abc import Iterator

from leakcb.code import code_reading
from leakcb.detection.series import Point, Series
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST

_ADVICE = Advice(
    "torch.compile keeps compiling, and keeps every result.",
    "Compile once, outside the loop; TORCH_LOGS=recompiles shows which guard fails. empty_cache cannot help.",
)


class Recompilation(Detector):
    """Follows the compiler's own count of frames."""

    def __init__(self) -> None:
        self._counts = Series()

    def examine(self, inspection: Inspection) -> Iterator[Evidence]:
        self._counts.add(Point(inspection.at, inspection.at.readings[HOST.compilations]))
        rise = self._counts.rise()
        if rise is None or rise.late_share < thresholds.STEADY:
            return
        size = max(map(rise.gauge_change, HOST.live))
        if (
            rise.size < thresholds.COMPILATIONS
            or rise.rises < thresholds.COMPILATION_RISES
            or size < thresholds.LEAST_SIZE
        ):
            inspection.pending = True
            return
        outlived = rise.size >= 2 * thresholds.COMPILATIONS or rise.epochs >= thresholds.EPOCHS_OUTLIVED
        # The first epoch may bring every shape there is.
        first_epoch = inspection.awaits_boundary(rise.epochs)
        yield Evidence(
            frozenset(["compile"]),
            "compile_cache",
            {HOST: size / rise.steps},
            rise.first.at,
            rise.steps,
            Behaviour(expected_end=ExpectedEnd()) if first_epoch else Behaviour(unbounded=True, outlived=outlived),
            location=code_reading.first_call(inspection, "compile"),
            contents=f"{rise.size:,.0f} compilations so far",
            advice=_ADVICE,
            trains=rise.trains,
        )
