"""The whole job in one run: a leak in GPT-2's training is named, and the run is saved and stopped in time."""

from pathlib import Path

import pytest
import torch
from device import leave_free
from leaks import KeptGraph
from loops import Job, under_lightning
from models import gpt2, tokens
from results import actions, record

from leakcb import LeakError


@pytest.mark.shown
def test_gpt2_is_stopped_in_time():
    leave_free(8)
    job = Job(gpt2(), tokens, KeptGraph(), policy="abort", epochs=1, batches=1000)
    with pytest.raises(LeakError) as caught:
        under_lightning(job)
    rate = job.meter.bytes_per_step
    print(f"Stopped after {job.meter.steps} steps. torch's allocator grew by {rate / 2**20:.1f} MiB per step.")

    (finding,) = caught.value.findings
    assert (finding.status, finding.memory, finding.cause) == ("leak", "cuda:0", "autograd_graph")
    assert "entropies[*]" in finding.holder
    assert (Path(finding.location.file).name, finding.location.hint) == ("leaks.py", False)
    assert finding.location.source == "self.entropies.append(entropy)"
    assert finding.bytes_per_step == pytest.approx(rate, rel=0.1)

    assert torch.cuda.memory_stats()["num_ooms"] == 0
    assert [action for _, action in actions()][-2:] == ["checkpoint", "abort"]
    assert record("end")[-1]["outcome"] == "aborted"
    (file,) = Path().rglob("checkpoints/*.ckpt")
    checkpoint = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    assert checkpoint["global_step"] == job.meter.steps
    assert checkpoint["optimizer_states"][0]["state"]
    assert "network.transformer.wte.weight" in checkpoint["state_dict"]
