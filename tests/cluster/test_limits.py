"""Deaths that no handler sees, and stopping before them."""

import dataclasses
import json
import os
import time
from pathlib import Path

import pytest
import torch
from cluster.loops import MANY, MIB, STOP, Net, digest, limit_address_space, records, trained, until, used_bytes
from cluster.trainers import Module, hugging_face, lightning, loader

from leakcb import LeakCallback, LeakError, LeakMonitor
from leakcb.report.reading import read_run

SECRET = "a-value-of-the-environment"


def leak_until_killed():
    os.environ["API_TOKEN"] = SECRET
    monitor, kept = LeakMonitor("snapshot", log_dir="logs"), []
    weight = torch.full((4096,), 0.987654321, requires_grad=True)
    for step in range(1, 10**6):
        kept.append(weight.clone())
        time.sleep(0.01)
        monitor.step()
        if monitor.findings:
            with open("progress", "a") as file:
                print(step, time.time(), file=file)


def test_the_record_of_a_killed_run_opens_and_is_current(launch, tmp_path):
    def progress():
        lines = (tmp_path / "progress").read_text().splitlines() if (tmp_path / "progress").exists() else []
        return [tuple(map(float, line.split())) for line in lines]

    pid = launch.start(leak_until_killed)
    until(lambda: (seen := progress()) and seen[-1][1] - seen[0][1] > 9)
    assert launch.kill(pid).code == -9
    with (tmp_path / "logs/rank0/record.jsonl").open("a") as record:
        record.write('{"type":"sample","time":17')
    (attempt,) = read_run(tmp_path / "logs").attempts
    assert (attempt.state, attempt.verdict) == ("killed", "leak")
    assert attempt.groups[0].worst.finding.holder.startswith("kept[*]")
    # A step sleeps for 10 ms or more, so this is five seconds' worth however slow the machine is.
    assert attempt.ranks[0].last["sample"]["step"] > progress()[-1][0] - 500 > progress()[0][0] - 500
    files = [path for path in (tmp_path / "logs").rglob("*") if path.is_file()]
    assert len(files) == 3
    assert not any(text in path.read_bytes() for path in files for text in (SECRET.encode(), b"API_TOKEN=", b"0.9877"))


def stop_before_the_limit(framework, mebibytes, policy):
    kept, model = [], Module() if framework == "lightning" else Net()

    def leak(*_):
        if not kept:
            limit_address_space(800 * MIB)
        kept.append(torch.ones(mebibytes * MIB, dtype=torch.uint8))

    getattr(model, "net", model).register_forward_hook(leak)
    with pytest.raises((LeakError, RuntimeError, MemoryError)) as raised:
        if framework == "lightning":
            lightning(LeakCallback(policy)).fit(model, loader(MANY))
        elif framework == "transformers":
            hugging_face(model, LeakCallback(policy)).train()
        else:
            with LeakMonitor(policy, checkpoint=lambda: torch.save(model.state_dict(), "model.ckpt")) as monitor:
                trained(MANY, lambda _: (leak(), monitor.step()))
    return raised.type is LeakError, len(kept)


@pytest.mark.parametrize("mebibytes", [2, 40], ids=["slow", "fatal in 20 steps"])
@pytest.mark.parametrize("framework", ["plain", "lightning", "transformers"])
def test_abort_saves_and_stops_before_a_real_limit(launch, tmp_path, framework, mebibytes):
    outcome = launch(stop_before_the_limit, framework, mebibytes, "abort")
    stopped, steps = outcome.value
    assert stopped and steps < 800 / mebibytes, outcome.output
    assert len([*tmp_path.rglob("*.ckpt"), *tmp_path.rglob("trainer_state.json")]) == 1
    assert not outcome.warnings


def test_without_abort_the_same_run_dies(launch):
    stopped, steps = launch(stop_before_the_limit, "plain", 40, "warn").value
    assert not stopped and steps <= 20


def abort_and_resume(framework, batches):
    """The leak is mended before resuming. Return the weights at the end, with and without the interruption."""

    def run(*callbacks, leaky=False, checkpoint=None):
        if framework == "lightning":
            trainer = lightning(*callbacks, accumulate_grad_batches=4, max_epochs=360 // batches)
            trainer.fit(model := Module(0 if leaky else None), loader(batches), loader(2), ckpt_path=checkpoint)
        else:
            options = {"gradient_accumulation_steps": 2, "num_train_epochs": 360 // batches}
            hugging_face(model := Net(leaky), *callbacks, rows=2 * batches, **options).train(checkpoint)
        return digest(model)

    with pytest.raises(LeakError):
        run(LeakCallback("abort"), leaky=True)
    (checkpoint,) = [*Path().rglob("*.ckpt"), *Path().glob("out/checkpoint-*")]
    return run(LeakCallback("abort"), checkpoint=str(checkpoint)), run(checkpoint=str(checkpoint)), run()


@pytest.mark.parametrize("batches", [360, 4], ids=["within an epoch", "at an epoch's end"])
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_an_aborted_run_resumes_to_the_same_weights(launch, framework, batches):
    assert len(set(launch(abort_and_resume, framework, batches).value)) == 1


def abort_in_validation(framework):
    """Return the weights at the end, with and without the interruption."""

    def run(*callbacks, checkpoint=None):
        def leak(*_):
            if callbacks and not model.training:
                kept.append(torch.ones(8 * MIB, dtype=torch.uint8))

        model, kept = Module() if framework == "lightning" else Net(), []
        if framework == "lightning":
            model.on_validation_batch_start = leak
            trainer = lightning(*callbacks, accumulate_grad_batches=2, max_epochs=3, num_sanity_val_steps=0)
            trainer.fit(model, loader(10), loader(40), ckpt_path=checkpoint)
        else:
            model.register_forward_hook(leak)
            options = {"eval_strategy": "epoch", "num_train_epochs": 3, "per_device_eval_batch_size": 1}
            trainer = hugging_face(model, *callbacks, rows=20, **options)
            trainer.eval_dataset.count = 40
            trainer.train(checkpoint)
        return digest(model)

    expected = run()
    with pytest.raises(LeakError):
        run(LeakCallback(memory_limit=used_bytes() + 100 * MIB, pressure_at=0.99, **STOP))
    (checkpoint,) = [*Path().rglob("*.ckpt"), *Path().glob("out/checkpoint-*")]
    return run(checkpoint=str(checkpoint)), expected


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_run_aborted_for_its_validation_resumes_to_the_same_weights(launch, framework):
    resumed, unbroken = launch(abort_in_validation, framework).value
    assert resumed == unbroken


def change_quietly():
    monitor = LeakMonitor()
    trained(300, lambda _: monitor.step(), leaky=True)
    (entry,) = monitor._engine._run.tracker.entries
    monitor._engine._run.tracker.end_stage()
    monitor._engine.stage.progress.steps = 0
    entry.finding = dataclasses.replace(entry.finding, steps_to_oom=7)
    monitor.close()
    return json.loads(json.dumps(dataclasses.asdict(entry.finding)))


def test_the_record_has_the_last_word_on_a_finding_that_was_not_news(launch, tmp_path):
    assert launch(change_quietly).value == records(tmp_path, "finding")[-1]["finding"]
