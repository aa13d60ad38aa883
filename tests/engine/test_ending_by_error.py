"""A run that an error ends gets a final verdict too, but none that only its early end would explain."""

import collections
import contextlib
import functools

import pytest
import torch
from runs import block

from leakcb import LeakMonitor


@pytest.mark.own_process
@pytest.mark.parametrize(("error", "maxlen", "leaks"), [(KeyboardInterrupt, None, 1), (RuntimeError, 1000, 0)])
def test_only_growth_that_nothing_bounds_is_then_a_leak(tmp_path, error, maxlen, leaks):
    kept = collections.deque(maxlen=maxlen)
    with contextlib.suppress(error), LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(300):
            kept.append(torch.ones(1 << 17))
            monitor.step()
        raise error
    assert [finding.status for finding in monitor.findings].count("leak") == leaks


def test_an_interruption_makes_no_leak_of_what_the_epochs_end_would_have_removed(tmp_path):
    model, handles = torch.nn.Linear(4, 4), []
    with pytest.raises(KeyboardInterrupt), LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(3):
            for index in monitor.watch(range(100)):
                handles.append(model.register_forward_hook(functools.partial(print, block(400))))
                if index == 90:
                    raise KeyboardInterrupt
            while handles:
                handles.pop().remove()
    assert "leak" not in [each.status for each in monitor.findings]
