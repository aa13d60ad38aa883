"""Verdicts beside torch.compile are the usual ones. Beside a debugger or a coverage tool, unknown is never a leak."""

import itertools
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from code_reading.test_bounds import BOUNDED, MOST, findings_of
from omegaconf import OmegaConf
from runs import block, script


@pytest.fixture
def debugger():
    sys.settrace(lambda *_: None)
    if sys.version_info >= (3, 12):
        sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "test")
    yield
    sys.settrace(None)
    if sys.version_info >= (3, 12):
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)


@pytest.mark.parametrize("make", BOUNDED)
def test_no_bound_is_called_a_leak_beside_a_debugger(make, debugger, tmp_path):
    statuses, _ = findings_of(make(), tmp_path, epochs=4, steps=20)
    assert "leak" not in statuses


def test_a_list_that_nothing_limits_is_still_a_leak_beside_a_debugger(debugger, tmp_path):
    kept = []
    _, findings = findings_of(lambda: kept.append(block()), tmp_path)
    assert [each.status for each in findings] == ["leak"]


def count_from_a_call(kept, state):
    if next(state.numbers) < MOST:
        kept.append(block())


def limit_in_a_hydra_config(kept, state):
    number = next(state.numbers)
    if number < state.config.most:
        kept.append(block())


def random_draw(kept, state):
    if state.generator.random() < 0.9:
        kept.append(block())


def threshold_on_a_loss(kept, state):
    loss = torch.ones(4).mean()
    if loss.item() > 0:
        kept.append(block())


def same_name(kept, state):
    name = "".join(state.name)
    if name == state.name:
        kept.append(block())


def on_one_rank(kept, state):
    if next(state.rank) == 0:
        kept.append(block())


def not_on_other_ranks(kept, state):
    if next(state.rank) != 0:
        return
    kept.append(block())


class Recorder:
    def __init__(self, levels):
        self.is_on = next(levels) > 1


def another_run(epochs):
    recorder = Recorder(itertools.repeat(0))
    for epoch in epochs:
        recorder.is_on = epoch < 2


def start_another_run(pool):
    pool.submit(another_run, range(3))


def behind_a_setting(kept, state):
    if state.recorder.is_on:
        kept.append(block())


@pytest.mark.parametrize(
    ("step", "is_leak"),
    [
        (count_from_a_call, False),
        (limit_in_a_hydra_config, False),
        (random_draw, True),
        (threshold_on_a_loss, True),
        (same_name, True),
        (on_one_rank, True),
        (not_on_other_ranks, True),
        (behind_a_setting, True),
    ],
)
def test_a_test_that_cannot_be_read_may_be_a_limit_unless_it_cannot_run_out(step, is_leak, tmp_path):
    kept, config = [], OmegaConf.create({"most": MOST})
    state = SimpleNamespace(numbers=itertools.count(), config=config, generator=random.Random(0), name="train")
    state.rank, state.recorder = itertools.repeat(0), Recorder(itertools.repeat(2))
    statuses, _ = findings_of(lambda: step(kept, state), tmp_path)
    assert ("leak" in statuses) == is_leak


COMPILED_JOB = """
import itertools, random, sys, torch, leakcb
from leakcb.support import clock

clock.default = clock.SimulatedClock
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
reservoir, history, numbers = [], {{"rows": []}}, itertools.count()

def forward(x):
    y = model(x)
    torch._dynamo.graph_break()
    return y.square().mean()

def remember(item):
    number = next(numbers)
    if number < 1000:
        reservoir.append(item)
    elif (slot := random.randrange(number)) < 1000:
        reservoir[slot] = item

def train(forward, method):
    for epoch in range(6):
        for step in monitor.watch(range(40)):
            # A new shape in the first epoch compiles again, while the lines are being watched.
            loss = forward(torch.ones(2 if step < {new_shape_at} else 3, 4))
            loss.backward()
            remember(torch.ones(16_384))
            getattr(history["rows"], method)(torch.ones(20_000))  # leaks

with leakcb.LeakMonitor(on_leak=[], on_growing=[]) as monitor:
    train(torch.compile(forward, backend="aot_eager"), "append")
print([(each.status, each.holder, each.location.line, each.location.hint) for each in monitor.findings])
print(dict(torch._dynamo.utils.counters["frames"]), forward(torch.ones(1, 4)).item())
"""


def test_code_outside_compiled_regions_is_traced_and_the_compiler_does_not_notice(tmp_path):
    job = COMPILED_JOB.format(new_shape_at=12)
    line = 1 + next(number for number, text in enumerate(job.splitlines()) if text.endswith("# leaks"))
    findings, compiled = script(job, tmp_path).splitlines()[-2:]
    assert findings == str([("leak", "history['rows'][*]", line, False)])
    unwatched = job.replace("clock.default = ", "import os; os.environ['LEAKCB_DISABLE'] = '1'; _ = ")
    assert script(unwatched, tmp_path).splitlines()[-2:] == ["[]", compiled]


def test_a_limit_inside_a_compiled_region_is_unknown(tmp_path):
    job = COMPILED_JOB.format(new_shape_at=0).replace(
        "    y = model(x)", "    y = model(x); remember(x.repeat(2000, 1))"
    )
    job = job.replace("            remember(torch.ones(16_384))\n", "").replace('"append")', '"count")')
    assert "'leak'" not in script(job, tmp_path).splitlines()[-2]
