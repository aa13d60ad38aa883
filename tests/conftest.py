import gc
import os

import pytest

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    """Looks are rationed by the clock, and cost far more in a process that has imported every test."""
    from leakcb.support.time_budget import Ration

    make = Ration.__init__
    monkeypatch.setattr(Ration, "__init__", lambda self, share, credit: make(self, share, 50 * credit))


@pytest.fixture
def monitor(tmp_path):
    from leakcb import LeakMonitor

    # An earlier test's garbage, freed halfway through this one, would hide its growth.
    gc.collect()
    with LeakMonitor(log_dir=tmp_path) as monitor:
        yield monitor
