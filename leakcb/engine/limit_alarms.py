"""Decides when a memory is under pressure, and when growth will exhaust it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecast, Forecaster
from leakcb.detection.growth import Growth
from leakcb.engine.finding_tracker import adds_to
from leakcb.leaks import thresholds, wording
from leakcb.leaks.unexplained.residual import key_of
from leakcb.leaks.verdict import Suspect, Verdict, blamed
from leakcb.model.advice import Advice
from leakcb.model.evidence import Evidence
from leakcb.model.findings import place
from leakcb.model.gauges import HANDLES, SHARED_MEMORY, Memory
from leakcb.model.position import Position, RunLength
from leakcb.policy.actions.base import Alarm

# Pressure ends this far below its threshold, so that a reading which wavers around it is one alarm.
_RELIEF = 0.03
# Where others have filled the memory, any creep would look fatal. So growth must be this share of what is in use.
_OWN_SHARE = 0.02
# A pass that will gather too much is told once it has taken this share of the room, which rules out a warm-up.
_GATHERED_SHARE = 0.05
# A holder is blamed for fatal growth if it has this share of it.
_BLAMED_SHARE = 1 / 4


class LimitAlarms:
    """Each memory gets one `oom_soon` in a stage."""

    def __init__(self, curves: Curves, pressure_at: float, oom_soon_at: float) -> None:
        self._curves, self._forecaster, self._pressure_at = curves, Forecaster(curves), pressure_at
        self._oom_soon_at = oom_soon_at
        self._pressed: set[Memory] = set()
        self._warned: set[Memory] = set()

    def pressure(self) -> Iterator[Alarm]:
        latest = self._curves.latest
        for memory in self._curves.memories():
            share = 1 - latest[memory.free] / latest[memory.limit] if latest.get(memory.limit) else 0
            if share >= self._pressure_at:
                yield Alarm(
                    "pressure", (), memory, f"memory {place(memory)} is {share:.0%} full", memory in self._pressed
                )
                self._pressed.add(memory)
            elif share < self._pressure_at - _RELIEF:
                self._pressed.discard(memory)

    def forecasts(self, neighbours_rate: float) -> dict[Memory, Forecast]:
        """For the growing memories that have had no `oom_soon` yet."""
        memories = (each for each in (*self._curves.memories(), HANDLES) if each not in self._warned)
        return {each: forecast for each in memories if (forecast := self._forecaster.forecast(each, neighbours_rate))}

    def warned(self, memory: Memory) -> None:
        self._warned.add(memory)

    def is_fatal(
        self, memory: Memory, forecast: Forecast, suspects: Sequence[Suspect], at: Position, run_length: RunLength
    ) -> bool:
        """A healthy buffer may fill most of the headroom and stop, so the weaker the evidence, the later the alarm."""
        if forecast.share_taken < self._oom_soon_at and not forecast.imminent:
            return False
        suspects = [each for each in suspects if each.verdict < Verdict.HARMLESS and adds_to(each, memory)]
        verdicts, fits = {each.verdict for each in suspects}, {each.fits(at, run_length, forecast) for each in suspects}
        if forecast.allows(run_length.steps_left) or (fits == {True} and Verdict.LEAK not in verdicts):
            return False
        if Verdict.LEAK in verdicts:
            return True
        if at.phase != "train" and forecast.allows(run_length.phase_steps_left) is False:
            # The pass's length is known, so results that nothing bounds or clears are sure not to fit.
            unbounded = any(_lasts_the_pass(each, at, run_length) for each in suspects)
            if unbounded and forecast.share_taken >= _GATHERED_SHARE:
                return True
        if False in fits or Verdict.GROWING in verdicts:
            return forecast.imminent or forecast.share_taken >= thresholds.DOUBTFUL_SHARE
        own = self.growth(memory).size >= max(1.0, _OWN_SHARE * self._curves.latest.get(memory.used, 0))
        return own and (forecast.imminent or forecast.share_taken >= thresholds.HOPEFUL_SHARE)

    def growth(self, memory: Memory) -> Growth:
        return (
            self._forecaster.footprint_growth(memory) or self._curves.worker_growth() or Growth(0, self._curves.step, 0)
        )


def culprit(memory: Memory, growth: Growth, suspects: Sequence[Suspect], at: Position) -> Suspect:
    """For growth that is fatal although nothing has been found wrong with it."""
    known = [each.evidence for each in suspects if each.evidence.rates.get(memory, -1) >= _BLAMED_SHARE * growth.rate]
    if known:
        evidence = max(known, key=lambda each: each.rates[memory])
    else:
        since = replace(at, step=growth.since, train_step=0, axis=max(0, at.axis - at.step + growth.since))
        evidence = Evidence(key_of(memory), "unknown", {memory: growth.rate}, since, at.step - since.step, trains=False)
    if evidence.advice is None:
        without_holder = wording.FULL_SHARED_MEMORY if memory == SHARED_MEMORY else wording.UNKNOWN
        evidence = replace(evidence, advice=Advice(wording.RESULTS if evidence.holder else without_holder))
    return blamed(evidence, memory, at.step)


def _lasts_the_pass(suspect: Suspect, at: Position, run_length: RunLength) -> bool:
    """Whether the holder is known to grow until this pass ends."""
    behaviour, left = suspect.evidence.behaviour, run_length.phase_steps_left or 0
    if behaviour.expected_end is None or behaviour.expected_end.steps is None:
        return behaviour.unbounded
    return behaviour.expected_end.steps >= left
