"""The mark "the first fix, applied, fits": a job dies, and is run again as each of its predicted fixes says."""

import dataclasses
import multiprocessing
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from device import GIB, allow
from fitting_jobs import Settings, follow, generating, plain, under_hugging_face, under_lightning
from loops import Job  # noqa: F401  (This asks for the fork server that has imported the Trainers.)
from oom_jobs import callback, mlp, rand
from results import record

from leakcb import LeakMonitor
from leakcb.oom import failure_state

TRAINING = (plain, under_lightning, under_hugging_face)
# The words that the first fix must have, for a job under each of its frameworks.
JOBS = {
    "batch": ("smaller batch", Settings("one layer", 250, 2048), TRAINING),
    "layers": ("checkpoint(layer", Settings("deep", 40, 2048), TRAINING),
    "sequence": ("checkpoint_sequential", Settings("sequence", 1, 100_000), [plain]),
    "switch": ("checkpointing", Settings("llama", 14, 2048), TRAINING),
    "eval mode": (".train()", Settings("llama", 14, 2048, checkpointing=True, training=False), [plain]),
    "together": ("; and use a smaller batch", Settings("deep", 2, 140_000), [plain]),
    "scratch": ("fused", Settings("wide", 2, 8), TRAINING),
    "clipping": ("foreach=False", Settings("wide", 2, 8, mixed=True, clips=True), [under_lightning]),
    "state": ("dafactor", Settings("wider", 2, 8), TRAINING),
    "weights": ("LoRA", Settings("widest", 2, 8), TRAINING),
    "precision": ("mixed precision", Settings("one layer", 1, 420_000), TRAINING),
    "by hand": ("scaled_dot_product", Settings("attention", 1, 12_000, attention="eager"), [plain]),
    "eager": ('"sdpa"', Settings("llama", 1, 8192, attention="eager"), [under_hugging_face]),
    "logits": ("chunks", Settings("vocabulary", 1, 16_384), [plain]),
    "length": ("Truncate", Settings("one layer", 1, 900_000, mixed=True), [under_hugging_face]),
    "samples": ("num_return_sequences=", Settings("llama", 300, 512), [generating]),
}
CASES = [
    pytest.param(words, settings, job, id=f"{name}-{job.__name__}")
    for name, (words, settings, jobs) in JOBS.items()
    for job in jobs
]


def to_its_end(job, settings):
    failure_state._REPLAY_SECONDS = 60  # A slow machine must predict the same.
    if torch.cuda.mem_get_info()[1] > 17 * GIB:
        allow(15.5)
    with callback().monitor:
        job(settings)
    Path("peak.txt").write_text(str(torch.cuda.max_memory_allocated() / GIB))


def run(job, settings):
    """In a process that the error ends. Return the peak in GiB, or else the explanation."""
    for folder in filter(Path.is_dir, Path().iterdir()):
        shutil.rmtree(folder)
    process = multiprocessing.get_context("fork").Process(target=to_its_end, args=(job, settings))
    process.start()
    process.join()
    return record("oom")[0]["message"] if process.exitcode else float(Path("peak.txt").read_text())


@pytest.mark.parametrize(("words", "settings", "job"), CASES)
def test_the_first_fix_applied_fits(words, settings, job):
    first, *others = run(job, settings).split("\n  Fix ")[1].splitlines()
    assert words in first and "unchecked" not in first
    for fix in [first, *(each for each in others if "unchecked" not in each)]:
        peak = run(job, follow(fix, settings))
        assert isinstance(peak, float), peak
        predicted = float(re.search(r": about ([\d.]+) GiB", fix)[1])
        print("MEASURED", predicted, round(peak, 2), fix[:70].strip())
        # These repairs are worked out from a replay without them, and are bounds.
        is_bound = re.search("LoRA|dafactor|chunks|scaled_dot_product", fix)
        assert peak < 1.1 * predicted if is_bound else peak == pytest.approx(predicted, rel=0.1)


@pytest.mark.parametrize("name", ["batch", "switch"])
def test_the_advised_batch_is_most_of_the_largest_that_fits(name):
    settings = JOBS[name][1]
    advised = int(re.search(r"about (\d+) instead of", run(plain, settings))[1])
    larger = dataclasses.replace(settings, batch=int(advised / 0.7) + 1)
    assert "out of memory" in run(plain, larger)


CALLS = []


class Busy(torch.nn.Module):
    """Changes all that it can reach, in each forward pass."""

    def __init__(self, log):
        super().__init__()
        self.norm, self.net, self.log = torch.nn.BatchNorm1d(1024, device="cuda"), mlp(1024, 12), log
        self.count, self.seen = 0, []

    def forward(self, x):
        self.count += 1
        self.seen.append(random.random() + torch.rand(()))
        self.norm.weight.data = self.norm.weight.data.clamp(0, 1)
        self.log.write("forward\n")
        CALLS.append(self.count)
        torch.save(self.count, "count.pt")
        return self.net(self.norm(x))


def changing_things(_):
    def state():
        weights = [(type(each), each.data_ptr(), each._version, each.grad) for each in model.parameters()]
        generators = random.getstate(), torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
        return weights, generators, model.count, len(model.seen), list(CALLS), log.tell(), torch.load("count.pt")

    with open("log.txt", "w") as log:
        model, rows = Busy(log), rand(200_000, 1024)
        try:
            with LeakMonitor():
                try:
                    model(rows).mean().backward()
                finally:
                    before = state()
        finally:
            Path("unchanged.txt").write_text(str(state() == before))


def test_a_replay_changes_nothing_and_says_what_a_smaller_batch_does():
    message = run(changing_things, None)
    assert "for the whole step" in message and "statistics of batch normalization" in message
    assert Path("unchanged.txt").read_text() == "True"


def contrastive(_):
    model, queries, answers = mlp(1024, 1), rand(512, 2000, 1024), rand(512, 100, 1024)
    scores = model(queries).mean(1) @ model(answers).mean(1).T
    torch.nn.functional.cross_entropy(scores, torch.arange(len(scores), device="cuda")).backward()


def test_accumulating_under_a_loss_that_compares_rows_is_said_to_change_the_results():
    assert "the loss compares the rows" in run(contrastive, None)


def one_huge_row(_):
    model, row = mlp(1024, 1, torch.bfloat16), rand(1, 1_500_000, 1024).bfloat16()
    (model(row) * model(row)).float().square().mean().backward()


def test_it_says_when_no_repair_is_predicted_to_fit():
    assert "No repair that leakcb can predict makes it fit" in run(one_huge_row, None)


def writing_a_file(_):
    def forward_hook(*_):
        with open("lines.txt", "a") as file:
            file.write("one\n")

    model, rows = mlp(1024, 12), rand(200_000, 1024)
    model.register_forward_pre_hook(forward_hook)
    model(rows).mean().backward()


def going_on(_):
    model, rows = mlp(1024, 12), rand(200_000, 1024)
    try:
        with LeakMonitor():
            model(rows).mean().backward()
    except torch.OutOfMemoryError:
        model(rows[:8])
    raise RuntimeError("the end")


@pytest.mark.parametrize(("job", "reason"), [(writing_a_file, "PermissionError"), (going_on, "may go on")])
def test_without_a_prediction_the_advice_has_no_number_and_is_called_unchecked(job, reason):
    needs, fix = run(job, None).split("\n  Needs ")[1].split("\n  Fix ")
    assert reason in needs and "the advice is unchecked" in needs
    assert "smaller batch" in fix and "about" not in fix
    assert job is going_on or Path("lines.txt").read_text() == "one\n"
