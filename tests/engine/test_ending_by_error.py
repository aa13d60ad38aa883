"""A run that an error ends gets the same verdict as one that finishes."""

import collections
import contextlib

import pytest
import torch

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
