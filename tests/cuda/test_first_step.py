"""The estimate after the first step: it warns of optimizer state that will not fit, and of nothing else."""

import contextlib
from types import SimpleNamespace

import psutil
import pytest
import torch
from device import GIB, MIB, block, leave_free
from results import actions
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from leakcb import LeakMonitor
from leakcb.probes.devices.cuda import Cuda


def layers(count):
    """Of 64 MiB each."""
    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(count)))


def train(model, *, rows=8, accumulate=1, steps=4, **options):
    """Return the actions that `guard` ran for `oom_soon`, and the steps that were finished."""
    optimizer, finished = torch.optim.AdamW(model.parameters(), **options), 0
    with contextlib.suppress(torch.OutOfMemoryError), LeakMonitor("guard", checkpoint=lambda: None) as monitor:
        for step in monitor.watch(range(1, steps + 1)):
            model(torch.zeros(rows, 4096, device="cuda")).sum().backward()
            if step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            finished = step
    return [action for trigger, action in actions() if trigger == "oom_soon"], finished


def test_weights_that_share_a_storage_are_counted_once():
    leave_free(4)
    model = layers(8)
    vector_to_parameters(parameters_to_vector(model.parameters()).detach(), model.parameters())
    assert train(model, accumulate=2) == ([], 4)


def test_a_workspace_that_was_only_tried_is_left_out():
    def try_plans(*_):
        block(0.95 * torch.cuda.mem_get_info()[0] / MIB)
        torch.cuda.empty_cache()
        hook.remove()

    leave_free(4)
    model = layers(8)
    hook = model.register_forward_pre_hook(try_plans)
    assert train(model) == ([], 4)


@pytest.mark.parametrize("fused", [False, True])
def test_state_that_will_not_fit_gets_a_warning_and_no_stop(fused):
    leave_free(4)
    assert train(layers(8), rows=18_000, fused=fused) == (["warn", "snapshot"], 1)


@pytest.mark.parametrize("integrated", [False, True])
def test_the_page_cache_is_free_only_to_a_device_that_shares_the_hosts_memory(integrated):
    torch.cuda.init()
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(is_integrated=integrated)
    torch.cuda.mem_get_info = lambda _: (300 * MIB, 16 * GIB)
    psutil.virtual_memory = lambda: SimpleNamespace(available=5 * GIB)
    assert Cuda(0).room().free == (5 * GIB if integrated else 300 * MIB)
