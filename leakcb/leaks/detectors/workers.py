"""DataLoader workers whose private memory grows."""

from __future__ import annotations

from leakcb.detection.growth import Growth
from leakcb.leaks import thresholds, wording
from leakcb.leaks.holders.datasets import DatasetAttribute, find_attribute
from leakcb.leaks.inspection import Detection, Detector, Inspection
from leakcb.model.advice import Advice, Wording
from leakcb.model.evidence import ALWAYS_A_BUG, MAY_STOP, UNKNOWN, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import WORKERS
from leakcb.model.sizes import format_bytes

# Growth that nothing explains is told only well beyond what a worker copies anyway.
_UNEXPLAINED_SIZE = 4 * thresholds.WORKER_SIZE


class WorkerGrowth(Detector):
    """Nothing inside a worker can be walked, so the holder is sought in the parent's copy of the data set."""

    def __init__(self) -> None:
        self._attribute: DatasetAttribute | None = None
        self._last: Evidence | None = None
        self._generation = 0

    def examine(self, inspection: Inspection) -> Detection:
        at, curves = inspection.at, inspection.curves
        growth = curves.worker_growth()
        if growth is None or growth.size < thresholds.WORKER_SIZE:
            # New workers start small, which does not show that the fault is gone.
            restarted = curves.worker_generation != self._generation
            return Detection([self._last] if self._last and restarted else [], look_again=growth is not None)
        if self._last is None:
            self._attribute = find_attribute(inspection.program)
        since = self._last.since if self._last else inspection.position_at(growth.since)
        attribute = self._attribute
        if attribute and not _can_explain(attribute, inspection, growth):
            attribute = None
        behaviour, text = _assess(attribute, inspection, growth, epochs=at.epoch - since.epoch)
        self._generation = curves.worker_generation
        self._last = Evidence(
            keys=frozenset(["workers"]),
            cause="worker_growth",
            rates={WORKERS: growth.rate},
            since=since,
            steps=growth.size / growth.rate,
            behaviour=behaviour,
            holder=attribute.holder if attribute else None,
            location=attribute.location if attribute else None,
            contents=f"{format_bytes(growth.size)} more private memory in the workers",
            advice=Advice(text, attribute.name if attribute else ""),
            trains=at.train_step > 0,
        )
        return Detection([self._last])


def _can_explain(attribute: DatasetAttribute, inspection: Inspection, growth: Growth) -> bool:
    """A cache can grow to any size, whereas each worker copies the objects that it reads only once."""
    if not attribute.copied_bytes:
        return True
    readings = inspection.at.readings
    workers = max(1.0, readings.get(WORKERS.private, 1) / max(1.0, readings.get(WORKERS.largest, 1)))
    return attribute.copied_bytes * workers >= growth.size / 2


def _assess(
    attribute: DatasetAttribute | None, inspection: Inspection, growth: Growth, *, epochs: int
) -> tuple[Behaviour, Wording]:
    if attribute is None:
        may_stop = growth.size < _UNEXPLAINED_SIZE or inspection.awaits_boundary(epochs)
        return MAY_STOP if may_stop else UNKNOWN, wording.UNEXPLAINED_WORKERS
    if attribute.copied_bytes:
        return ALWAYS_A_BUG, wording.COPY_ON_ACCESS
    if attribute.bounded:
        return Behaviour(expected_end=ExpectedEnd(firm=True)), wording.WORKER_CACHE
    # In workers that last, a cache of samples is full after one epoch, and of use in the next.
    if attribute.persistent and epochs < 1 and not inspection.run_length.only_epoch:
        return MAY_STOP, wording.WORKER_CACHE
    return Behaviour(unbounded=True, outlived=epochs >= thresholds.EPOCHS_OUTLIVED), wording.WORKER_CACHE
