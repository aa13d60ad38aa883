"""The two budgets and the schedule, on the simulated clock: what they spend, and that they never stop looking."""

import itertools

import pytest
import torch

from leakcb import LeakMonitor
from leakcb.detection.curves import Curves
from leakcb.engine.schedule import Schedule
from leakcb.leaks.inspector import Inspector, Result
from leakcb.leaks.verdict import Suspect, Verdict
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST
from leakcb.model.position import Position
from leakcb.support import time_budget
from leakcb.support.clock import SimulatedClock
from leakcb.support.time_budget import INSPECTION, Budget, Throttle, Work

MIB = 1 << 20
COSTS = [0.001, 0.01, 0.1, 0.5, 2.0]
WORK = {name: each for name, each in vars(time_budget).items() if isinstance(each, Work)}
# The gaps vary at random, by up to this factor.
JITTER = 1.4


def test_the_parts_add_up_to_no_more_than_the_budgets():
    of_a_run = [work for work in WORK.values() if work is not time_budget.BETWEEN_RUNS]
    glances = time_budget.HOST_GLANCES + time_budget.DEVICE_GLANCES + 3 * time_budget.OTHER_GLANCES
    routine = [work.routine for work in of_a_run]
    assert round(sum(rate.seconds for rate in routine), 6) <= 0.5
    # The rest of the 1% is for counting the steps.
    assert sum(rate.share for rate in routine) + glances <= 0.008
    assert round(sum(work.investigation.seconds for work in of_a_run if work.investigation), 6) <= 5
    shares = [(work.investigation or work.routine).share for work in WORK.values()]
    assert sum(shares) + glances <= 0.05


def run_when_due(work, budget, costs, seconds):
    """The end and the cost of each run, for work that is wanted at each of 20,000 steps."""
    clock, runs = SimulatedClock(seconds / 20_000), []
    throttle = Throttle(clock, work)
    for step in range(20_000):
        clock.tick()
        if throttle.is_due(step, budget):
            cost = clock.stopwatch(next(costs))()
            throttle.done(step, cost, budget)
            runs.append((clock.now(), cost))
    return runs


@pytest.mark.parametrize("budget", Budget)
@pytest.mark.parametrize("costs", [*([cost] for cost in COSTS), [0.001, 2.0], [0.001] * 9 + [2.0, 2.0]], ids=str)
def test_inspections_keep_to_their_share_and_never_stop(budget, costs):
    rate = INSPECTION.investigation if budget is Budget.INVESTIGATION else INSPECTION.routine
    seconds = 20 * max(costs) / rate.share
    runs = run_when_due(INSPECTION, budget, itertools.cycle(costs), seconds)
    spent = 0
    for end, cost in runs:
        assert spent <= rate.seconds + rate.share * end
        spent += cost
    ends = [*runs, (seconds, 0)]
    for (end, cost), (next_end, next_cost) in itertools.pairwise(ends):
        assert next_end - next_cost - end <= JITTER * cost / rate.share + 2 * seconds / 20_000


@pytest.mark.parametrize("name", WORK)
def test_every_kind_of_work_keeps_to_its_share(name):
    rate = WORK[name].routine
    runs = run_when_due(WORK[name], Budget.ROUTINE, itertools.repeat(0.01), seconds=1000)
    # The first run is taken for an outlier, and the last is not paid for yet.
    spent = sum(cost for _, cost in runs[1:-1])
    assert rate.share * 1000 / 2 < spent <= rate.seconds + rate.share * runs[-1][0]


@pytest.mark.parametrize("name", ["SAMPLE", "HEAP", "LIMITS"])
def test_one_slow_reading_leaves_no_long_wait(name):
    usual = WORK[name].usual_seconds
    costs = itertools.chain([usual] * 5, [0.2], itertools.repeat(usual))
    ends = [end for end, _ in run_when_due(WORK[name], Budget.ROUTINE, costs, seconds=1000)]
    assert max(after - before for before, after in itertools.pairwise(ends)) < 3


def test_work_that_an_emergency_has_forced_leaves_no_long_wait():
    clock = SimulatedClock()
    throttle = Throttle(clock, INSPECTION)
    for step in range(100):
        throttle.done(step, 1.0, Budget.INVESTIGATION)
    assert throttle.due_time(Budget.INVESTIGATION) <= JITTER / INSPECTION.investigation.share


def inspections(verdict=None, cost=0.0, steps=1000, behaviour=None, level=lambda step: 0):
    """The budget that was in force at each inspected step, for a holder that gains 1 MiB a step."""
    clock, curves, made = SimulatedClock(), Curves(), {}
    schedule = Schedule(Throttle(clock, INSPECTION))
    for step in range(1, steps + 1):
        at = Position(step, step, time=clock.tick(), readings={HOST.live_heap: level(step)})
        curves.add(at, at.readings)
        schedule.notice(at, curves)
        if schedule.is_due(at):
            made[step] = schedule.budget
            evidence = Evidence(frozenset("x"), "unknown", {HOST: MIB}, Position(0), step, behaviour or Behaviour())
            found = [] if verdict is None else [Suspect(evidence, verdict, HOST, step)]
            schedule.inspected(Result(at, found, complete=True), clock.stopwatch(cost)(), doubtful=False)
    return made


def test_inspections_double_their_gaps_when_calm_and_come_often_while_growth_is_unexplained():
    assert inspections() == dict.fromkeys([4, 8, 16, 32, 64, 128, 256, 512], Budget.ROUTINE)
    assert len(inspections(Verdict.GROWING)) > 25


@pytest.mark.parametrize("cost", COSTS)
def test_costly_inspections_of_unexplained_growth_go_on_to_the_end(cost):
    steps = list(inspections(Verdict.GROWING, cost, steps=20_000))
    assert steps[-1] > 12_000
    assert cost * (len(steps) - 1) <= 5 + 0.05 * 200


@pytest.mark.parametrize(
    ("verdict", "behaviour", "rate", "budget"),
    [
        (Verdict.LEAK, Behaviour(), MIB, Budget.ROUTINE),
        (Verdict.LEAK, Behaviour(), 2 * MIB, Budget.INVESTIGATION),
        (Verdict.EXPECTED, Behaviour(expected_end=ExpectedEnd(firm=True, steps=9000)), MIB, Budget.ROUTINE),
        (Verdict.EXPECTED, Behaviour(expected_end=ExpectedEnd(firm=True, steps=5)), MIB, Budget.INVESTIGATION),
    ],
)
def test_the_cost_goes_back_to_routine_once_all_of_the_growth_is_explained(verdict, behaviour, rate, budget):
    made = inspections(verdict, 0.01, steps=3000, behaviour=behaviour, level=lambda step: rate * step)
    assert {paid_from for step, paid_from in made.items() if step > 200} == {budget}


def test_a_leak_is_found_after_two_inspections_of_two_seconds(tmp_path, monkeypatch):
    look, slow, kept = Inspector.look, [2.0, 2.0], []

    def slow_at_first(*args, **kwargs):
        if slow:
            monitor._engine._clock.stopwatch(slow.pop())()
        return look(*args, **kwargs)

    monkeypatch.setattr(Inspector, "look", slow_at_first)
    with LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(400):
            kept.append(torch.ones(25_000)[:1])
            monitor.step()
        assert [(each.status, each.cause) for each in monitor.findings] == [("leak", "view_pins_storage")]
