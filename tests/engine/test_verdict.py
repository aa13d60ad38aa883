"""The verdict function and the tracker of findings, fed by hand."""

from dataclasses import replace

import pytest

from leakcb.detection.curves import Curves
from leakcb.detection.forecast import Forecast, Forecaster
from leakcb.engine.finding_tracker import FindingTracker
from leakcb.leaks.verdict import Suspect, Verdict, has_levelled_off, suspects, verdict_on
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.gauges import HOST, Memory
from leakcb.model.position import Position, RunLength

MIB = 1 << 20
CUDA = Memory("cuda:0")


def evidence(name="agent.replay[*]", rates=None, **behaviour):
    return Evidence(
        frozenset([name]), "unknown", rates or {HOST: MIB}, Position(0), 10, Behaviour(**behaviour), holder=name
    )


def at(step):
    return Position(step, step, time=step / 100)


@pytest.mark.parametrize(
    ("behaviour", "during", "at_end"),
    [
        ({}, Verdict.GROWING, Verdict.GROWING),
        ({"outlived": True}, Verdict.GROWING, Verdict.GROWING),
        ({"unbounded": True}, Verdict.GROWING, Verdict.LEAK),
        ({"unbounded": True, "outlived": True}, Verdict.LEAK, Verdict.LEAK),
        ({"never_intended": True}, Verdict.LEAK, Verdict.LEAK),
        ({"expected_end": ExpectedEnd()}, Verdict.WAITING, Verdict.WAITING),
        ({"unbounded": True, "outlived": True, "expected_end": ExpectedEnd()}, Verdict.WAITING, Verdict.LEAK),
        ({"unbounded": True, "expected_end": ExpectedEnd(firm=True)}, Verdict.EXPECTED, Verdict.EXPECTED),
    ],
)
def test_a_verdict_follows_from_behaviour_and_ignore_overrides_each(behaviour, during, at_end):
    found = evidence(**behaviour)
    assert (verdict_on(found, ["play"]), verdict_on(found, ["play"], at_end=True)) == (during, at_end)
    assert verdict_on(found, ["replay"]) == verdict_on(found, ["agent.replay"], at_end=True) == Verdict.IGNORED


@pytest.mark.parametrize(("steps_left", "status"), [(50, None), (150, "growing")])
def test_a_bound_is_told_only_if_it_will_not_fit(steps_left, status):
    suspect = Suspect(evidence(expected_end=ExpectedEnd(firm=True, steps=steps_left)), Verdict.EXPECTED, HOST, 10)
    assert suspect.status(at(10), RunLength(), Forecast(100, 1, 0.1)) == status


@pytest.mark.parametrize(("host_free", "memory"), [(100 * MIB, HOST), (10_000 * MIB, CUDA)])
def test_a_holder_goes_by_the_memory_that_it_fills_first(host_free, memory):
    curves = Curves()
    curves.add(at(1), {HOST.free: host_free, CUDA.free: 1000 * MIB})
    (suspect,) = suspects([evidence(rates={HOST: 2 * MIB, CUDA: MIB})], [], Forecaster(curves), 1)
    assert suspect.memory == memory


def review(tracker, step, *names, complete=True):
    found = [Suspect(evidence(name), Verdict.LEAK, HOST, step) for name in names]
    news = tracker.review(found, at(step), RunLength(), lambda _: None, complete=complete)
    return [(alarm.findings[0].holder, alarm.trigger) for alarm in news]


@pytest.mark.parametrize(("complete", "later"), [(True, [("a", "resolved")]), (False, [])])
def test_a_finding_is_news_once_and_only_complete_inspections_resolve_it(complete, later):
    tracker = FindingTracker(0)
    assert review(tracker, 10, "a") + review(tracker, 20, "a") == [("a", "leak")]
    assert [news for step in range(30, 300, 10) for news in review(tracker, step, complete=complete)] == later


def test_new_findings_are_told_however_many_came_before():
    tracker = FindingTracker(0)
    for number in range(200):
        assert (f"x{number}", "leak") in review(tracker, 1000 * number, f"x{number}")
    assert len(tracker.entries) <= 64


@pytest.mark.parametrize(("last_size", "levelled"), [(190 * MIB, True), (200 * MIB, False)])
def test_level_gauges_do_not_overrule_a_holder_that_was_just_seen_to_grow(last_size, levelled):
    curves = Curves()
    for step in range(1, 201):
        curves.add(at(step), dict.fromkeys(HOST.live, (500 + min(step, 80)) * MIB))
    found = replace(evidence(unbounded=True), sizes=((100, 100 * MIB), (190, 190 * MIB), (200, last_size)))
    assert has_levelled_off(Suspect(found, Verdict.LEAK, HOST, 200), at(200), curves) == levelled


@pytest.mark.parametrize(("owner", "faults"), [("model.stats['loss']", 1), ("model", 2)])
def test_the_graphs_of_one_meter_are_one_fault(owner, faults):
    kept = (evidence(f"{owner}.{name}", never_intended=True) for name in ("sum", "history[*]"))
    graphs = [replace(each, cause="autograd_graph") for each in kept]
    assert len(suspects(graphs, [], Forecaster(Curves()), 10)) == faults
