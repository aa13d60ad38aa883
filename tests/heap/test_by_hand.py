"""`census` and `why_alive`."""

import gc
import weakref

import numpy as np
import pytest
import torch
from runs import block, script
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from leakcb import census, why_alive
from leakcb.leaks.unexplained.cuda_stacks import active_bytes_by_line

sees_graphs = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch shows saved tensors only by unpacking them"
)


def here(result):
    """The rows of the calling test's own variables."""
    rows = [row for row in result.rows if " in test_" in row.holder]
    return {(row.holder.partition(" in ")[0], row.kind): row.bytes for row in rows}


@sees_graphs
def test_state_is_shown_apart_and_tied_weights_count_once():
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    alias, loss = model.state_dict(), model(torch.ones(50, 100)).sum()  # noqa: F841
    assert here(census()) == {
        ("model", "parameters"): 40_000,
        ("model", "gradients"): 40_000,
        ("optimizer", "optimizer state"): 40_000,
        ("loss", "graph"): 40_000,
        ("loss", "tensors"): 4,
    }


@pytest.mark.parametrize(("period", "count"), [(2, 20_000), (3, 15_000), (5, 5000)])
def test_a_sample_does_not_fall_in_step_with_repeating_elements(period, count):
    flat = [each for _ in range(count) for each in (torch.ones(100), *[None] * (period - 1))]  # noqa: F841
    assert here(census()) == {("flat[*]", "tensors"): pytest.approx(400 * count, rel=0.1)}


def test_unusual_tensors():
    base = torch.ones(1000)
    views = [base[:10], base.view(10, 100)]  # noqa: F841
    sparse = torch.sparse_coo_tensor([[0, 5]], [1.0, 2.0], (10**9,))  # noqa: F841
    meta = torch.empty(10**9, device="meta")  # noqa: F841
    borrowed = torch.from_numpy(np.ones(500))  # noqa: F841
    wrapper = TwoTensor(torch.ones(30), torch.ones(30))  # noqa: F841
    lazy = nn.LazyLinear(3)  # noqa: F841
    sizes = {"base": 4000, "sparse": 24, "borrowed": 4000, "wrapper.a": 120, "wrapper.b": 120}
    assert here(census()) == {(name, "tensors"): size for name, size in sizes.items()}


def test_the_difference_and_its_tables():
    kept, gone = {"<b>": []}, block(8)
    before = census()
    kept["<b>"] += [block(), block()]
    del gone
    change = census() - before
    assert here(change) == {("kept['<b>'][*]", "tensors"): 131_072, ("gone", "tensors"): -8192}
    assert str(change).splitlines()[1].split()[-5:] == ["host", "tensors", "2", "128", "KiB"]
    assert "&lt;b&gt;" in change._repr_html_() and "<b>" not in change._repr_html_()


@sees_graphs
def test_a_view_and_a_graph_keep_a_storage():
    tensor = torch.ones(10)
    holder = {"part": tensor[:2], "loss": (tensor * torch.ones(10, requires_grad=True)).sum()}  # noqa: F841
    scope = " in test_a_view_and_a_graph_keep_a_storage()"
    assert why_alive(tensor) == [
        f"tensor{scope}",
        f"holder['part']{scope} (shares its storage)",
        f"holder['loss']{scope} (its autograd graph saved it)",
    ]


def test_last_folds_model():
    results = []
    for _ in range(2):
        model = nn.Linear(2, 2)
        results.append({"predict": model.forward})
    first = weakref.ref(results[0]["predict"].__self__)
    assert why_alive(first) == ["results[0]['predict'] in test_last_folds_model()"]
    results.clear()
    assert why_alive(first) == []


def test_a_model_that_only_a_cycle_holds():
    gc.disable()
    try:
        model = nn.Linear(2, 2)
        model.callback = model.forward
        alive = weakref.ref(model)
        del model
        assert why_alive(alive) == ["(no variable: a reference cycle holds it until gc.collect() runs)"]
    finally:
        gc.enable()


def test_ipython_output_history_and_cells(tmp_path):
    cells = [
        "import torch, weakref, leakcb",
        "x = torch.ones(1000); old = weakref.ref(x)",
        "x",
        "x = x[:500].clone()",
        "print(leakcb.why_alive(old))",
        "kept = []\ndef step():\n    kept.append(torch.ones(20_000))",
        "with leakcb.LeakMonitor() as monitor:\n    for _ in range(100):\n        step()\n        monitor.step()",
        "print(monitor.findings[0].holder, monitor.findings[0].location.source)",
    ]
    output = script(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"shell = InteractiveShell.instance()\nfor cell in {cells!r}:\n"
        "    shell.run_cell(cell, store_history=True).raise_error()\n",
        tmp_path,
        IPYTHONDIR=str(tmp_path),
    )
    assert "['_', '_3', 'Out[3]']" in output
    assert "kept[*] kept.append(torch.ones(20_000))" in output


@pytest.mark.parametrize(("device", "expected"), [(0, {("/project/train.py", 21): 3072}), (1, {})])
def test_cuda_blocks_go_to_the_innermost_line_of_the_users(device, expected):
    frames = [
        {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"},
        {"filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 125, "name": "forward"},
        {"filename": "/project/train.py", "line": 21, "name": "step"},
        {"filename": "/project/train.py", "line": 90, "name": "<module>"},
    ]
    blocks = [
        {"size": 1024, "state": "active_allocated", "frames": frames},
        {"size": 2048, "state": "active_pending_free", "frames": frames},
        {"size": 4096, "state": "inactive", "frames": frames},
        {"size": 8192, "state": "active_allocated", "frames": []},
    ]
    assert active_bytes_by_line({"segments": [{"device": 0, "blocks": blocks}]}, device) == expected


def test_an_array_of_objects_and_a_view_keep_what_they_refer_to():
    table = np.empty(2, object)
    table[1] = np.ones(10)
    part = table[1][:2]  # noqa: F841
    paths = [path.partition(" in ")[0] for path in why_alive(weakref.ref(table[1]))]
    assert sorted(paths) == ["part", "table[1]"]
