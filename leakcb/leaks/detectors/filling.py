"""An array made in advance that is being filled. Its pages become resident one by one, and that ends at its size."""

from __future__ import annotations

from collections.abc import Iterator

from leakcb.code import code_reading
from leakcb.detection.forecast import Forecaster
from leakcb.heap import tree
from leakcb.leaks import thresholds
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Advice, Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST
from leakcb.model.position import Position
from leakcb.model.sizes import format_bytes

_ADVICE = Advice(
    "{name} was made in advance and takes memory only as it is filled. Memory will run out before it is full.",
    "Make it smaller, give it a narrower dtype, or map it from a file.",
)
# Filling must account for this share of the growth.
_LEAST_SHARE = 0.5


class Filling(Detector):
    """Counts the pages that are still untouched, while the resident memory grows."""

    def __init__(self) -> None:
        self._counted = False
        self._first: tuple[Position, dict[tree.Path, float]] | None = None

    def needs_pages(self, forecaster: Forecaster) -> bool:
        self._counted = forecaster.recent_growth(HOST) is not None
        return self._counted

    def examine(self, inspection: Inspection) -> Iterator[Evidence]:
        top, at = inspection.walk.top, inspection.at
        if not self._counted or (not self._first and top.total.get(tree.UNTOUCHED, 0) < thresholds.UNATTRIBUTED_SIZE):
            self._first = None
            return
        untouched = {path: size for path, node in top.descendants() if (size := node.own.get(tree.UNTOUCHED))}
        first, before = self._first = self._first or (at, untouched)
        # A variable that has gone has not been filled.
        kept = [path for path in before if len(top.along(path)) == len(path)]
        filled = {path: size for path in kept if (size := before[path] - untouched.get(path, 0)) > 0}
        size, steps = sum(filled.values()), at.step - first.step
        if not filled or size < _LEAST_SHARE * at.change_since(first, HOST.used) or not steps:
            return
        path, left = max(filled, key=filled.__getitem__), sum(untouched.get(path, 0) for path in filled)
        nodes = top.along(path)
        yield Evidence(
            frozenset([f"filling {path!r}"]),
            "tensor_accumulation",
            {HOST: size / steps},
            first,
            steps,
            Behaviour(expected_end=ExpectedEnd(firm=True, steps=left / size * steps)),
            significant=size >= thresholds.LEAST_SIZE,
            holder=tree.render(path, nodes),
            contents=f"{format_bytes(left)} still to be filled",
            advice=_ADVICE.about(code_reading.short_name(path, nodes)),
            trains=at.train_step > first.train_step,
        )
        if not left:
            self._first = None
