"""Ways of keeping memory that look like something else at first sight."""

import functools
import gc
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from runs import block

from leakcb import LeakMonitor


def findings_of(step, folder, steps=240, phase="train"):
    gc.collect()
    with LeakMonitor(log_dir=folder) as monitor:
        for number in range(steps):
            step(number)
            monitor.step(phase)
    return monitor.findings


def test_a_list_that_a_helper_reads_at_each_step_is_not_a_result(tmp_path):
    def without(items, others):
        seen = {id(each) for each in others}
        return [each for each in items if id(each) not in seen]

    def step(_):
        gone.append(block())
        without([], gone)

    gone = []
    (finding,) = findings_of(step, tmp_path, phase="predict")
    assert (finding.status, finding.location.source) == ("leak", "gone.append(block())")


def test_records_that_are_changed_in_place_get_the_line_that_changes_them(tmp_path):
    def decode(record):
        record["pixels"] = block()

    records = [{"number": number} for number in range(600)]
    (finding,) = findings_of(lambda number: decode(records[7 * number % 600]), tmp_path)
    assert finding.location.source == 'record["pixels"] = block()' and "copy of the record" in finding.fix


def test_a_cache_whose_keys_repeat_ever_more_often_is_no_leak(tmp_path):
    @functools.cache
    def table(length):
        return block(length)

    lengths = random.Random(0)
    findings = findings_of(lambda _: table(8 + 8 * int(lengths.triangular(0, 96, 15))), tmp_path, steps=1000)
    assert "leak" not in {each.status for each in findings}


class Gathers(torchmetrics.Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("values", default=[], dist_reduce_fx="cat")

    def update(self, value):
        self.values.append(value)

    def compute(self):
        return len(self.values)


def test_a_list_that_a_base_class_swaps_at_each_call_still_accumulates(tmp_path):
    metric = Gathers()
    (finding,) = findings_of(lambda _: metric(block()), tmp_path)
    assert finding.status == "leak" and "metric.values" in finding.holder


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, problem, start):
        ctx.problem = problem
        return start * 2

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * 2


def test_a_cycle_through_an_object_on_ctx(tmp_path):
    start = torch.ones(4, requires_grad=True)

    def step(_):
        problem = SimpleNamespace(matrix=block())
        problem.solution = Solve.apply(problem, start) + 1

    (finding,) = findings_of(step, tmp_path)
    assert (finding.cause, finding.holder) == ("reference_cycle", "ctx.problem in Solve")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_reading_the_code_keeps_no_variable_alive(tmp_path):
    def run(most):
        kept, model = [], torch.nn.Linear(1, 1)
        with LeakMonitor(log_dir=tmp_path) as monitor:
            for _ in range(120):
                kept.append(block())
                if len(kept) > most:
                    kept.pop(0)
                monitor.step()
        return weakref.ref(model), weakref.ref(kept[0])

    assert [each() for each in run(1000)] == [None, None]


def test_memory_that_is_freed_meanwhile_does_not_hide_kept_graphs(tmp_path):
    def step(number):
        losses.append((weight * block(256)).exp().mean())
        if number == 10:
            earlier.clear()

    losses, earlier, weight = [], [block(1024) for _ in range(100)], torch.ones(1, requires_grad=True)
    (finding,) = findings_of(step, tmp_path, steps=120)
    assert (finding.status, finding.cause) == ("leak", "autograd_graph")
