"""`guard` stops a run only if memory would not last."""

import gc

import psutil
import pytest
from frameworks import EPOCH_STEPS, JOBS
from runs import MIB, ROOT, block, record, script

from leakcb import LeakError
from leakcb.probes import malloc

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def used():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def guarded(job, folder, room):
    """The job has run once before the limit is set, so that what it loads does not count against the room."""
    job(folder / "warm-up").train(1, block)
    gc.collect()
    malloc.trim_heap()
    limit = used() + room
    return job(folder / "run", "guard", memory_limit=limit), limit


def checkpoints(folder):
    return [*folder.rglob("*.ckpt"), *folder.rglob("trainer_state.json")]


@pytest.mark.parametrize("job", JOBS)
def test_a_run_that_leaks_and_fits_is_not_stopped(job, tmp_path):
    (run, _), kept = guarded(job, tmp_path, 300 * MIB), []
    run.train(8, lambda: kept.append(block(1024)))
    steps = len(kept)  # Inside an assertion, pytest would hand the list on to be printed, which counts as a use.
    assert steps == 8 * EPOCH_STEPS and [each.status for each in run.watcher.findings] == ["leak"]
    assert list(tmp_path.rglob("snapshots/*.json")) and not checkpoints(tmp_path)


@pytest.mark.parametrize("job", JOBS)
def test_a_run_that_will_not_fit_is_saved_and_stopped_in_time(job, tmp_path):
    (run, limit), kept = guarded(job, tmp_path, 300 * MIB), []
    with pytest.raises(LeakError, match=r"kept"):
        run.train(25, lambda: kept.append(block(1024)))
    assert len(kept) > 200 and used() < limit and len(checkpoints(tmp_path)) == 1
    assert {each["trigger"] for each in record(tmp_path, "action") if each["action"] == "abort"} == {"oom_soon"}


SWEEP = """
import sys
from pathlib import Path

import lightning, psutil, pytest

sys.path.append({tests!r})
from frameworks import Lightning
from runs import MIB, block

from leakcb import LeakError

Lightning(Path("warm-up")).train(1, block)
memory = psutil.Process().memory_info()
# The fourth run leaves 18% of the room, well clear of the last tenth, in which `guard` stops. The fifth does not fit.
limit, kept = memory.rss - getattr(memory, "shared", 0) + 490 * MIB, []
with pytest.raises(LeakError, match="kept"):
    for number in range(8):
        run = Lightning(Path(str(number)), "guard", memory_limit=limit)
        run.model.register_buffer("backbone", block(100 * 1024), persistent=False)
        run.train(1, block)
        kept.append(run.model)
print(len(kept), "runs finished")
"""


def test_a_sweep_is_stopped_only_at_the_run_that_will_not_fit(tmp_path):
    """It has a process of its own, since the free heap that other tests leave would change the room."""
    output = script(SWEEP.format(tests=str(ROOT / "tests")), tmp_path)
    assert "4 runs finished" in output, output
