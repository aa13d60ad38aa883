"""Every forecast is within 25% of the step at which the device really runs out."""

import pytest
import torch
from device import MIB, allow, block, leave_free
from forecasts import Forecasts, activations, check_forecast
from leaks import ActivationHook, KeptGraph
from loops import Job, plain, under_lightning
from models import gpt2, images, resnet, tokens

from leakcb import LeakMonitor


@pytest.mark.parametrize("bound", [leave_free, allow], ids=["another_process", "fraction"])
def test_a_steps_own_peak_counts_toward_the_limit(bound):
    bound(12)
    check_forecast(lambda: activations(8))


@pytest.mark.parametrize("emptied", [True, False], ids=["cache_emptied", "cache_kept"])
@pytest.mark.parametrize("bound", [leave_free, allow], ids=["another_process", "fraction"])
def test_an_early_peak_does_not_hide_a_steps_own(bound, emptied):
    bound(12)
    block(11_800)
    if emptied:
        torch.cuda.empty_cache()
    check_forecast(lambda: activations(8))


def test_an_early_peak_is_not_taken_for_a_steps_own():
    leave_free(8)
    block(7_800)
    check_forecast(lambda: activations(0.5))


def test_a_peak_that_the_user_resets_at_each_step_still_counts():
    def work():
        torch.cuda.reset_peak_memory_stats()
        activations(8)

    leave_free(12)
    check_forecast(work)


@pytest.mark.parametrize("bound", [leave_free, allow], ids=["another_process", "fraction"])
def test_a_cuda_graphs_private_pool_is_not_free(bound):
    bound(12)
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        activations(8)
        counter += 1
    check_forecast(graph.replay)


def test_for_gpt2():
    leave_free(6)
    forecasts = Forecasts()
    job = Job(gpt2(), tokens, KeptGraph(), policy=forecasts.policy, epochs=1, batches=1000)
    with pytest.raises(torch.OutOfMemoryError):
        under_lightning(job)
    forecasts.check(job.meter.steps)


def test_for_a_resnet():
    leave_free(2)
    forecasts = Forecasts()
    job = Job(resnet(), lambda: images(16), ActivationHook(), policy=forecasts.policy, epochs=1, batches=1000)
    with pytest.raises(torch.OutOfMemoryError):
        plain(job)
    forecasts.check(job.meter.steps)


def test_a_limit_from_the_policy_is_forecast():
    kept = []
    with LeakMonitor(memory_limit={"cuda": "4GiB"}) as monitor:
        for _ in range(100):
            kept.append(block(20))
            monitor.step()
    (finding,) = monitor.findings
    assert len(kept) + finding.steps_to_oom == pytest.approx(4096 * MIB / kept[0].nbytes, rel=0.25)
