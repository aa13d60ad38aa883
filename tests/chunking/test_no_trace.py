"""The check changes nothing, and a loop pays for it only now and then."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stateful(nn.Module):
    """Keeps what it has seen in each of the usual ways. None of it affects the result."""

    def __init__(self, noise):
        super().__init__()
        self.layer, self.noise, self.calls, self.log = nn.LazyLinear(3), noise, 0, []
        self.generator = torch.Generator().manual_seed(1)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("bank", torch.zeros(100_000))

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        self.average.lerp_(x.mean(), 0.1)
        self.bank[: len(x)] += x[:, 0]
        return self.noise(self, self.layer(x))


NOISES = {
    "none": lambda _, h: h,
    "dropout": lambda _, h: F.dropout(h),
    "normal": lambda _, h: torch.distributions.Normal(h, 1.0).rsample(),
    "categorical": lambda _, h: h * h.softmax(1).multinomial(1),
    "gumbel": lambda _, h: F.gumbel_softmax(h, hard=True) * h,
    "poisson": lambda _, h: h * torch.poisson(h.detach().exp()),
    "time steps": lambda _, h: h * torch.randint(10, (len(h), 1)) + torch.randn_like(h),
    "own generator": lambda model, h: h + torch.bernoulli(h.detach().sigmoid(), generator=model.generator),
    "NumPy": lambda _, h: h + torch.from_numpy(np.random.randn(*h.shape)).float(),
    "Python": lambda _, h: h * random.random(),
}
WAYS = {
    "apply": lambda model, x, **options: chunked_apply(lambda rows: model(rows), x, **options),
    "recompute": lambda model, x, **options: chunked_apply(model, x, grad=True, **options),
    "mean": lambda model, x, **options: chunked_backward(lambda rows: model(rows).square().mean(), x, **options),
    "sum": lambda model, x, **options: chunked_backward(lambda rows: model(rows).square().sum(), x, **options),
}


def seed():
    for module in (random, np.random):
        module.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("noise", NOISES)
def test_results_and_state_are_those_of_a_plain_loop(noise, way):
    x, results = torch.arange(96.0).view(24, 4).sin(), []
    for is_plain in (True, False):
        seed()
        model = Stateful(NOISES[noise])
        model(x)
        if not is_plain:
            result = WAYS[way](model, x, chunk_size=8)
        elif way in ("apply", "recompute"):
            result = torch.cat([model(rows) for rows in x.split(8)])
        else:
            losses = [model(rows).square().sum() / (1 if way == "sum" else 72) for rows in x.split(8)]
            result = sum(losses)
            result.backward()
        draws = [random.random(), np.random.rand(), torch.rand(()), torch.rand((), generator=model.generator)]
        results.append([result.detach(), model.state_dict(), model.layer.weight.grad, model.calls, model.log, draws])
    assert_close(*results)


def test_a_lazy_module_gets_the_weights_that_it_would_have_got():
    results = []
    for verify in (False, True):
        seed()
        results.append([chunked_apply(nn.LazyLinear(3), torch.eye(9), chunk_size=4, verify=verify), torch.rand(())])
    assert_close(*results)


def test_a_backward_inside_the_function_adds_its_gradient_once():
    model, x = nn.Linear(3, 1), torch.randn(8, 3)

    @torch.enable_grad()
    def saliency(rows):
        rows = rows.clone().requires_grad_()
        model(rows).sum().backward()
        return rows.grad

    assert_close(chunked_apply(saliency, x, chunk_size=4), model.weight.detach().expand(8, 3))
    assert model.bias.grad == 8


def test_a_counter_that_the_result_depends_on_is_not_advanced():
    table, position = torch.arange(12.0), 0

    def add_next(rows):
        nonlocal position
        position += len(rows)
        return rows + table[position - len(rows) : position]

    assert_close(chunked_apply(add_next, torch.zeros(12), chunk_size=4), table)


def test_a_loop_is_checked_on_its_first_calls_and_again_when_a_mode_changes():
    model, calls = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1.0))

    def step():
        calls.clear()
        x, y = torch.randn(16, 3), torch.randint(3, (16,))
        chunked_backward(lambda x, y: F.cross_entropy(model(x), y), x, y, chunk_size=8)
        return len(calls)

    seed()
    counts = [step() for _ in range(6)]
    assert counts[0] > 2 and counts[2:] == [2] * 4
    model.train()
    with pytest.raises(ValueError, match="BatchNorm1d"):
        step()


def test_a_function_with_another_setting_is_checked_again():
    x = torch.randn(16, 3)

    def softmax(dim):
        return chunked_apply(lambda rows: rows.softmax(dim), x, chunk_size=8)

    for _ in range(4):
        assert_close(softmax(-1), x.softmax(-1))
    with pytest.raises(ValueError, match="depends on the split"):
        softmax(-2)


def test_each_step_of_a_loop_counts_its_own_labels_and_weights():
    seed()
    model = nn.Linear(3, 4)
    twin, options = copy.deepcopy(model), {"weight": torch.ones(4), "ignore_index": 100}
    for step in range(8):
        x, y = torch.randn(16, 3), torch.randint(4, (16,))
        options["weight"].uniform_(0.1, 9)
        options["ignore_index"] += 1
        y[16 - max(0, 3 * step - 9) :] = options["ignore_index"]  # The first steps have no padding.
        F.cross_entropy(twin(x), y, **options).backward()
        chunked_backward(lambda x, y: F.cross_entropy(model(x), y, **options), x, y, chunk_size=4)
        assert_close(model.weight.grad, twin.weight.grad)


def test_a_loss_that_changes_its_terms_between_steps_is_checked_again():
    seed()
    model, settings = nn.Linear(3, 4), {"step": 100}

    def loss_fn(x, y):
        loss = F.cross_entropy(model(x), y)
        return loss + model(x).square().sum() if settings["step"] > 104 else loss

    for settings["step"] in range(100, 108):
        x, y = torch.randn(16, 3), torch.randint(4, (16,))
        (expected,) = torch.autograd.grad(loss_fn(x, y), model.weight)
        model.zero_grad()
        chunked_backward(loss_fn, x, y, chunk_size=4)
        assert_close(model.weight.grad, expected)
