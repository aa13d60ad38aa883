"""`peak(fn)` on the host: its figures, its names, and that it changes nothing."""

import copy
import gc
import sys
import warnings

import pytest
import torch
from torch import nn

from leakcb import census, peak

MIB = 1 << 20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def sizes(result):
    return {(row.holder, row.kind): row.bytes for row in result.rows}


def test_activations_go_by_module_with_like_layers_together():
    model, inputs = Net(), torch.randn(1024, 64)
    result = peak(lambda: model(inputs).sum().backward())
    assert result.device == "host" and sum(row.bytes for row in result.rows) == result.total_bytes
    # Each block saves two tensors of 1024 by 512 floats.
    assert sizes(result)["model.blocks[*].mlp", "activations"] == pytest.approx(4 * 2 * 2 * MIB, rel=0.15)
    assert sizes(result)["model", "parameters"] == sum(each.nbytes for each in model.parameters())
    assert "model.blocks[*].mlp" in str(result)


def test_the_line_and_the_total_are_those_of_the_peak():
    def work():
        old.clear()
        first = torch.ones(2 * MIB)
        second = torch.cat([first, first])
        del first, second
        torch.ones(MIB)

    old = [torch.ones(4 * MIB)]
    others = peak(lambda: None).total_bytes - 16 * MIB
    result = peak(work)
    assert result.total_bytes - others == pytest.approx(24 * MIB, rel=0.001)
    assert (result.location.source, result.location.hint) == ("second = torch.cat([first, first])", False)
    assert sizes(result)[f"test_peak.py:{result.location.line}", "tensors"] == 16 * MIB
    assert "old[*]" not in str(result)


def test_gradients_and_state_that_the_call_makes_have_their_kinds():
    def step():
        model(torch.ones(1, 512)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters())
    found = sizes(peak(step))
    assert found["model", "gradients"] == pytest.approx(8 * MIB, rel=0.01)
    assert found["optimizer", "optimizer state"] == pytest.approx(16 * MIB, rel=0.01)


def test_results_random_state_and_hooks_are_as_without_it():
    def step(model):
        torch.manual_seed(0)
        model(torch.randn(4, 64)).add(1).prod().backward()
        return [each.grad for each in model.parameters()] + [torch.get_rng_state()]

    model, results, filters = Net(), [], list(warnings.filters)
    twin = copy.deepcopy(model)
    peak(lambda: results.extend(step(model)))
    torch.testing.assert_close(results, step(twin), rtol=0, atol=0)
    with pytest.raises(ZeroDivisionError):
        peak(lambda: 1 / 0)
    assert not nn.modules.module._global_forward_hooks and not torch.autograd._profiler_enabled()
    assert (warnings.filters, sys.gettrace()) == (filters, None)


def test_compiled_code_stays_compiled_and_is_counted():
    def backend(graph, _):
        compiled.append(1)
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    compiled, runs, inputs = [], [], torch.randn(4096, 64)
    model = torch.compile(Block(), backend=backend, fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using `torch.compile")
        results = [peak(lambda: model(inputs)) for _ in range(2)]
    model(inputs)
    assert (len(compiled), len(runs)) == (1, 3)
    assert sizes(results[1])["model", "activations"] > 16 * MIB and "Compiled code" in str(results[1])


def test_a_name_stays_text_in_a_notebook():
    table = {"<b>": torch.ones(4 * MIB)}
    assert "table[&#x27;&lt;b&gt;&#x27;]" in peak(lambda: table["<b>"])._repr_html_()


def test_bad_calls_say_what_to_do():
    with pytest.raises(TypeError, match=r"peak\(lambda"):
        peak(torch.ones(1))
    with pytest.raises(RuntimeError, match="outside the profiler"):
        peak(lambda: peak(int))


def test_the_census_counts_a_graph_once():
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))
    gc.collect()
    before = census()
    history = [model(torch.randn(32, 256)) for _ in range(300)]
    assert sum(max(0, row.bytes) for row in (census() - before).rows) == pytest.approx(
        len(history) * 32 * (256 + 512) * 4, rel=0.02
    )
