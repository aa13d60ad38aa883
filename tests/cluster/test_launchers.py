"""A leak on rank 1 only, under each real launcher."""

import os
import re
import tempfile
from pathlib import Path

import forks
import pytest
import torch
import transformers
from cluster import loops
from cluster.loops import MANY, Net, digest, records, stops
from cluster.trainers import Module, hugging_face, lightning, loader

from leakcb import LeakCallback

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def check_stopped_together(outcome, folder, log_dir):
    """Return the step."""
    assert outcome.code != 0
    assert len(stops(folder)) == 2, outcome.output
    first, second = stops(folder)
    assert first == second
    assert [(rank, "history[*]" in holder) for rank, holder in first["findings"]] == [(1, True)]
    assert "leakcb [rank 1]: memory leak on the host" in outcome.output
    assert not outcome.warnings
    assert [entry["outcome"] for entry in records(log_dir, "end")] == ["aborted", "aborted"]
    assert len({entry["run"] for entry in records(log_dir, "start")}) == 1
    assert records(log_dir / "rank1", "finding") and not records(log_dir / "rank0", "finding")
    assert len(list(log_dir.glob("rank*/events.out.tfevents.*"))) == 2
    return first["step"]


def resume_plain_loop():
    state, model = torch.load("state.pt"), Net()
    model.load_state_dict(state["model"])
    optimizer = loops.sgd(model)
    optimizer.load_state_dict(state["optimizer"])
    for step in range(state["done"], state["done"] + 5):
        loops.train_step(model, optimizer, step)
    return state["done"], digest(model) == loops.trained(state["done"] + 5)[0]


def test_a_plain_loop_under_torchrun_stops_after_a_slow_checkpoint(python, launch, tmp_path):
    outcome = python(HERE / "loops.py", ranks=2)
    (log_dir,) = (tmp_path / "leakcb_logs").iterdir()
    step = check_stopped_together(outcome, tmp_path, log_dir)
    assert launch(resume_plain_loop).value == [step, True]


def finish_lightning(steps, checkpoint):
    trainer = lightning(strategy="ddp", devices=2, accumulate_grad_batches=3, max_steps=steps)
    trainer.fit(model := Module(), loader(MANY), ckpt_path=checkpoint)
    return trainer.global_step, digest(model)


def test_lightning_ddp_stops_between_accumulations_and_resumes(python, launch, tmp_path):
    log_dir = tmp_path / "lightning_logs/version_0"
    step = check_stopped_together(python(HERE / "trainers.py", "lightning", imported=forks.BOTH), tmp_path, log_dir)
    (path,) = log_dir.glob("checkpoints/*")
    assert path.name == f"leakcb-step={step}.ckpt"
    resumed, unbroken = (launch.ranks(2, finish_lightning, step + 4, start)[1].value for start in (str(path), None))
    assert resumed == unbroken


def finish_hugging_face(checkpoint):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)
            control.should_training_stop = state.global_step == stops(Path())[0]["step"] + 4

    steps = []
    # Older transformers load each rank's optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    hugging_face(model := Net(), Stop(), gradient_accumulation_steps=2, ddp_backend="gloo").train(checkpoint)
    return steps[0], digest(model)


def test_hugging_face_under_torchrun_stops_and_resumes(python, launch, tmp_path):
    outcome = python(HERE / "trainers.py", "transformers", ranks=2)
    (log_dir,) = (tmp_path / "out/runs").iterdir()
    step = check_stopped_together(outcome, tmp_path, log_dir)
    resumed, unbroken = (launch.ranks(2, finish_hugging_face, at)[1].value for at in (f"out/checkpoint-{step}", None))
    assert resumed == [step + 1, unbroken[1]]


def fit_in_children(strategy, policy, oom_in=None):
    os.mkdir("temporary")
    tempfile.tempdir = os.path.abspath("temporary")
    callback, error = LeakCallback(policy), ""
    try:
        lightning(callback, strategy=strategy, devices=2).fit(Module(1, oom_in), loader(300))
    except Exception as raised:
        error = str(raised)
    assert callback.findings == callback.monitor.findings
    return [[each.rank, each.status, each.holder] for each in callback.findings], error


@pytest.mark.parametrize(("strategy", "policy"), [("ddp_spawn", "abort"), ("ddp_fork", "warn")])
def test_the_parent_gets_the_findings_of_its_ranks(launch, tmp_path, strategy, policy):
    outcome = launch(fit_in_children, strategy, policy)
    findings, error = outcome.value
    assert findings == [[1, "leak", "model.net.history[*]"]]
    assert ("LeakError" in error) == (policy == "abort")
    assert len(list(tmp_path.glob("leakcb_logs/*/checkpoints/*.ckpt"))) == (policy == "abort")
    ending = "aborted" if policy == "abort" else "finished"
    assert [entry["outcome"] for entry in records(tmp_path, "end")] == [ending, ending]
    assert "no leak on rank 0, and findings on 1 other rank," in outcome.output
    assert not list(tmp_path.glob("temporary/leakcb*"))


def test_a_forked_rank_explains_its_own_out_of_memory_error(launch, tmp_path):
    outcome = launch(fit_in_children, "ddp_fork", "warn", "step 7")
    assert "can't allocate memory" in outcome.value[1]
    assert re.search(r"leakcb \[rank \d\]: out of memory on the host at step 7: one tensor", outcome.output)
    assert {entry["verdict"] for entry in records(tmp_path, "oom")} == {"step_too_big"}
