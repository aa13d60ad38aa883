"""The engine's promises: order, records, lifetimes and threads."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import forks
import pytest
import torch
from runs import block, forked, python, record, script

from leakcb import LeakError, LeakMonitor, assert_no_leak
from leakcb.cli import main
from leakcb.heap.walk import Walk
from leakcb.leaks.holders.detector import Holders


def leak(monitor, epochs=6, kept=None):
    kept = [] if kept is None else kept
    for _ in range(epochs):
        for _ in monitor.watch(range(40)):
            kept.append(block())


def fail(*_, **__):
    raise ZeroDivisionError


def test_actions_run_in_the_order_written_and_abort_last(tmp_path):
    order = []
    actions = [lambda _: order.append("first"), "abort", "checkpoint", lambda _: order.append("sent")]
    monitor = LeakMonitor(log_dir=tmp_path, checkpoint=lambda: order.append("saved"), on_leak=actions)
    with pytest.raises(LeakError), monitor:
        leak(monitor)
    assert order == ["first", "saved", "sent"]


def test_an_action_after_a_checkpoint_that_never_comes_still_runs(tmp_path):
    order, kept = [], []
    with LeakMonitor(log_dir=tmp_path, checkpoint=fail, on_leak=["checkpoint", order.append]) as monitor:
        for _ in range(200):
            kept.append(block())
            monitor.step()
    assert [event.trigger for event in order] == ["leak"]


HUGGING_FACE = """
import glob, torch, leakcb
from transformers import Trainer, TrainingArguments
class Net(torch.nn.Linear):
    kept = []
    def forward(self, x):
        self.kept.append(torch.ones(50_000))
        return {"loss": super().forward(x).sum()}
def upload(event):
    print("uploading", len(glob.glob("out/checkpoint-*/trainer_state.json")))
callback = leakcb.LeakCallback(on_leak=["checkpoint", upload, "abort"])
arguments = TrainingArguments("out", num_train_epochs=8, save_strategy="no", use_cpu=True, disable_tqdm=True)
try:
    Trainer(Net(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 160, callbacks=[callback]).train()
except leakcb.LeakError:
    import sys
    print("aborted", [name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
"""


def test_hugging_face_saves_before_later_actions_and_never_imports_lightning(tmp_path):
    lines = script(HUGGING_FACE, tmp_path).splitlines()
    assert "uploading 1" in lines and lines[-1] == "aborted []"


def test_the_callback_becomes_lightnings_whenever_that_is_imported(tmp_path):
    job = (
        "from leakcb import LeakCallback\nclass Mine(LeakCallback): pass\ncallback = Mine()\n"
        "import lightning, pytorch_lightning\n"
        "for each in (lightning, pytorch_lightning):\n"
        "    assert issubclass(Mine, each.Callback) and callback in each.Trainer(callbacks=callback).callbacks\n"
        "print('both')"
    )
    code, output = python("-c", job, cwd=tmp_path)
    assert code == 0 and output.endswith("both\n"), output


KILLED = """
import os, time, torch, leakcb
def die(*_):
    time.sleep({seconds})
    os.kill(os.getpid(), 9)
kept = []
with leakcb.LeakMonitor(log_dir="logs", on_leak=[die]) as monitor:
    for _ in range(8):
        for _ in monitor.watch(range(100)):
            kept.append({work})
"""


@pytest.mark.skipif(os.name == "nt", reason="sends SIGKILL")
@pytest.mark.parametrize(("work", "seconds", "code"), [("die()", 2, 0), ("torch.ones(10_000)", 0, 1)])
def test_a_kill_in_the_first_step_or_in_an_action_leaves_a_record(tmp_path, work, seconds, code):
    (tmp_path / "job.py").write_text(KILLED.format(work=work, seconds=seconds))
    assert forked(forks.TORCH, "job.py", cwd=tmp_path)[0] == -9
    assert [entry["name"] for entry in record(tmp_path, "stage")] == ["loop"]
    assert main(["report", str(tmp_path / "logs")]) == code


def test_a_rank_that_is_known_only_at_the_first_step_gets_its_own_folder(tmp_path, monkeypatch):
    with LeakMonitor(log_dir=tmp_path) as monitor:
        monkeypatch.setenv("RANK", "3")
        monkeypatch.setenv("WORLD_SIZE", "4")
        monitor.step()
    assert [path.name for path in tmp_path.iterdir()] == ["rank3"]
    assert record(tmp_path, "end")[0]["step"] == 1


def test_a_record_that_is_deleted_is_begun_again_and_keeps_the_leak(tmp_path):
    with LeakMonitor(log_dir=tmp_path) as monitor:
        leak(monitor, kept=(kept := []))
        next(tmp_path.rglob("record.jsonl")).unlink()
        leak(monitor, 1, kept)
    assert main(["report", str(tmp_path)]) == 1


@pytest.mark.contained_failure
@pytest.mark.parametrize(("owner", "name"), [(Walk, "__init__"), (Holders, "examine")])
def test_an_inspection_that_fails_resolves_nothing(tmp_path, monkeypatch, caplog, owner, name):
    with LeakMonitor(log_dir=tmp_path) as monitor:
        leak(monitor, kept=(kept := []))
        monkeypatch.setattr(owner, name, fail)
        leak(monitor, 60, kept)
    assert [finding.status for finding in monitor.findings if finding.holder] == ["leak"]
    assert "part of leakcb's own work failed" in caplog.messages[-1]
    assert [entry["subject"] for entry in record(tmp_path, "missing")] == ["some growth"]


@pytest.mark.contained_failure
def test_an_assertion_does_not_pass_because_leakcb_has_failed(monkeypatch):
    monkeypatch.setattr(Walk, "__init__", fail)
    with pytest.raises(RuntimeError, match="could not check"):
        assert_no_leak(lambda: None)


def test_a_monitor_that_is_never_closed_keeps_nothing_alive_and_still_ends_its_record(tmp_path):
    class Trial:
        def __init__(self):
            self.model = torch.nn.Linear(8, 8)
            self.monitor = LeakMonitor(log_dir=tmp_path, checkpoint=self.run, on_leak=[self.run])

        def run(self, _event=None):
            for _ in self.monitor.watch(range(20)):
                pass
            return weakref.ref(self.model)

    model = Trial().run()
    gc.collect()
    assert model() is None
    assert [entry["outcome"] for entry in record(tmp_path, "end")] == ["finished"]


@pytest.mark.real_clock
def test_many_threads_may_step_one_monitor(tmp_path):
    monitor, start = LeakMonitor(log_dir=tmp_path), threading.Barrier(4)

    def serve(_):
        start.wait()
        for _ in range(3000):
            block(1)
            monitor.step("predict")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    monitor.close()
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]
    assert record(tmp_path, "end")[0]["step"] == pytest.approx(12_000, rel=0.01)


def test_an_action_may_close_its_monitor(tmp_path):
    monitor = LeakMonitor(log_dir=tmp_path, on_growing=[lambda _: monitor.close()])
    leak(monitor, 2)
    monitor.close()
    assert [entry["outcome"] for entry in record(tmp_path, "end")] == ["finished"] * 2


def test_an_epoch_that_is_left_by_break_still_ends(monitor):
    kept = []
    for _ in range(8):
        for step in monitor.watch(range(1000)):
            kept.append(block())
            if step == 30:
                break
    assert [finding.status for finding in monitor.findings] == ["leak"]


def test_an_abort_stops_every_thread(tmp_path):
    monitor = LeakMonitor(log_dir=tmp_path, on_leak=["abort"])
    with pytest.raises(LeakError):
        leak(monitor)
    with ThreadPoolExecutor(1) as pool, pytest.raises(LeakError, match="kept"):
        pool.submit(monitor.step).result()
    assert [entry["outcome"] for entry in record(tmp_path, "end")] == ["aborted"]
