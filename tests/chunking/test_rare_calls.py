"""Unusual calls, each of which only one part of the check gets right."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils import data

from leakcb import chunked_apply, chunked_backward


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_one_element_that_depends_on_its_place_is_refused():
    def marks_the_first_row(x):
        x = x.clone()
        x[0, 0] += 1
        return x

    with pytest.raises(ValueError, match="on their place in the chunk"):
        chunked_apply(marks_the_first_row, torch.randn(64, 50), chunk_size=16)


def test_a_number_in_the_output_that_depends_on_the_chunk_is_refused():
    with pytest.raises(ValueError, match=r"output\['rows'\] differs between chunks"):
        chunked_apply(lambda x: {"x": x, "rows": len(x)}, torch.randn(16, 2), chunk_size=8)


def test_hooks_that_trials_set_on_a_weight_are_removed():
    weight, calls = torch.ones(3, requires_grad=True), []

    def loss_fn(x):
        weight.register_hook(calls.append)
        return (x * weight).mean()

    chunked_backward(loss_fn, torch.randn(8, 3), chunk_size=4)
    calls.clear()
    weight.sum().backward()
    assert len(calls) == 2


def test_a_list_that_may_or_may_not_have_an_entry_a_row_is_refused():
    with pytest.raises(ValueError, match="does not show whether it has one entry a row"):
        chunked_apply(lambda x, names: x + ("other" in names), torch.randn(12), list("abcdefghijkl"), chunk_size=4)


def test_a_counter_in_a_dict_that_the_result_depends_on_is_not_advanced():
    table, state = torch.arange(12.0), {}

    def add_next(rows):
        start = state.get("position", 0)
        state["position"] = start + len(rows)
        return rows + table[start : start + len(rows)]

    assert_close(chunked_apply(add_next, torch.zeros(12), chunk_size=4), table)


def test_noise_that_cannot_be_repeated_leaves_the_call_unchecked(caplog):
    def noisy(x):
        return x + torch.tensor([list(os.urandom(64)) for _ in x])

    assert chunked_apply(noisy, torch.zeros(8, 64), chunk_size=4).shape == (8, 64)
    assert "was not checked" in caplog.text


class Batches:
    drop_last = True

    def __iter__(self):
        return iter([[0, 1, 2, 3], [4, 5, 6, 7]])


def test_a_batch_sampler_of_the_users_is_refused_only_if_it_drops_rows():
    x = torch.arange(10.0)
    assert_close(chunked_apply(torch.neg, data.DataLoader(x[:8], batch_sampler=Batches())), -x[:8])
    with pytest.raises(ValueError, match="drop_last"):
        chunked_apply(torch.neg, data.DataLoader(x, batch_sampler=Batches()))


def test_a_loss_that_runs_at_one_size_needs_a_mean_or_a_weight():
    model, x = nn.Linear(3, 1), torch.randn(40, 3)

    def total(rows):
        return model(rows.view(20, 3)).square().sum()

    with pytest.raises(ValueError, match="only one chunk size"):
        chunked_backward(total, x, chunk_size=20)
    loss = chunked_backward(lambda rows: total(rows) / 20, x, chunk_size=20, weight=len)
    assert_close(loss, model(x).square().mean())


def test_a_weight_that_the_mean_is_not_over_is_refused():
    model, x = nn.Linear(3, 1), torch.randn(16, 3)
    with pytest.raises(ValueError, match="not their mean by weight"):
        chunked_backward(lambda x: model(x).square().mean(), x, chunk_size=8, weight=lambda x: x.abs().exp().sum())


def test_a_count_with_an_epsilon_above_the_line_is_added_once():
    model, x, kept = nn.Linear(3, 1), torch.randn(24, 3), torch.arange(24) % 5 > 1

    def loss_fn(x, kept):
        return ((model(x).square().flatten() * kept).sum() + 0.5) / (kept.sum() + 0.5)

    assert_close(chunked_backward(loss_fn, x, kept, chunk_size=8), loss_fn(x, kept))


@pytest.mark.parametrize("chunk_size", [2, 3])
def test_a_wrong_loss_is_refused_wherever_its_padding_is(chunk_size):
    model, x = nn.Linear(3, 4), torch.randn(24, 3)

    def loss_fn(x, y):
        losses = F.cross_entropy(model(x), y, reduction="none")
        return losses.sum() / (1 + (y < 0).sum().item()) ** 2

    for row in (0, 7, 23):
        y = torch.randint(4, (24,))
        y[row] = -100
        with pytest.raises(ValueError, match="depends on the split"):
            chunked_backward(loss_fn, x, y, chunk_size=chunk_size)


def test_tiles_of_a_model_that_rejects_nan_get_their_overlap():
    net, x = nn.Conv1d(1, 1, 9, padding=4), torch.randn(1, 1, 400)

    def checked(tile):
        assert not tile.isnan().any()
        return net(tile)

    assert_close(chunked_apply(checked, x, dim=(2,), chunk_size=50), net(x))


def test_an_input_hardly_longer_than_the_reach_is_right():
    net, x = nn.Conv1d(1, 1, 41, padding=20), torch.randn(1, 1, 22)
    assert_close(chunked_apply(net, x, dim=(2,), chunk_size=8), net(x))


def test_a_tile_that_takes_the_corner_of_a_tensor_in_a_closure_is_refused():
    x, mask = torch.randn(1, 1, 300), torch.ones(300)
    mask[-5:] = 0
    with pytest.raises(ValueError, match="is not split"):
        chunked_apply(lambda tile: tile * mask[: tile.size(2)], x, dim=(2,), chunk_size=50)


def test_an_error_on_a_trial_tile_keeps_its_variables():
    def broken(tile):
        raise KeyError(tile.ndim)

    with pytest.raises(KeyError) as caught:
        chunked_apply(broken, torch.ones(1, 1, 300), dim=(2,), chunk_size=50)
    assert "tile" in caught.traceback[-1].locals and "each trial tile" in caught.value.__notes__[0]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_to_a_length_that_the_stride_does_not_divide_is_refused(mode):
    def resized(x):
        return F.interpolate(F.avg_pool1d(x, 4), size=x.size(2), mode=mode)

    x = torch.randn(1, 1, 3003)
    with pytest.raises(ValueError, match="Pad dim 2 from 3003 to a multiple of 4"):
        chunked_apply(resized, x, dim=(2,), chunk_size=500)
    assert_close(chunked_apply(resized, x[..., :3000], dim=(2,), chunk_size=500), resized(x[..., :3000]))
