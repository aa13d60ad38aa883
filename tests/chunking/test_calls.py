"""Each listed call equals the unsplit one or is refused, and none of the right ones is refused."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from chunking import calls
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Each has data of its own. The sizes include one row, a lone last row, and the measured size.
SPLITS = list(enumerate([1, 2, 7, 16, 59, None]))


def take_gradients(p):
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in p.parameters]
    for each in p.parameters:
        each.grad = None
    return gradients


def refusal(call):
    """The call's result, or None if it is refused. A refusal says how to accept the split."""
    try:
        return call()
    except ValueError as error:
        assert "verify=False" in str(error)
        return None


def split_loss(loss, seed, chunk_size):
    """Return whether the call was refused."""
    p = calls.parts(seed)
    expected = loss(p, p.x, p.y)
    expected.backward()
    gradients, statistics, state = take_gradients(p), p.norm.running_mean.clone(), torch.get_rng_state()
    actual = refusal(lambda: chunked_backward(lambda x, y: loss(p, x, y), p.x, p.y, chunk_size=chunk_size))
    if actual is None:
        assert all(each.grad is None for each in p.parameters)
        assert_close((p.norm.running_mean, torch.get_rng_state()), (statistics, state), rtol=0, atol=0)
    else:
        assert_close((actual, take_gradients(p)), (expected.detach(), gradients), rtol=1e-4, atol=1e-4)
    return actual is None


def split_function(fn, seed, chunk_size, grad):
    """Return whether the call was refused."""
    p = calls.parts(seed)
    with torch.no_grad():
        expected = fn(p, p.x)
    out = None if grad else torch.zeros_like(expected)
    actual = refusal(lambda: chunked_apply(lambda x: fn(p, x), p.x, chunk_size=chunk_size, grad=grad, out=out))
    if actual is None:
        assert grad or not out.any()
    else:
        assert_close(actual, expected, equal_nan=True)
    return actual is None


@pytest.mark.parametrize("name", calls.RIGHT_LOSSES)
def test_a_right_loss_gives_the_unsplit_gradients(name):
    assert not [split for split in SPLITS if split_loss(calls.RIGHT_LOSSES[name], *split)]


@pytest.mark.parametrize("name", calls.WRONG_LOSSES)
def test_any_other_loss_is_refused_and_leaves_no_trace(name):
    assert any([split_loss(calls.WRONG_LOSSES[name], *split) for split in SPLITS])  # noqa: C419


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", calls.RIGHT_FUNCTIONS)
def test_a_right_function_gives_the_unsplit_result(name, grad):
    assert not [split for split in SPLITS if split_function(calls.RIGHT_FUNCTIONS[name], *split, grad)]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", calls.WRONG_FUNCTIONS)
def test_a_function_that_mixes_rows_is_refused_before_anything_is_written(name, grad):
    assert all(split_function(calls.WRONG_FUNCTIONS[name], *split, grad) for split in SPLITS)


def test_rounding_that_cancellation_magnifies_is_not_refused():
    x = calls.parts().x + 100
    assert chunked_apply(lambda rows: torch.cdist(rows, x), x, chunk_size=5).shape == (len(x), len(x))


@pytest.mark.parametrize("chunk_size", [2, 8, None])
def test_half_precision_and_noise_do_not_hide_rows_that_mix(chunk_size):
    p = calls.parts()
    half, labels = copy.deepcopy(p.net).bfloat16(), p.y.clamp(min=0)

    def noisy(x):
        return p.net(x + torch.bernoulli(x.sigmoid()))

    for loss, x in [
        (lambda x, y: F.cross_entropy(half(x - x.mean(0)), y), p.x.bfloat16()),
        (lambda x, y: F.cross_entropy(noisy(x) @ noisy(x).T, torch.arange(len(x))), p.x),
    ]:
        with pytest.raises(ValueError, match="depends on the split"):
            chunked_backward(loss, x, labels, chunk_size=chunk_size)


@pytest.mark.parametrize("chunk_size", [8, None])
def test_rows_may_be_sorted_before_their_mean_in_half_precision(chunk_size):
    p = calls.parts()
    half = p.net.bfloat16()

    def loss(x):
        return half(x[x[:, 0].argsort()]).square().mean()

    assert_close(chunked_backward(loss, p.x.bfloat16(), chunk_size=chunk_size), loss(p.x.bfloat16()))


@pytest.mark.parametrize("is_mean", [False, True])
def test_a_sum_is_told_from_a_mean_through_noise(is_mean):
    p = calls.parts()

    def loss(x):
        noise = sum(torch.bernoulli(x.sigmoid()) for _ in range(2))
        return (p.net(x + noise) + 5).norm() ** 2 / (len(x) if is_mean else 1)

    assert_close(chunked_backward(loss, p.x, chunk_size=8), loss(p.x), rtol=0.05, atol=0)


@pytest.mark.parametrize("chunk_size", [2, 6, 20])
@pytest.mark.parametrize("shape", ["pairs", "fixed"])
def test_a_function_that_takes_only_some_numbers_of_rows_is_checked_too(shape, chunk_size):
    p = calls.parts()

    def rows(x):
        return x.view(-1, 2, calls.WIDTH).flip(1).flatten(0, 1) if shape == "pairs" else x.view(chunk_size, calls.WIDTH)

    expected = p.net(torch.cat([rows(x) for x in p.x.split(chunk_size)]))
    assert_close(chunked_apply(lambda x: p.net(rows(x)), p.x, chunk_size=chunk_size), expected)
    loss = chunked_backward(lambda x, y: F.cross_entropy(p.net(rows(x)), y), p.x, p.y, chunk_size=chunk_size)
    assert_close(loss, F.cross_entropy(expected, p.y))
    with pytest.raises(ValueError, match="depends on the split"):
        chunked_apply(lambda x: rows(x).softmax(0), p.x, chunk_size=chunk_size)


def test_an_iterator_that_the_extra_calls_would_use_up_is_refused():
    offsets = iter(range(1000))
    with pytest.raises(ValueError, match="draws from an iterator"):
        chunked_apply(lambda x: x + next(offsets), torch.zeros(8), chunk_size=4)


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint8, torch.float16])
def test_an_out_that_cannot_hold_the_values_is_refused_before_it_is_written(dtype):
    out = torch.zeros(100, dtype=dtype)
    with pytest.raises(ValueError, match="cannot hold the output's value"):
        chunked_apply(torch.abs, torch.arange(100) ** 3, out=out, chunk_size=4)
    assert not out.any()


@pytest.mark.slow
def test_random_sums_of_losses_are_right_or_refused():
    for seed in range(60):
        rng = random.Random(seed)
        right = rng.sample(sorted(calls.RIGHT_LOSSES), 2)
        wrong = rng.sample(sorted(set(calls.WRONG_LOSSES) - {"centred, with dropout"}), rng.choice([0, 0, 1]))
        losses = [calls.RIGHT_LOSSES[name] for name in right] + [calls.WRONG_LOSSES[name] for name in wrong]
        factors = [rng.choice([1, 0.1, -3]) for _ in losses]

        def total(p, x, y, losses=losses, factors=factors):
            return sum(factor * loss(p, x, y) for factor, loss in zip(factors, losses, strict=True))

        try:
            assert not split_loss(total, seed, rng.choice([3, 8, 25, None])) or wrong or "loop over rows" in right
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {right + wrong}") from error


@pytest.mark.parametrize(
    "by_group",
    [
        lambda ids, x: torch.zeros(150, 2).index_add(0, ids, x)[ids],
        lambda ids, x: (ids[:, None] == ids).float() @ x,
    ],
)
def test_rows_that_are_grouped_by_a_seldom_repeated_id_are_refused(by_group):
    with pytest.raises(ValueError, match="depends on the split"):
        chunked_apply(by_group, torch.arange(200) % 150, torch.rand(200, 2), chunk_size=16)


def test_rows_that_mix_are_refused_when_their_errors_cancel_in_the_sample():
    assert split_loss(calls.WRONG_LOSSES["sequence first"], 105, None)
