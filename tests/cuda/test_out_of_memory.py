"""Each cause of an out-of-memory error is told apart, and the advice that is printed makes the job fit."""

import pytest
import torch
from device import GIB, allow
from loops import Job  # noqa: F401  (This asks for the fork server that has imported the Trainers.)
from oom_jobs import CASES, callback, hugging_face, llama, mlp, monitor_for, rand, texts
from results import actions, output, record

from leakcb import LeakMonitor


def shrink_to_16_gib(cause=""):
    """The per-process fraction would hide what another process takes."""
    if torch.cuda.mem_get_info()[1] > 17 * GIB and cause != "outside_torch":
        allow(15.5)


@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_named_with_a_repair(name):
    case = CASES[name]
    shrink_to_16_gib(case.cause)
    with pytest.raises(torch.OutOfMemoryError), monitor_for(case.run) as monitor:
        case.run(monitor, False)
    (entry,) = record("oom")
    diagnosis, fix = entry["message"].split("\n  Fix ")
    assert entry["cause"] == case.cause
    assert case.names in "".join(line for line in diagnosis.splitlines() if "Failed" not in line)
    assert case.fix in fix and not [word for word in case.lacks if word in fix]
    assert sum(part["bytes"] for part in entry["parts"]) == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.001)
    assert "Failed   oom_jobs.py" in diagnosis


@pytest.mark.parametrize("name", CASES)
def test_the_repaired_job_fits_and_is_not_warned(name):
    shrink_to_16_gib()
    with monitor_for(CASES[name].run) as monitor:
        CASES[name].run(monitor, True)
    assert not record("oom") and ("oom_soon", "warn") not in actions()


@pytest.mark.parametrize(
    ("layers", "rows", "accumulate", "when"),
    [(14, 8, 4, "at the optimizer's first update"), (10, 16_384, 1, "in the first step after")],
)
def test_optimizer_state_that_will_not_fit_is_told_after_the_first_step(layers, rows, accumulate, when):
    shrink_to_16_gib()
    model, events = mlp(8192, layers), []
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor(on_oom_soon=["warn", events.append]) as monitor:
        for step in monitor.watch(range(1, 9)):
            model(rand(rows, 8192)).mean().backward()
            if step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert [event.step for event in events] == [1]
    assert f"will run out {when}" in output() and "Adafactor" in output().split("out of memory")[0]


@pytest.mark.parametrize("batches", [200, 120])
def test_a_pass_that_gathers_too_much_is_told_early_and_one_that_fits_is_not(batches):
    def predict():
        for _ in monitor.watch(range(batches), "predict"):
            results.append(model(rand(25_600, 1024)))
        return torch.stack([each.sum() for each in results])

    shrink_to_16_gib()
    model, results, events = mlp(1024, 1), [], []
    with torch.no_grad(), LeakMonitor(on_oom_soon=["warn", events.append]) as monitor:
        try:
            predict()
        except torch.OutOfMemoryError:
            assert 150 < len(results) < batches
    assert [event.step < 40 for event in events] == [True] * (batches == 200)


def test_hugging_faces_evaluation_is_told_before_it_fails():
    shrink_to_16_gib()
    trainer = hugging_face(llama(1, 128, 8000), texts(512, 800), {"compute_metrics": lambda _: {}})
    with pytest.raises(torch.OutOfMemoryError):
        trainer.evaluate()
    callback().monitor.close()
    assert ("oom_soon", "warn") in actions()
    assert "eval_accumulation_steps" in output()
