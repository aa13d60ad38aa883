"""Where a run is, and how far it has to go. A step is a batch of any phase, unless a name says otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from leakcb.model.gauges import Gauge

PHASES = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class Position:
    """A point in a stage, which is one fit, test or plain loop."""

    step: int
    train_step: int = 0
    epoch: int = 0
    time: float = 0.0
    axis: int = 0
    """The step that the user's own logs show."""
    phase: str = "train"
    boundary: bool = False
    """Whether it is the first step of an epoch, by when whatever the last one kept has been cleared."""
    readings: Mapping[Gauge, float] = field(default_factory=dict, compare=False)
    passes: int = 0
    """How often training has resumed after batches of another phase."""
    accumulation: float = 1.0
    """The training steps for each step of the axis."""

    def change_since(self, before: Position, gauge: Gauge) -> float:
        """0 unless both positions have the reading."""
        if gauge not in before.readings or gauge not in self.readings:
            return 0.0
        return self.readings[gauge] - before.readings[gauge]


@dataclass(frozen=True)
class RunLength:
    """What is known of the steps to come: in the run, in this epoch, and in this pass of the present phase."""

    has_epochs: bool = False
    only_epoch: bool = False
    steps_left: float | None = None
    epoch_steps_left: float | None = None
    phase_steps_left: float | None = None
    serves: bool = False
    """Whether the steps are a server's requests, which never end."""
    is_timed: bool = False
    """Whether the steps are the ticks of a timer, between which the program does any amount of work."""


def check_phase(phase: str) -> None:
    if phase not in PHASES:
        raise ValueError(f"phase is {phase!r}; pass one of {', '.join(map(repr, PHASES))}")
