"""Counts a stage's steps. This is all that most steps cost."""

from __future__ import annotations

from dataclasses import replace

from leakcb.engine.glances import Glances
from leakcb.engine.loop import Loop
from leakcb.model.position import Position, RunLength, check_phase
from leakcb.support.clock import Clock

# Shorter epochs are counted together, since outliving two of them would prove nothing.
_LEAST_EPOCH_STEPS = 8


class Progress:
    """Says when the engine has work to do. It refers to nothing of the user's, so other threads may hold it."""

    def __init__(self, clock: Clock, first_axis: int) -> None:
        self._clock = clock
        self._tick = clock.tick
        self._first_axis = first_axis
        self.steps = self.train_steps = 0
        self.phase = "train"
        self.at = Position(0, time=clock.now(), axis=first_axis)
        """The position at the last `mark`."""
        self.glances: Glances | None = None
        self._passes = self._epochs = self._epoch_ended_at = 0
        self._due_step = 0
        self._due_time = 0.0
        self._woken = False

    def count(self, phase: str) -> bool:
        """Count one step, and return whether work is due."""
        if phase != self.phase:
            check_phase(phase)
            self.phase = phase
            self._passes += phase == "train"
        if phase == "train":
            self.train_steps += 1
        self.steps += 1
        now = self._tick()
        glances = self.glances
        if glances and (now >= glances.due_time or glances.has_risen) and glances.glance(self.steps, now):
            return True
        return now >= self._due_time or self.steps >= self._due_step or self._woken

    def end_epoch(self) -> None:
        if self.steps - self._epoch_ended_at >= _LEAST_EPOCH_STEPS:
            self._epochs += 1
            self._epoch_ended_at = self.steps
            self._due_step = 0

    def sleep_until(self, step: int, time: float) -> None:
        self._due_step = step
        self._due_time = time

    def wake(self, woken: bool = True) -> None:
        """Make work due at every step, until this is called with False. Safe from any thread."""
        self._woken = woken

    def mark(self, loop: Loop) -> Position:
        axis = loop.axis()
        if axis is None:
            axis = self._first_axis + (self.train_steps or self.steps)
        self.at = Position(
            step=self.steps,
            train_step=self.train_steps,
            epoch=self._epochs,
            time=self._clock.now(),
            axis=axis,
            phase=self.phase,
            boundary=self._epochs > 0 and self.steps == self._epoch_ended_at + 1,
            passes=self._passes,
            accumulation=loop.accumulation(),
        )
        return self.at

    def run_length(self, loop: Loop) -> RunLength:
        """In batches of all phases."""
        length = loop.run_length("train" if self.train_steps else self.phase)
        in_pass = loop.run_length(self.phase).phase_steps_left
        left = length.steps_left
        if left is not None:
            # The validation that follows the last training step is still to run.
            left = max(left * self.steps_per_train_step, in_pass or 0)
        return replace(length, steps_left=left, phase_steps_left=in_pass)

    @property
    def steps_per_train_step(self) -> float:
        return self.steps / self.train_steps if self.train_steps else 1.0
