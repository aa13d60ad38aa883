"""`leakcb run` and `leakcb report` on a script that trains on the device."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from results import assert_silent, record

SCRIPT = Path(__file__).with_name("unwatched_training.py")


def leakcb(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "leakcb", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("kind", "policy", "outcome", "cause", "line"),
    [
        ("RunningHeldOutLoss", "abort", "aborted", "autograd_graph", "self.held_out += loss"),
        ("ActivationHook", "warn", "finished", "tensor_accumulation", "self.activations.append(result.detach())"),
    ],
)
def test_a_leak_is_named(kind, policy, outcome, cause, line):
    code, output = leakcb("run", "--policy", policy, "--log-dir", "logs", SCRIPT, kind)
    assert (code != 0, record("end")[-1]["outcome"]) == (policy == "abort", outcome)
    assert len({entry["id"] for entry in record("finding")}) == 1
    finding = record("finding")[-1]["finding"]
    assert (finding["status"], finding["memory"], finding["cause"]) == ("leak", "cuda:0", cause)
    assert finding["location"]["source"] == line
    assert finding["bytes_per_step"] == pytest.approx(int(re.search(r"grew by (\d+) bytes", output)[1]), rel=0.25)

    code, output = leakcb("report", "logs")
    assert code == 1
    assert "cuda:0" in output
    assert line in output


@pytest.mark.parametrize("kind", ["RunningHeldOutLossRepaired", "ActivationHookRepaired"])
def test_its_repair_is_silent(kind):
    code, _ = leakcb("run", "--policy", "abort", "--log-dir", "logs", SCRIPT, kind)
    assert code == 0
    assert_silent()
