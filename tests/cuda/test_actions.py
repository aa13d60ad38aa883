"""Each action, and what is said when the device does run out."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from device import MIB, allow, block, leave_free
from leaks import ActivationHook, KeptGraph
from loops import Job, plain, under_hugging_face
from models import gpt2, images, resnet, tokens
from results import actions, curves, messages, output, record

from leakcb import LeakError, LeakMonitor


def keep_blocks(monitor, mib, epochs=6, steps=50):
    kept = []
    for _ in range(epochs):
        for _ in monitor.watch(range(steps)):
            kept.append(block(mib))
    return kept


def test_warn_names_the_device_and_lets_the_run_finish():
    with LeakMonitor() as monitor:
        kept = keep_blocks(monitor, 2)
    assert any("memory leak on cuda:0, +2.0 MiB per step" in message for message in messages())
    assert record("end")[-1]["outcome"] == "finished"
    drawn = curves()
    for step, allocated in drawn["memory/cuda_0/allocated"].items():
        assert allocated == pytest.approx(step * kept[0].nbytes / MIB, abs=2)
        assert drawn["memory/cuda_0/reserved"][step] >= allocated
    assert max(drawn["memory/cuda_0/growth_per_step"].values()) == pytest.approx(2, rel=0.25)


def test_snapshot_writes_the_findings_and_a_file_for_the_memory_viewer():
    with pytest.raises(LeakError) as caught, LeakMonitor(on_leak=["snapshot", "abort"]) as monitor:
        keep_blocks(monitor, 2)
    (finding,) = caught.value.findings
    assert (finding.memory, finding.cause) == ("cuda:0", "tensor_accumulation")
    assert finding.holder.startswith("kept[*]")
    assert finding.bytes_per_step == pytest.approx(2 * MIB, rel=0.1)

    (file,) = Path().rglob("snapshots/*.json")
    summary = json.loads(file.read_text())
    assert summary["findings"][0]["holder"] == finding.holder
    assert any(row["device"] == "cuda:0" and "kept" in row["holder"] for row in summary["tensors"])
    snapshot = pickle.loads(file.with_suffix(".pickle").read_bytes())
    frames = [frame for segment in snapshot["segments"] for piece in segment["blocks"] for frame in piece["frames"]]
    assert any(frame["name"] == "keep_blocks" for frame in frames)
    assert "device_traces" in snapshot


def test_empty_cache_gives_the_cache_back_under_pressure_and_leaves_the_peak():
    kept = block(600)
    block(512)
    peak = torch.cuda.max_memory_allocated()
    with LeakMonitor("empty_cache", memory_limit={"cuda": "640MiB"}) as monitor:
        for _ in range(5):
            monitor.step()
    assert torch.cuda.memory_reserved() == kept.nbytes
    assert torch.cuda.max_memory_allocated() == peak
    assert actions() == [("pressure", "empty_cache")]


def test_a_full_cache_is_no_pressure():
    allow(2)
    block(2000)
    with LeakMonitor("empty_cache") as monitor:
        for _ in monitor.watch(range(50)):
            block(10)
    assert torch.cuda.memory_reserved() >= 2000 * MIB
    assert not actions()


def test_a_plain_loop_is_saved_and_stopped_in_time():
    leave_free(2)
    job = Job(resnet(), lambda: images(16), ActivationHook(), policy="abort", epochs=1, batches=1000)
    with pytest.raises(LeakError) as caught:
        plain(job)
    assert "activations[*]" in caught.value.findings[0].holder
    assert actions()[-2:] == [("oom_soon", "checkpoint"), ("oom_soon", "abort")]
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    assert torch.load("saved.pt", map_location="cpu")["model"].keys() == job.model.state_dict().keys()


def test_hugging_face_is_saved_and_stopped_in_time():
    leave_free(4)
    job = Job(gpt2(n_layer=2), tokens, KeptGraph(), policy="abort", epochs=1, batches=1000)
    with pytest.raises(LeakError) as caught:
        under_hugging_face(job)
    assert caught.value.findings[0].memory == "cuda:0"
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    (folder,) = Path("trained").glob("checkpoint-*")
    assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == job.meter.steps
    assert (folder / "optimizer.pt").exists()


def test_an_action_of_the_users_own_hears_of_the_device():
    events = []
    with LeakMonitor(on_leak=[events.append]) as monitor:
        keep_blocks(monitor, 2)
    assert [(event.trigger, event.findings[0].memory) for event in events] == [("leak", "cuda:0")]


@pytest.mark.expects_failure_report
def test_an_action_that_runs_out_of_device_memory_does_not_end_the_run():
    allow(1)
    with LeakMonitor(on_leak=[lambda event: block(2048)]) as monitor:
        keep_blocks(monitor, 2)
    assert output().count("The run goes on.") == 1
    assert record("end")[-1]["outcome"] == "finished"


def test_a_step_that_is_too_big_is_explained_and_its_error_passes():
    allow(1)
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor("snapshot") as monitor:
        monitor.step()
        block(2048)
    assert [entry["verdict"] for entry in record("oom")] == ["step_too_big"]
    assert any("out of memory on cuda:0" in message for message in messages())
    assert ("oom", "snapshot") in actions()


def test_a_leak_that_runs_out_of_memory_is_called_a_leak():
    allow(1)
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor() as monitor:
        keep_blocks(monitor, 16)
    assert [entry["verdict"] for entry in record("oom")] == ["leak"]
    assert record("end")[-1]["outcome"] == "oom"


def test_free_memory_in_pieces_is_called_fragmentation():
    allow(1)
    block(1000)
    pieces = [block(50) for _ in range(20)]
    del pieces[::2]
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor() as monitor:
        monitor.step()
        block(200)
    assert [entry["verdict"] for entry in record("oom")] == ["fragmentation"]
    assert "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in output()
