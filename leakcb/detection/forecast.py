"""When a memory will be full, if it goes on growing as it does."""

from __future__ import annotations

from dataclasses import dataclass

from leakcb.detection.trend import Growth

SOON_STEPS = 20
SOON_SECONDS = 600


@dataclass(frozen=True)
class Forecast:
    steps: float
    seconds: float
    spent: float
    """The share of the headroom that this growth has taken so far."""

    @property
    def imminent(self) -> bool:
        return self.steps <= SOON_STEPS

    @property
    def soon(self) -> bool:
        return self.imminent or self.seconds <= SOON_SECONDS

    def allows(self, steps: float | None) -> bool | None:
        """Whether growth for that many more steps fits; None if their number is unknown."""
        return None if steps is None else steps <= self.steps


def forecast(growth: Growth, free: float, seconds_per_step: float) -> Forecast:
    free = max(0.0, free)
    steps = free / growth.rate
    size = max(1.0, growth.size)
    return Forecast(steps, steps * seconds_per_step, size / (size + free))
