import gc
import json
import logging
import random
import sys
import threading
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from runs import MIB, block, events, record, script
from torch import nn

from leakcb import Finding, LeakError, LeakMonitor
from leakcb.engine import excepthook
from leakcb.leaks import thresholds
from leakcb.model.findings import Location
from leakcb.model.gauges import HOST
from leakcb.probes.host import Resident
from leakcb.probes.malloc import trim_heap


def leak(monitor, epochs=6, steps=20, kib=64):
    kept = []
    for _ in range(epochs):
        for _ in monitor.watch(range(steps)):
            kept.append(block(kib))


def used():
    gc.collect()
    trim_heap()
    return Resident()()[HOST.used]


def test_the_message():
    where = Location("/work/train.py", 57, 'self.history["loss"].append(loss)')
    finding = Finding(
        "leak", "autograd_graph", "cuda:0", "model.history['loss'][*]", where, 4 * MIB, 1912, "Because.", "Do this.",
        contents="212 tensors", since_step=20, seconds_to_oom=2460,
    )  # fmt: skip
    assert str(finding) == (
        "leakcb: memory leak on cuda:0, +4.0 MiB per step since step 20; out of memory in about 1,900 steps (41 min)\n"
        "  Held by  model.history['loss'][*]   212 tensors\n"
        '  At       train.py:57   self.history["loss"].append(loss)\n'
        "  Why      Because.\n"
        "  Fix      Do this."
    )


def test_a_leak_is_told_once_per_change_and_drawn(monitor, tmp_path, caplog):
    leak(monitor, epochs=12)
    monitor.close()
    (finding,) = monitor.findings
    assert (finding.status, finding.cause, finding.memory) == ("leak", "tensor_accumulation", "host")
    assert (finding.holder, finding.location.source) == ("kept[*] in leak()", "kept.append(block(kib))")
    assert finding.bytes_per_step == pytest.approx(64 << 10, rel=0.05)
    assert caplog.text.count("memory leak on the host") == 1 >= caplog.text.count("memory is growing")
    assert caplog.messages[-1] == f"leakcb: 1 leak (kept[*] in leak()) in 240 steps; curves and record in {tmp_path}"
    drawn = events(tmp_path)
    heap = drawn.Scalars("memory/host/live_heap")
    assert [point.step for point in heap] == sorted({point.step for point in heap})
    assert heap[-1].step == 240
    assert max(point.value for point in heap) - heap[0].value > 12
    assert max(point.value for point in drawn.Scalars("memory/host/growth_per_step")) > 1 / 32
    assert {"memory/host/used", "memory/host/limit", "memory/handles/files"} <= set(drawn.Tags()["scalars"])
    assert b"```\nleakcb: memory leak" in drawn.Tensors("memory/findings")[-1].tensor_proto.string_val[0]
    assert b"Against the limit" in drawn.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]


def test_without_epochs_growth_is_a_note_and_a_leak_at_the_last_step_that_never_aborts(tmp_path):
    kept, triggers = [], []
    policy = {"on_growing": [triggers.append], "on_leak": [triggers.append, "abort"]}
    monitor = LeakMonitor(policy, log_dir=tmp_path)
    for _ in range(200):
        kept.append(block())
        monitor.step()
    assert [finding.status for finding in monitor.findings] == ["growing"]
    monitor.close()
    assert [finding.status for finding in monitor.findings] == ["leak"]
    assert [(event.trigger, event.log_dir) for event in triggers] == [("growing", tmp_path), ("leak", tmp_path)]
    assert triggers[1].step == 200


def test_growth_that_stops_is_resolved(monitor, caplog):
    kept = []
    for step in range(600):
        kept.extend([block()] * (step in range(100)))
        monitor.step()
    monitor.close()
    assert [finding.status for finding in monitor.findings] == ["resolved"]
    assert caplog.text.count("leakcb: resolved") == 1


def test_testing_after_training_resolves_nothing(monitor):
    leak(monitor)
    for _ in range(1000):
        monitor.step("test")
    monitor.close()
    assert [finding.status for finding in monitor.findings] == ["leak"]


def test_abort_comes_last_and_leaves_a_checkpoint_and_a_snapshot(tmp_path):
    order = []
    policy = {"on_leak": ["abort", "checkpoint", "snapshot", lambda event: order.append("own")]}
    monitor = LeakMonitor(policy, log_dir=tmp_path, checkpoint=lambda: order.append("checkpoint"))
    with pytest.raises(LeakError, match=r"kept\[\*\]") as caught:
        leak(monitor, epochs=50)
    assert order == ["checkpoint", "own"]
    assert caught.value.findings == monitor.findings
    (file,) = (tmp_path / "rank0/snapshots").iterdir()
    snapshot = json.loads(file.read_text())
    assert snapshot["findings"][0]["status"] == "leak"
    assert snapshot["curves"][-1]["values"]["host/used"] > 0
    held = next(row for row in snapshot["tensors"] if row["holder"] == "kept[*] in leak()")
    assert held["bytes"] == snapshot["step"] * 65536
    assert record(tmp_path, "end")[-1]["outcome"] == "aborted"


@pytest.mark.own_process
def test_empty_cache_frees_garbage_and_backs_off_when_it_cannot_help(tmp_path):
    limit = used() + 100 * MIB
    gc.disable()
    try:
        garbage = [block(200 * 1024)]
        garbage.append(garbage)
        del garbage
        policy = {"on_pressure": [{"empty_cache": {"cooldown": 0}}], "pressure_at": 0.1, "memory_limit": limit}
        with LeakMonitor(policy, log_dir=tmp_path) as monitor:
            for _ in range(30):
                monitor.step()
    finally:
        gc.enable()
    first, second, *rest = [entry["result"] for entry in record(tmp_path, "action")]
    assert int(first.split()[2]) >= 199 and "next try" not in first
    assert "the next try waits 2 s" in second
    assert len(rest) <= 2


@pytest.mark.own_process
@pytest.mark.parametrize(("capacity", "told"), [(100, False), (100_000, True)])
def test_a_bounded_buffer_is_told_only_if_it_will_not_fit(capacity, told, tmp_path):
    replay = deque(maxlen=capacity)
    with LeakMonitor(log_dir=tmp_path, memory_limit=used() + 600 * MIB) as monitor:
        for _ in range(150):
            replay.append(block(1024))
            monitor.step()
    assert [(each.status, "has a limit" in each.explanation) for each in monitor.findings] == [("growing", True)] * told
    assert not told or 300 < monitor.findings[0].steps_to_oom < 600


@pytest.mark.parametrize(("patience", "statuses"), [(120, []), (0, ["growing"])])
def test_a_first_epoch_is_waited_for_only_while_it_is_short(patience, statuses, monitor, monkeypatch):
    monkeypatch.setattr(thresholds, "PATIENCE_SECONDS", patience)
    kept = []
    for _ in monitor.watch(iter(range(150))):
        kept.append(block())
    assert [finding.status for finding in monitor.findings] == statuses


@pytest.mark.parametrize(("ignore", "found"), [("kept", 0), ("kep", 1)])
def test_ignore_matches_whole_parts(ignore, found, tmp_path):
    with LeakMonitor(log_dir=tmp_path, ignore=[ignore]) as monitor:
        leak(monitor)
    assert len(monitor.findings) == found


def test_weights_and_random_state_are_the_same_with_a_leak_being_diagnosed(monitor):
    def train(step):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(), nn.Linear(256, 1))
        optimizer, history = torch.optim.Adam(model.parameters()), []
        for _ in range(150):
            outputs = model(torch.randn(64, 64) * random.random() * np.random.rand())
            history.append(model(torch.randn(64, 64)))
            outputs.prod().backward()
            optimizer.step()
            step()
        return [p.tolist() for p in model.parameters()], torch.rand(1).item(), random.random(), np.random.rand()

    assert train(monitor.step) == train(lambda: None)
    assert monitor.findings[0].cause == "autograd_graph"


def test_watch_keeps_the_length_and_no_batch(monitor):
    assert len(monitor.watch([1, 2, 3])) == 3
    assert not hasattr(monitor.watch(iter([1])), "__len__")
    for batch in monitor.watch(block() for _ in range(2)):
        alive = weakref.ref(batch.untyped_storage())
        del batch
        assert alive() is None


def test_bad_arguments_name_the_way_out(monitor):
    with pytest.raises(ValueError, match="'valid'; pass one of 'train', 'val'"):
        monitor.step("valid")
    with pytest.raises(TypeError, match="pass a function"):
        LeakMonitor(checkpoint="last.ckpt")
    with pytest.raises(ValueError, match="abort"):
        LeakMonitor("abrot")


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAKCB_DISABLE", "1")
    with LeakMonitor("abort", log_dir=tmp_path) as monitor:
        leak(monitor)
    assert (monitor.findings, list(tmp_path.iterdir())) == ([], [])


def test_a_cell_run_twice_leaves_no_second_hook_or_writer(tmp_path, monkeypatch):
    # A sweep in an earlier test may have left leakcb listening, and its hook in place.
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr(excepthook, "_listeners", weakref.WeakKeyDictionary())
    threads, hook = threading.active_count(), sys.excepthook
    for _ in range(2):
        monitor = LeakMonitor(log_dir=tmp_path)
        monitor.step()
    monitor.close()
    assert sys.excepthook is hook
    assert threading.active_count() <= threads
    assert not logging.getLogger("leakcb").handlers
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["rank0", "rank0-attempt2"]
    assert len(record(tmp_path, "end")) == 2


def test_messages_show_by_default_on_lines_of_their_own_and_without_close(tmp_path):
    output = script(
        "import torch, tqdm, leakcb\n"
        "monitor, kept = leakcb.LeakMonitor(), []\n"
        "for _ in tqdm.trange(300, mininterval=0):\n"
        "    kept.append(torch.ones(20_000))\n"
        "    monitor.step()\n",
        tmp_path,
    )
    told = [line for line in output.splitlines() if "leakcb:" in line]
    assert all(line.startswith("leakcb:") for line in told)
    assert told[0].startswith("leakcb: memory is growing")
    assert told[-1].startswith("leakcb: 1 leak (kept[*]) in 300 steps")


def test_logged_floats_and_leakcb_itself_stay_harmless_over_a_million_steps(tmp_path):
    output = script(
        "import gc, leakcb\n"
        "from leakcb.probes.malloc import read_heap\n"
        "losses, sizes = [], []\n"
        "with leakcb.LeakMonitor(log_dir='logs') as monitor:\n"
        "    for step in range(1_000_000):\n"
        "        losses.append({'loss': step / 3, 'step': step})\n"
        "        monitor.step()\n"
        "        assert not monitor.findings\n"
        "    del losses\n"
        "    for _ in range(4):\n"
        "        for _ in monitor.watch(range(250_000)): pass\n"
        "        gc.collect()\n"
        "        sizes.append(read_heap().get('host/live_heap', 0))\n"
        "print(len(monitor.findings), sizes[-1] - sizes[0])\n",
        tmp_path,
    )
    findings, grown = map(int, output.split()[-2:])
    assert findings == 0
    assert grown < MIB
    assert sum(file.stat().st_size for file in (tmp_path / "logs/rank0").iterdir()) < 3 * MIB


def test_a_message_leaves_the_start_method_of_multiprocessing_open(tmp_path):
    job = (
        "import multiprocessing, tqdm, leakcb\n"
        "with leakcb.LeakMonitor() as monitor:\n"
        "    monitor.step()\n"
        "multiprocessing.set_start_method('spawn')\n"
    )
    assert "no leak in 1 step" in script(job, tmp_path)
