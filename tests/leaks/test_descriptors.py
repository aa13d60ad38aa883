"""A run that dies of "Too many open files" keeps its record, and gets a finding."""

import json

import pytest
from runs import record, script

from leakcb.cli import main

pytest.importorskip("resource")

JOB = """
import os, resource
from leakcb import LeakMonitor
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
kept = []
try:
    with LeakMonitor(log_dir="logs") as monitor:
        for step in range(300):
            for _ in range({count}):
                {line}
            monitor.step()
except OSError:
    pass
"""


@pytest.mark.parametrize(
    ("count", "line", "status", "holder"),
    [
        ("32", "kept.append(open(__file__))", "leak", "kept[*]"),
        ("90", "os.open(__file__, os.O_RDONLY)", "leak", None),
        ("600 * (step == 20)", "kept.append(open(__file__))", "growing", None),
    ],
)
def test_the_last_descriptor(tmp_path, capsys, count, line, status, holder):
    output = script(JOB.format(count=count, line=line), tmp_path)
    assert "no leak" not in output and record(tmp_path, "end")[0]["outcome"] == "error"
    code = main(["report", "--json", str(tmp_path / "logs")])
    (finding,) = json.loads(capsys.readouterr().out)["runs"][0]["findings"]
    assert (finding["status"], finding["cause"], finding["holder"]) == (status, "handles", holder)
    assert finding["location"]["source"] == line
    assert code == 1 if status == "leak" else "ulimit -n" in finding["fix"]


IN_A_WORKER = """
import os, resource, torch
from leakcb import LeakMonitor
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        for _ in range(20):
            os.open(__file__, os.O_RDONLY)
        return index

try:
    with LeakMonitor(log_dir="logs") as monitor:
        loader = torch.utils.data.DataLoader(Shards(), num_workers=1, collate_fn=list, multiprocessing_context="fork")
        for batch in monitor.watch(loader):
            pass
except OSError:
    pass
"""


def test_a_worker_that_has_none_left(tmp_path):
    output = script(IN_A_WORKER, tmp_path)
    assert "A DataLoader worker gains open files" in output and main(["report", str(tmp_path / "logs")]) == 1
