"""Each row of docs/stacks.md, healthy and leaking. The jobs are in `jobs/`."""

import shutil
from pathlib import Path

import pytest
from launcher.support import leaks, records, run

from leakcb.cli import main

JOBS = sorted(Path(__file__).with_name("jobs").glob("*.py"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize("case", ["healthy", "leak"])
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_a_job(job, case, tmp_path):
    shutil.copy(job, tmp_path)
    result = run(tmp_path, job.name, case, env={**OFFLINE, "KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    if case == "healthy":
        assert "leakcb: no leak in" in result.stderr
        assert main(["report", str(tmp_path), "--fail-on", "leak,growing,unexplained,oom"]) == 0
    else:
        ((holder, source),) = (leak for path in records(tmp_path) for leak in leaks(path))
        assert holder.startswith("kept[") and source.startswith("kept.append(")
