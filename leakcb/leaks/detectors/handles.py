"""File descriptors and threads that pile up, and that no variable holds."""

from __future__ import annotations

import threading

from leakcb.code import code_reading, source
from leakcb.detection.series import Series
from leakcb.leaks import thresholds
from leakcb.leaks.holders import kinds
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Behaviour, Evidence
from leakcb.model.gauges import HANDLES, Gauge
from leakcb.probes import handles

# For each gauge: how to count while lines are watched, the noun, the calls that open one, and the advice.
_KINDS = {
    HANDLES.files: (
        handles.open_files,
        "file descriptors",
        "open|mkstemp|socket|pipe|dup|NamedTemporaryFile",
        kinds.FILES.advice.about("The process"),
    ),
    HANDLES.threads: (
        threading.active_count,
        "threads",
        "Thread|ThreadPoolExecutor|Timer|SummaryWriter",
        kinds.THREADS.advice.about("The process"),
    ),
}
# A DataLoader's pipes come and go by a few, and the line is sought well before there are enough to tell.
_NOISE, _WORTH_FOLLOWING = 4, 12


class Handles(Detector):
    """Follows the process's own counts."""

    def __init__(self) -> None:
        self._series = {gauge: Series(tolerance=_NOISE) for gauge in _KINDS}

    def examine(self, inspection: Inspection) -> list[Evidence]:
        found = [evidence for gauge in _KINDS if (evidence := self._evidence(inspection, gauge))]
        # A thread that opens files is one fault.
        return [] if any(each.cause == "handles" for each in inspection.found) else found[-1:]

    def _evidence(self, inspection: Inspection, gauge: Gauge) -> Evidence | None:
        (count, noun, calls, advice), readings = _KINDS[gauge], inspection.at.readings
        if gauge in readings and not inspection.final:
            self._series[gauge].add_reading(inspection.at, readings[gauge])
        rise = self._series[gauge].rise()
        if rise is None or rise.size < _WORTH_FOLLOWING:
            return None
        inspection.lines.request(gauge, count)
        least = thresholds.EPOCH_HANDLES if inspection.awaits_boundary(rise.epochs) else thresholds.UNHELD_HANDLES
        if rise.epochs >= thresholds.EPOCHS_OUTLIVED_IF_UNSURE:
            least = thresholds.UNHELD_HANDLES_OVER_EPOCHS
        if rise.size < least or rise.late_share < thresholds.STEADY:
            inspection.pending = True
            return None
        seen_at = inspection.lines.line(gauge)
        return Evidence(
            frozenset([str(gauge)]),
            "handles",
            {HANDLES: rise.rate},
            rise.first.at,
            rise.steps,
            Behaviour(never_intended=True),
            location=source.location(*seen_at) if seen_at else code_reading.first_call(inspection, calls),
            contents=f"{readings.get(gauge, rise.size):,.0f} {noun}, {rise.size:,.0f} of them new",
            advice=advice,
            trains=rise.trains,
        )
