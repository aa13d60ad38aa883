"""`peak` and `census` against the allocator's own figures."""

import random

import pytest
import torch
from device import MIB, block, waits
from results import curves, output
from torch import nn

from leakcb import LeakMonitor, census, peak


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, device="cuda")
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


@pytest.mark.parametrize(("batch", "warm"), [(1, False), (1, True), (64, False), (64, True)])
def test_the_total_is_the_allocators_own_peak(batch, warm):
    def step():
        optimizer.zero_grad()
        model(torch.randn(batch, 128, 256, device="cuda")).square().mean().backward()
        optimizer.step()

    model = encoder()
    optimizer = torch.optim.AdamW(model.parameters())
    if warm:
        step()
    torch.cuda.reset_peak_memory_stats()
    result = peak(step)
    print(result)
    assert result.device == "cuda:0"
    assert result.total_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.005)
    assert sum(row.bytes for row in result.rows) == result.total_bytes
    kinds = {kind: sum(row.bytes for row in result.rows if row.kind == kind) for kind in {r.kind for r in result.rows}}
    weights = sum(each.nbytes for each in model.parameters())
    assert kinds["parameters"] == weights
    if batch == 1:
        assert result.location.source == "optimizer.step()"
        assert kinds["gradients"] == pytest.approx(weights, rel=0.05)
        assert kinds["optimizer state"] == pytest.approx(2 * weights, rel=0.05)
    else:
        assert "backward()" in result.location.source
        assert result.rows[0].kind == "activations" and result.rows[0].holder.startswith("model.layers[*]")


def test_an_earlier_higher_peak_is_neither_reset_nor_reported():
    block(900)
    before = waits()
    assert peak(lambda: block(100)).total_bytes == 100 * MIB
    assert (torch.cuda.max_memory_allocated(), waits()) == (900 * MIB, before)


def test_an_error_inside_is_explained_and_passes_on():
    points = torch.randn(200_000, 8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        peak(lambda: points @ points.T)
    assert "out of memory on cuda:0: a matrix of all pairs, of shape (200000, 200000)" in output()


def test_the_curve_has_the_peak_within_a_step():
    resting = block(10)
    with LeakMonitor() as monitor:
        for _ in monitor.watch(range(3)):
            block(500)
    assert max(curves()["memory/cuda_0/peak"].values()) == 500 + resting.nbytes / MIB


def random_heap(chance):
    """Models, optimizers, views, aliases, and lists of results whose graphs are separate or share a trunk."""
    width, rows = chance.choice([256, 512]), chance.choice([64, 128, 256])
    layers = (chance.choice([nn.ReLU(), nn.Tanh(), nn.GELU()]) for _ in range(chance.randint(1, 3)))
    model = nn.Sequential(*(part for each in layers for part in (nn.Linear(width, width), each))).cuda()
    heap = [model]
    for _ in range(chance.randint(2, 4)):
        count, inputs = chance.choice([1, 3, 40, 300]), torch.randn(rows, width, device="cuda")
        kind = chance.choice(["separate", "losses", "trunk", "same input", "views", "optimizer"])
        if kind == "separate":
            heap = [heap, [model(torch.randn_like(inputs)) for _ in range(count)]]
        elif kind == "losses":
            heap = {"earlier": heap, "losses": [model(torch.randn_like(inputs)).sum() for _ in range(count)]}
        elif kind == "trunk":
            trunk = model(inputs)
            heap = {"earlier": heap, "heads": [trunk.sigmoid() for _ in range(count)]}
        elif kind == "same input":
            heap = {"earlier": heap, "outputs": [model(inputs) for _ in range(count)]}
        elif kind == "views":
            heap = (heap, inputs, [inputs[index % rows] for index in range(count)], model.state_dict())
        else:
            model(inputs).sum().backward()
            heap = (heap, optimizer := torch.optim.Adam(model.parameters()))
            optimizer.step()
    return heap


def test_the_census_adds_up_to_what_the_allocator_has_handed_out():
    # cuBLAS takes its workspaces from the allocator, and they are in no tensor.
    nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda", requires_grad=True)).sum().backward()
    for seed in range(25):
        before = torch.cuda.memory_allocated()
        heap = random_heap(random.Random(seed))
        found = census()
        total, allocated = (
            sum(r.bytes for r in found.rows if r.device == "cuda:0"),
            torch.cuda.memory_allocated() - before,
        )
        assert total == pytest.approx(allocated, rel=0.03), (seed, str(found))
        del heap
