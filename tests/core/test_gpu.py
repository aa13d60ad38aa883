import contextlib
import pickle

import pytest
import torch
from runs import MIB, events, record, script

from leakcb import LeakError, LeakMonitor, census

pytestmark = pytest.mark.gpu


def cuda_block(mib):
    return torch.ones(mib * MIB // 4, device="cuda")


@pytest.fixture
def one_gib():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.get_device_properties(0).total_memory)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_cuda_leak_is_named_and_its_snapshot_opens(tmp_path):
    kept = []
    with pytest.raises(LeakError) as caught, LeakMonitor(log_dir=tmp_path, on_leak=["snapshot", "abort"]) as monitor:
        for _ in range(10):
            for _ in monitor.watch(range(30)):
                kept.append(cuda_block(2))
    (finding,) = caught.value.findings
    assert (finding.memory, finding.cause) == ("cuda:0", "tensor_accumulation")
    assert finding.holder.startswith("kept[*]")
    assert finding.bytes_per_step == pytest.approx(2 * MIB, rel=0.1)
    assert events(tmp_path).Scalars("memory/cuda_0/allocated")[-1].value >= 2 * len(kept)
    (file,) = tmp_path.rglob("*.pickle")
    snapshot = pickle.loads(file.read_bytes())
    frames = [frame for segment in snapshot["segments"] for block in segment["blocks"] for frame in block["frames"]]
    assert any(frame["name"] == "cuda_block" for frame in frames)
    assert "device_traces" in snapshot


def test_pressure_empties_the_cache_and_leaves_the_peak(tmp_path):
    cuda_block(512)
    kept, peak = cuda_block(600), torch.cuda.max_memory_allocated()
    with LeakMonitor("empty_cache", log_dir=tmp_path, memory_limit={"cuda": "640MiB"}) as monitor:
        for _ in range(5):
            monitor.step()
    assert torch.cuda.memory_reserved() < kept.nbytes + 256 * MIB
    assert torch.cuda.max_memory_allocated() == peak
    assert [entry["action"] for entry in record(tmp_path, "action")] == ["empty_cache"]


def test_a_real_out_of_memory_error_is_explained_and_passes(one_gib, tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError), LeakMonitor(log_dir=tmp_path) as monitor:
        monitor.step()
        cuda_block(2048)
    assert record(tmp_path, "oom")[0]["verdict"] == "step_too_big"


def test_a_leak_that_runs_out_of_memory_is_called_a_leak(one_gib, tmp_path):
    kept = []
    with contextlib.suppress(torch.cuda.OutOfMemoryError), LeakMonitor(log_dir=tmp_path) as monitor:
        while True:
            kept.append(cuda_block(16))
            monitor.step()
    assert record(tmp_path, "oom")[0]["verdict"] == "leak"


def test_census_sees_the_device():
    kept = cuda_block(8)
    assert any(row.device == "cuda:0" and row.bytes == kept.nbytes and "kept" in row.holder for row in census().rows)


def test_watching_a_cpu_job_starts_no_context(tmp_path):
    text = "import torch, leakcb\nwith leakcb.LeakMonitor() as m:\n  [m.step() for _ in range(50)]\n"
    assert "False" in script(text + "print(torch.cuda.is_initialized())", tmp_path)
