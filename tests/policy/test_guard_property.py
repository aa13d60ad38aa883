"""Over seeded shapes of growth: `guard` stops no run that fits, and saves and stops each that does not.

The engine, its schedule and its budgets are real, on the simulated clock. The host's memory is a list of numbers, so
there is nothing for an inspection to find, and none is made.
"""

import itertools
import os
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from runs import MIB

from leakcb import LeakError
from leakcb.engine import hidden_peaks
from leakcb.engine.engine import Engine
from leakcb.engine.loop import Loop
from leakcb.leaks.inspector import Inspector, Result
from leakcb.model.gauges import HOST
from leakcb.model.position import RunLength
from leakcb.oom import checkpoint_size
from leakcb.oom.batches import BatchShapes
from leakcb.oom.first_step import FirstStep
from leakcb.policy.loading import load_policy
from leakcb.probes import host, limits, malloc
from leakcb.support import time_budget
from leakcb.support.clock import SimulatedClock

# Each side has seven shapes or more, so it gets over 200 runs.
SEEDS = int(os.environ.get("GUARD_SEEDS", "30"))
BASE = 500 * MIB
POLICY = load_policy("guard", on_oom_soon=["checkpoint", "abort"], on_pressure=[], on_growing=[], on_leak=[])


def ramp(start, end, steps):
    return [start + (end - start) * step / steps for step in range(1, steps + 1)]


def between(draw, low, high):
    """Small numbers are as likely as large ones."""
    return round(low * (high / low) ** draw.random())


# A shape gives the level after each step, as a share of the room. Those that fit leave four of their rises free.


def levelling_ramp(draw):
    steps = between(draw, 2, 300)
    top = draw.uniform(0.3, 1) * min(0.88, steps / (steps + 4))
    return [*ramp(0, top, steps), *[top] * 40]


def saturating(draw):
    top, slowness = draw.uniform(0.4, 0.88), between(draw, 4, 60)
    return [top * (1 - (1 - 1 / slowness) ** step) for step in range(1, 6 * slowness)]


def sawtooth(draw):
    steps = between(draw, 3, 60)
    top = draw.uniform(0.6, 1) * min(0.88, steps / (steps + 4))
    return [*[0] * draw.randrange(20), *ramp(0, top, steps)] * 5


def steeper_teeth(draw):
    """The first tooth has shown that the level fits, however fast the later ones come to it."""
    top = draw.uniform(0.6, 0.8)
    return [*ramp(0, top, 60), *[0, *ramp(0, top, draw.randint(5, 9))] * 4]


def stairs_that_end(draw):
    count, rest = draw.randint(2, 20), between(draw, 2, 30)
    top = draw.uniform(0.6, 1) * min(0.88, count / (count + 4))
    return [level for level in [0, *ramp(0, top, count), top] for _ in range(rest)]


def speeding_up_then_level(draw):
    steps, power = between(draw, 10, 200), draw.uniform(1.5, 3)
    top = draw.uniform(0.6, 1) * min(0.88, steps / (steps + 4 * power))
    return [top * level**power for level in ramp(0, 1, steps)] + [top] * 30


def tight_fit_with_a_creep(draw):
    jump = draw.randint(1, 30)
    return [*[0] * jump, *ramp(0.93, 0.94, 200)]


def level_with_late_rises(draw):
    """As when the heap settles, long after a buffer has filled."""
    levels = ramp(0, 0.86, 90)
    for _ in range(5):
        levels += [levels[-1]] * draw.randint(20, 60) + [levels[-1] + 0.012]
    return levels + [levels[-1]] * 40


def swinging(draw):
    """As when the batch, of any size, is still alive after its step. The first steps are too few to tell."""
    top = draw.uniform(0.6, 0.95)
    return [top / 2, 0, *(draw.uniform(0, top) for _ in range(200))]


def endless_ramp(draw):
    return ramp(0, 2, 2 * between(draw, 20, 400))


def dead_within_twenty_steps(draw):
    return ramp(0, 2, draw.randint(12, 40))


def late_sudden_leak(draw):
    return [*[0] * between(draw, 100, 1500), *ramp(0, 2, draw.randint(20, 80))]


def endless_stairs(draw):
    rest = between(draw, 2, 30)
    return [level for level in [0, *ramp(0, 2, draw.randint(10, 40))] for _ in range(rest)]


def speeding_up(draw):
    if draw.random() < 0.5:
        factor = draw.uniform(1.05, 2)
        return [0.002 * factor**step for step in range(200)]
    power = draw.uniform(1.5, 3)
    return [level**power for level in ramp(0, 2, between(draw, 24, 400))]


def leak_under_a_sawtooth(draw):
    steps, height = between(draw, 2, 30), draw.uniform(0.1, 0.5)
    return [level + height * (step % steps) / steps for step, level in enumerate(ramp(0, 2, between(draw, 300, 800)))]


def leak_after_a_level_given_back(draw):
    return [0, *[draw.uniform(0.5, 0.8)] * 5, *[0] * 20, *ramp(0, 2, between(draw, 24, 200))]


def items_of_random_size(draw):
    mean = 1 / between(draw, 20, 200)
    return list(itertools.accumulate(mean * draw.uniform(0.3, 1.7) for _ in range(500)))


@dataclass
class Job(Loop):
    """Goes through the levels, each with a peak above it, until one does not fit."""

    levels: list
    room: int
    peak: int
    noise: int
    save_bytes: int
    seconds_per_step: float
    knows_its_end: bool = False
    accumulates: int = 1
    step: int = 0
    used: float = BASE
    mark: float = BASE
    highest: float = BASE
    saves: list = field(default_factory=list)

    @property
    def limit(self):
        return BASE + self.room + self.peak

    def run(self, draw):
        engine = Engine(POLICY, None, self, clock=SimulatedClock(self.seconds_per_step), embedded=True)
        engine.open()
        # As in a run that has been going for a while, so that samples are as far apart as they get.
        for work in vars(time_budget).values():
            if isinstance(work, time_budget.Work):
                throttle = engine._run.budgets.throttle(work)
                for budget, rate in zip(time_budget.Budget, (work.routine, work.investigation), strict=True):
                    throttle.charge(rate.seconds if rate else 0, budget)
        try:
            for self.step, level in enumerate(self.levels, 1):  # noqa: B020
                self.used = BASE + level * self.room + draw.uniform(0, self.noise)
                self.mark = max(self.mark, self.used + self.peak)
                self.highest = max(self.highest, self.used + self.peak)
                if self.mark > self.limit:
                    return "died"
                engine.step("train")
        except LeakError:
            return "stopped"
        finally:
            engine.end(walk=False)
        return "finished"

    def measure_peak(self):
        """As a `PeakSampler` that misses nothing."""
        self.highest = 0
        return SimpleNamespace(stop=lambda: max(0, self.highest - self.used))

    def run_length(self, phase):
        return RunLength(steps_left=len(self.levels) - self.step if self.knows_its_end else None)

    def can_save(self):
        return True

    def is_resumable(self, phase):
        return self.step % self.accumulates == 0

    def save(self, log_dir, *, stopping):
        self.saves.append(self.used + self.save_bytes <= self.limit)
        return "saved"


@pytest.fixture
def outcomes(monkeypatch, tmp_path):
    def run(shape, save_shares=(0, 0.03), **settings):
        """By seed, how the run ended, and for each of its saves whether there was room for it."""
        nonlocal job
        found = {}
        for seed in range(SEEDS):
            draw = random.Random(f"{shape.__name__} {seed}")
            monkeypatch.setattr(time_budget, "_SEED", seed)
            room = between(draw, 400, 60_000) * MIB
            peak, noise = draw.choice([0, 0.1, 1]) * room, draw.choice([0, 0.001, 0.004]) * room
            save_bytes, seconds = draw.choice(save_shares) * room, draw.choice([0.002, 0.005, 0.02])
            job = Job(shape(draw), room, peak, noise, save_bytes, seconds, **settings)
            found[seed] = (job.run(draw), job.saves)
        return found

    job = None
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host.Resident, "__call__", lambda *_: {HOST.used: job.used, HOST.high_water: job.mark})
    monkeypatch.setattr(limits, "host_room", lambda: limits.Room(job.limit - job.used, job.limit))
    monkeypatch.setattr(hidden_peaks, "PeakSampler", lambda *_: job.measure_peak())
    monkeypatch.setattr(malloc, "read_heap", dict)
    monkeypatch.setattr(checkpoint_size, "measure", lambda _: job.save_bytes)
    monkeypatch.setattr(BatchShapes, "note", lambda *_: None)
    monkeypatch.setattr(FirstStep, "check", lambda *_, **__: [])
    monkeypatch.setattr(Inspector, "look", lambda _, at, *__, **___: Result(at, [], complete=True))
    return run


def other_than(expected, found):
    return {seed: outcome for seed, outcome in found.items() if outcome != expected}


def unsaved(found):
    """A run may be saved more than once, as when a tooth has come near the limit before."""
    return {seed: (end, saves) for seed, (end, saves) in found.items() if end != "stopped" or set(saves) != {True}}


FITTING = [
    levelling_ramp,
    saturating,
    sawtooth,
    steeper_teeth,
    stairs_that_end,
    speeding_up_then_level,
    tight_fit_with_a_creep,
    level_with_late_rises,
]
FATAL = [
    endless_ramp,
    dead_within_twenty_steps,
    late_sudden_leak,
    endless_stairs,
    speeding_up,
    leak_under_a_sawtooth,
    leak_after_a_level_given_back,
    items_of_random_size,
]


@pytest.mark.parametrize("shape", FITTING)
def test_a_run_that_fits_is_neither_saved_nor_stopped(outcomes, shape):
    assert not other_than(("finished", []), outcomes(shape))


@pytest.mark.parametrize("shape", FATAL)
def test_a_run_that_does_not_fit_is_saved_and_stopped_in_time(outcomes, shape):
    assert not unsaved(outcomes(shape))


def test_a_level_that_swings_at_random_is_hardly_ever_stopped(outcomes):
    """Five chance rises in a row, up to a new height near the limit, cannot be told from a leak."""
    assert sum(end != "finished" for end, _ in outcomes(swinging).values()) <= SEEDS / 30


def test_a_run_whose_known_end_comes_just_before_the_limit_finishes(outcomes):
    def ends_in_time(draw):
        return ramp(0, draw.uniform(0.9, 0.96), between(draw, 6, 300))

    assert not other_than(("finished", []), outcomes(ends_in_time, knows_its_end=True))


def test_a_run_whose_known_end_comes_just_after_the_limit_is_stopped(outcomes):
    def ends_too_late(draw):
        return ramp(0, draw.uniform(1.01, 1.1), between(draw, 8, 300))

    assert not other_than(("stopped", [True]), outcomes(ends_too_late, knows_its_end=True))


def test_a_run_that_can_be_saved_only_now_and_then_is_stopped_at_its_last_chance(outcomes):
    def four_updates_or_more(draw):
        return ramp(0, 2, 2 * between(draw, 33, 300))

    assert not unsaved(outcomes(four_updates_or_more, accumulates=8))


def test_two_jumps_that_leave_no_room_for_a_third_are_saved_and_not_stopped(outcomes):
    def two_jumps(draw):
        rest = between(draw, 1, 30)
        return [*[0] * 5, *[0.4] * rest, *[0.8] * 50]

    assert not other_than(("finished", [True]), outcomes(two_jumps))


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_a_large_checkpoint_is_written_while_it_still_fits(outcomes, share):
    assert not unsaved(outcomes(endless_ramp, save_shares=[share]))


def test_a_run_that_outgrows_the_room_for_its_checkpoint_early_is_saved_and_goes_on(outcomes):
    def ends_halfway(draw):
        return [*ramp(0, 0.5, between(draw, 20, 100)), *[0.5] * 20]

    found = outcomes(ends_halfway, save_shares=[0.7]).values()
    assert {end for end, _ in found} == {"finished"}
    # Where a step has a high peak, the checkpoint fits in its place.
    assert {tuple(saves) for _, saves in found} == {(), (True,)}
