"""A stage answers for its own growth, and not for that of the training before it."""

import gc
import logging

import pytest
from frameworks import JOBS, Plain
from runs import block, record

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def messages(caplog):
    """Returns what leakcb has printed since the last call, without the log folder."""
    gc.collect()
    caplog.set_level(logging.INFO, "leakcb")

    def take():
        texts = [each.getMessage().partition("; curves")[0] for each in caplog.records if each.name == "leakcb"]
        caplog.clear()
        return texts

    return take


@pytest.mark.parametrize("job", JOBS)
def test_a_later_stage_does_not_repeat_trainings_leak(job, tmp_path, messages):
    run, kept = job(tmp_path), []
    run.train(5, lambda: kept.append(block()))
    assert messages()[-1].startswith("leakcb: 1 leak (")
    findings, entries = run.watcher.findings, record(tmp_path, "finding")
    for stage in (run.evaluate, run.predict, run.evaluate, run.predict):
        stage(30, block)
        assert messages() == [f"leakcb: no new leak in 30 steps, after 1 leak ({findings[0].holder}) earlier"]
    assert (run.watcher.findings, record(tmp_path, "finding")) == (findings, entries)


@pytest.mark.parametrize("job", JOBS)
def test_a_later_stage_counts_its_own_leak_alone(job, tmp_path, messages):
    run, kept, views = job(tmp_path), [], []
    run.train(5, lambda: kept.append(block(1024)))
    run.predict(60, lambda: views.append(block(512)[:1]))
    last = messages()[-1]
    assert last.startswith("leakcb: 1 leak (") and "views" in last and len(run.watcher.findings) == 2


def test_results_in_the_holder_that_leaked_in_training_do_not_take_over_its_finding(tmp_path, messages):
    run, kept = Plain(tmp_path), []
    run.train(5, lambda: kept.append(block(128)[:1]))
    findings, _ = run.watcher.findings, messages()
    with run.watcher as monitor:
        for _ in monitor.watch(range(60), "predict"):
            kept.append(block(256))
    assert sum(map(len, kept)) and run.watcher.findings == findings
    assert messages() == [f"leakcb: no new leak in 60 steps, after 1 leak ({findings[0].holder}) earlier"]


def test_an_action_in_a_later_stage_is_given_no_earlier_finding(tmp_path):
    events, kept = [], []
    run = Plain(tmp_path, on_pressure=[events.append], pressure_at=1e-6)
    run.train(5, lambda: kept.append(block()))
    events.clear()
    run.evaluate(5, block)
    assert run.watcher.findings and [event.findings for event in events] == [()]


def test_a_second_training_that_leaks_again_says_so(tmp_path, messages):
    run, kept = Plain(tmp_path), []
    for _ in range(2):
        run.train(5, lambda: kept.append(block()))
        assert messages()[-1].startswith("leakcb: 1 leak (")
