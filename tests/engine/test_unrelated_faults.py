"""A fault that has nothing to do with the growth neither hides a leak nor makes one."""

import pytest
from runs import python, record, script

BROKEN_TENSORBOARD = """
import sys, torch
sys.modules["tensorboard.compat.proto.event_pb2"] = None
from leakcb import LeakMonitor

kept = []
with LeakMonitor(log_dir="logs") as monitor:
    for _ in range(100):
        kept.append(torch.ones(65536))
        monitor.step()
"""
HUGE_TENSOR_IN_A_SWEEP = """
import torch
from leakcb import LeakMonitor

models = []

def trial(number):
    models.append(torch.nn.Linear(1024, 2048))
    with LeakMonitor(log_dir=f"logs/{number}") as monitor:
        for _ in range(3):
            monitor.step()
        if number == 5:
            torch.empty(1 << 50)

try:
    for number in range(6):
        trial(number)
except RuntimeError:
    pass
"""
REUSED_DESCRIPTORS = """
import os
from leakcb import LeakMonitor

def pipes():
    return {number for number in range(256) if os.path.realpath(f"/proc/self/fd/{number}").count("pipe:")}

own = os.open("own", os.O_CREAT | os.O_WRONLY)
before = pipes()
with LeakMonitor(log_dir="logs"):
    reused = [os.dup2(own, number) for number in pipes() - before]
for number in reused:
    os.write(number, b"x")
"""


@pytest.mark.slow
@pytest.mark.contained_failure
def test_a_tensorboard_that_cannot_be_imported_costs_only_the_curves(tmp_path):
    (tmp_path / "job.py").write_text(BROKEN_TENSORBOARD)
    code, output = python("job.py", cwd=tmp_path)
    assert code == 0, output
    assert "loading TensorBoard for the curves failed" in output
    assert record(tmp_path, "finding")[-1]["finding"]["status"] == "leak"


def test_earlier_runs_are_not_blamed_for_a_tensor_that_could_never_fit(tmp_path):
    output = script(HUGE_TENSOR_IN_A_SWEEP, tmp_path)
    assert "one tensor" in output
    assert record(tmp_path / "logs" / "5", "finding")[-1]["finding"]["runs_to_oom"] > 0


def test_a_job_that_closes_all_descriptors_keeps_the_files_that_it_opens_next(tmp_path):
    script(REUSED_DESCRIPTORS, tmp_path)
    assert (tmp_path / "own").read_text().startswith("xx")
