import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_recomputing(losses, *inputs, **options):
    loss = chunked_apply(losses, *inputs, grad=True, **options).mean()
    loss.backward()
    return loss.detach()


def by_backward(losses, *inputs, **options):
    return chunked_backward(lambda *chunk, **kwargs: losses(*chunk, **kwargs).mean(), *inputs, **options)


def unsplit(losses, *inputs, kwargs=None, **_):
    loss = losses(*inputs, **(kwargs or {})).mean()
    loss.backward()
    return loss.detach()


both_ways = pytest.mark.parametrize("way", [by_recomputing, by_backward])


def take_gradient(*tensors):
    gradient = torch.cat([tensor.grad.flatten() for tensor in tensors])
    for tensor in tensors:
        tensor.grad = None
    return gradient


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@both_ways
@settings(max_examples=40, deadline=None, database=None)
@given(rows=st.integers(1, 12), chunk_size=st.none() | st.integers(1, 13), dim=st.sampled_from([0, 1, -2]))
def test_gradients_equal_the_unsplit_ones_when_inputs_have_a_graph(way, rows, chunk_size, dim):
    layer = nn.Linear(3, 3).double()  # used both before the split and inside it
    shape = (rows, 2, 3) if dim == 0 else (2, rows, 3)
    x, leaf, unused = (torch.randn(shape, dtype=torch.double, requires_grad=True) for _ in range(3))

    def losses(batch, leaf, unused, *, table):
        return (layer(batch["hidden"].mul_(2)) @ table - batch["derived"] * leaf).square()

    def results(way):
        hidden = layer(x)
        batch, table = {"derived": (hidden + 1).tanh(), "hidden": hidden}, layer.weight.exp()
        loss = way(losses, batch, leaf, unused, chunk_size=chunk_size, dim=dim, kwargs={"table": table})
        assert not loss.requires_grad and unused.grad is None
        return loss, take_gradient(x, leaf, *layer.parameters())

    assert_close(results(way), results(unsplit))


@both_ways
def test_gradients_are_added_to_those_already_there(way):
    scale = torch.ones((), requires_grad=True)
    for _ in range(2):
        way(lambda x: x * scale, torch.arange(5.0), chunk_size=2)
    assert_close(scale.grad, torch.tensor(4.0))


def test_an_input_that_the_last_chunk_ignores_gets_its_gradient():
    x, scale = torch.arange(4.0, requires_grad=True), torch.ones((), requires_grad=True)
    chunked_backward(lambda c: c.mean() if c[0] == 0 else scale * 1, x.exp() - 1, chunk_size=2, verify=False)
    assert_close(x.grad, torch.tensor([1, torch.e, 0, 0]) / 4)


@both_ways
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_as_accurate_as_unsplit(way, inside):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(512, 8) + 1
    unsplit(lambda c: (model(c) - 1).square(), x)
    exact = take_gradient(*model.parameters())

    def losses(chunk):
        with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
            prediction = model(chunk)
        assert prediction.dtype == torch.bfloat16
        return (prediction.float() - 1).square()

    with torch.autocast("cpu", enabled=not inside):
        way(losses, x, chunk_size=1)
    assert error(take_gradient(*model.parameters()), exact) < 0.01


def test_a_gradient_scaler_takes_the_same_step():
    encoder, head, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(7, 3)
    parameters = [*encoder.parameters(), *head.parameters()]
    expected_loss = unsplit(lambda h: head(h).square(), encoder(x))
    expected = torch.cat([p.detach().flatten() for p in parameters]) - take_gradient(*parameters)
    scaler = torch.amp.GradScaler("cpu")

    loss = by_backward(
        lambda h: head(h).square(), encoder(x), chunk_size=3, backward=lambda v: scaler.scale(v).backward()
    )
    scaler.step(torch.optim.SGD(parameters, lr=1))

    assert_close(loss, expected_loss)
    assert_close(torch.cat([p.flatten() for p in parameters]), expected)


def test_recomputation_draws_the_same_dropout_masks_and_leaves_the_mode():
    model, x = nn.Dropout(), torch.ones(50, 8, requires_grad=True)
    result = chunked_apply(model, x, chunk_size=7, grad=True, device="cpu")
    result.sum().backward()
    assert model.training and 0 < result.count_nonzero() < 400
    assert_close(x.grad, result)


def test_recomputation_keeps_no_activations():
    saved, x = [], torch.randn(64, 2, requires_grad=True)
    model = nn.Sequential(nn.Linear(2, 100), nn.Tanh(), nn.Linear(100, 1))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        assert chunked_apply(model, x, chunk_size=8, grad=True).requires_grad
    assert sum(saved) <= x.numel()


def test_grad_true_under_no_grad_builds_no_graph_and_leaves_the_mode():
    with torch.no_grad():
        result = chunked_apply(nn.Dropout(), torch.ones(99, requires_grad=True), chunk_size=9, grad=True)
    assert not result.requires_grad and 0 in result


@both_ways
def test_backward_is_linear_in_the_number_of_chunks(way):
    def allocated_bytes(chunks):
        x = torch.randn(chunks * 8, 256, requires_grad=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            way(torch.tanh, x * 2, chunk_size=8)
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert 0 < allocated_bytes(64) < 10 * allocated_bytes(8)


@pytest.mark.parametrize("chunk_size", [1, 2, 3, None])
def test_padded_labels_give_the_unsplit_gradient_with_or_without_weight(chunk_size):
    model, ids = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11)), torch.randint(11, (8, 20))
    labels = ids.roll(1, 1).masked_fill(torch.arange(20) >= torch.tensor([1, 1, 0, 20, 20, 2, 0, 0])[:, None], -100)

    def loss_fn(ids, labels):
        kept = labels != -100
        return (F.cross_entropy(model(ids).mT, labels, reduction="none") * kept).sum() / kept.sum()

    expected_loss, expected = unsplit(loss_fn, ids, labels), take_gradient(*model.parameters())

    loss = chunked_backward(loss_fn, ids, labels, chunk_size=chunk_size, weight=lambda _, y: (y != -100).sum())
    assert_close((loss, take_gradient(*model.parameters())), (expected_loss, expected))

    loss = chunked_backward(loss_fn, ids, labels, chunk_size=chunk_size)
    assert_close((loss, take_gradient(*model.parameters())), (expected_loss, expected))


@pytest.mark.parametrize("rows", [0, 5])
def test_with_nothing_to_average_the_result_is_the_unsplit_one(rows):
    model, labels = nn.Linear(3, 4), torch.full((rows,), -100)
    loss = chunked_backward(
        lambda x, y: F.cross_entropy(model(x), y), torch.ones(rows, 3), labels, chunk_size=2, weight=lambda x, y: 0
    )
    assert loss.isnan() and not model.weight.grad.any()


class Task:
    def __init__(self, model):
        self.model = model

    def losses(self, x):
        return self.model(x)


@both_ways
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: Task(m).losses])
def test_batch_norm_in_training_mode_is_refused(way, wrap):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    with pytest.raises(ValueError, match="BatchNorm1d takes its statistics from each chunk"):
        way(wrap(model), x, chunk_size=4)
    assert model[0].weight.grad is None and model[1].num_batches_tracked == 0

    way(wrap(model), x, chunk_size=4, verify=False)
    way(wrap(model), x, chunk_size=8)
    way(wrap(copy.deepcopy(model).eval()), x, chunk_size=4)
    chunked_apply(model, x, chunk_size=4)


def test_a_graph_that_loss_fn_closes_over_gets_advice():
    table = torch.ones(3, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="second time") as caught:
        chunked_backward(lambda x: (x * table).mean(), torch.ones(4, 3), chunk_size=2)
    assert "as an input or in kwargs" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("loss_fn", "options", "kind", "message"),
    [
        (torch.exp, {}, ValueError, r"shape \(2,\); return its mean"),
        (lambda x: {"loss": x.mean()}, {}, TypeError, "loss_fn returned a dict"),
        (torch.mean, {"weight": torch.ones(5)}, TypeError, "weight is a Tensor; pass a function"),
        (torch.mean, {"weight": torch.abs}, ValueError, "return its sum"),
        (torch.mean, {"weight": lambda x: -1}, ValueError, "weight returned -1"),
        (torch.mean, {"weight": lambda x: 1}, ValueError, "add up to 2 times"),
    ],
)
def test_bad_losses_and_weights_are_refused(loss_fn, options, kind, message):
    with pytest.raises(kind, match=message):
        chunked_backward(loss_fn, torch.ones(5, requires_grad=True), **options)


def test_chunked_backward_without_gradients_is_refused():
    with torch.no_grad(), pytest.raises(RuntimeError, match="gradients are off"):
        chunked_backward(torch.mean, torch.ones(5, requires_grad=True))
