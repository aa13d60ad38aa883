"""An installed package that defines the model counts as the user's code, however much of it there is."""

import pytest
from runs import script

JOB = """
import sys, torch
sys.path.insert(0, "site-packages")
import big
from leakcb import LeakMonitor

class Logger:
    def __init__(self):
        self.seen = []

    def note(self):
        self.seen.append(torch.ones(16_384))

logger = Logger()
from leakcb.support import user_code
user_code.adopt("big")
with LeakMonitor(log_dir="logs") as monitor:
    for _ in range(200):
        logger.note()
        monitor.step()
print("FOUND", [(each.status, each.holder) for each in monitor.findings])
"""


@pytest.mark.parametrize("name", ["seen", "other.seen"])
def test_its_own_names_do_not_keep_the_scripts_holder_from_being_judged(tmp_path, name):
    body = "".join(f"    if x == {number}: {name}.append(x)\n" for number in range(60))
    functions = (f"def f{number}(x, seen, other):\n{body}" for number in range(100))
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "big.py").write_text("".join(functions))
    assert "FOUND [('leak', 'logger.seen[*]')]" in script(JOB, tmp_path)
