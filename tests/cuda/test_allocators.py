"""The allocators other than torch's usual one."""

import ctypes
import random
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from device import GIB, MIB, block, leave_free
from forecasts import activations, check_forecast
from models import images, resnet, to_device
from results import assert_silent, curves, messages, output, record

from leakcb import LeakError, LeakMonitor

EXPANDABLE = pytest.mark.allocator("expandable_segments:True")
EACH = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("native", marks=EXPANDABLE, id="expandable_segments"),
        pytest.param("cudaMallocAsync", marks=pytest.mark.allocator("backend:cudaMallocAsync")),
    ],
)


@EACH
def test_a_kept_graph_is_named_and_stopped(backend):
    assert torch.cuda.get_allocator_backend() == backend
    model, batch, losses, allocated = resnet(), to_device(images(2)), [], [0, 0]
    with pytest.raises(LeakError) as caught, LeakMonitor("abort", checkpoint=lambda: None) as monitor:
        for _ in monitor.watch(range(100)):
            losses.append(model(**batch)["loss"])
            allocated = [allocated[1], torch.cuda.memory_allocated()]
    (finding,) = caught.value.findings
    assert (finding.memory, finding.cause) == ("cuda:0", "autograd_graph")
    assert finding.holder.startswith("losses[*]")
    assert finding.bytes_per_step == pytest.approx(allocated[1] - allocated[0], rel=0.25)


@EACH
def test_the_forecast_holds(backend):
    assert torch.cuda.get_allocator_backend() == backend
    leave_free(8)
    check_forecast(lambda: activations(4))


@EACH
def test_a_healthy_run_with_varying_shapes_is_silent(backend):
    assert torch.cuda.get_allocator_backend() == backend
    leave_free(8)
    weights, sizes = block(4096), random.Random(0)
    with LeakMonitor("abort") as monitor:
        for _ in range(4):
            for _ in monitor.watch(range(50)):
                [block(sizes.uniform(1, 400)) for _ in range(8)]
    assert_silent()
    assert set(curves()["memory/cuda_0/allocated"].values()) == {weights.nbytes / MIB}


@EXPANDABLE
def test_expandable_segments_are_not_advised_when_they_are_on():
    leave_free(1)
    # Memory is mapped in pages of 20 MiB, so a gap smaller than that cannot be given back.
    pieces = [block(8) for _ in range(120)]
    del pieces[::2]
    with pytest.raises(torch.OutOfMemoryError), LeakMonitor() as monitor:
        monitor.step()
        block(200)
    assert record("oom")
    assert "ALLOC_CONF=expandable_segments:True" not in output()


def plug_in_an_allocator():
    runtime = re.search(r"/\S*/(libcudart\S*|libhollow\.so)", Path("/proc/self/maps").read_text())[0]
    ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    source = Path(__file__).with_name("pluggable_allocator.c")
    subprocess.check_call(["cc", "-shared", "-fPIC", source, "-o", "allocator.so"])
    allocator = torch.cuda.memory.CUDAPluggableAllocator("./allocator.so", "allocate", "release")
    torch.cuda.memory.change_current_allocator(allocator)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.expects_failure_report
def test_a_pluggable_allocator_is_said_to_be_missing_once_and_the_host_is_still_forecast():
    plug_in_an_allocator()
    block(1)
    kept, limit = [], psutil.Process().memory_info().rss + GIB
    with LeakMonitor(memory_limit={"host": limit}) as monitor:
        for _ in range(5):
            for _ in monitor.watch(range(40)):
                block(8)
                kept.append(torch.ones(2 * MIB // 4))
    *during, last = messages()
    assert len([message for message in during if "cuda" in message and "missing" in message]) == 1
    assert "cuda" in last.partition("; curves")[0]
    assert output().count("The run goes on.") <= 1
    (finding,) = monitor.findings
    assert (finding.status, finding.memory) == ("leak", "host")
    assert finding.steps_to_oom is not None
    assert len(kept) + finding.steps_to_oom < 1000
    drawn = curves()
    assert max(drawn["memory/host/limit"].values()) == pytest.approx(limit / MIB, rel=0.01)
    assert "memory/cuda_0/allocated" not in drawn, "a reading that cannot be had must not be drawn as zero"
