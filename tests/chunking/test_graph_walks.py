"""A long autograd graph that Python has walked overflows the C stack when it is freed."""

import subprocess
import sys
from pathlib import Path

import pytest

import leakcb

PACKAGE = Path(leakcb.__file__).parent


def test_only_the_bounded_walker_follows_a_graphs_edges():
    walkers = [path for path in PACKAGE.rglob("*.py") if "next_functions" in path.read_text(encoding="utf-8")]
    assert walkers == [PACKAGE / "heap" / "graphs.py"]


@pytest.mark.slow
def test_an_input_behind_a_long_graph_is_freed_without_a_crash():
    job = """
import torch, leakcb
w = h = torch.ones(4, 3, requires_grad=True)
for _ in range(60_000):
    h = h * 1.0
leakcb.chunked_apply(torch.mul, h, w + 1, chunk_size=2, grad=True)
leakcb.chunked_backward(lambda x, y: (x * y).mean(), h, w + 1, chunk_size=2)
del h
assert torch.allclose(w.grad, torch.full((4, 3), 3 / 12))
"""
    subprocess.run([sys.executable, "-c", job], check=True)
