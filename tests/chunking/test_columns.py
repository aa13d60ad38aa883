"""Lists, tuples and arrays that are as long as the batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward

X = torch.arange(80.0).view(20, 4).sin()
# The last lengths alone differ, which the first chunks do not show.
LENGTHS = [4] * 17 + [1, 2, 3]
TEXTS = ["a" * (1 + row % 7) for row in range(20)]

every_size = pytest.mark.parametrize("chunk_size", [1, 2, 7, None])


def pooled(rows, lengths):
    return torch.stack([row[:length].sum() for row, length in zip(rows, lengths, strict=False)])


@every_size
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_lengths_are_split_with_their_rows(kind, chunk_size, verify):
    assert_close(chunked_apply(pooled, X, kind(LENGTHS), chunk_size=chunk_size, verify=verify), pooled(X, LENGTHS))


@every_size
def test_lengths_in_kwargs_are_refused(chunk_size):
    with pytest.raises(ValueError, match=r"kwargs\['lengths'\] has one entry a row"):
        chunked_apply(pooled, X, kwargs={"lengths": LENGTHS}, chunk_size=chunk_size)


@every_size
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("inputs", "texts_of"),
    [
        (TEXTS, list),
        (tuple(TEXTS), list),
        (np.array(TEXTS), list),
        ([{"text": text} for text in TEXTS], lambda records: [record["text"] for record in records]),
        ({"text": TEXTS, "number": list(range(20))}, lambda table: table["text"]),
    ],
)
def test_texts_need_no_tensor_beside_them(inputs, texts_of, chunk_size, grad):
    table = nn.Embedding(8, 3)

    def embed(chunk):
        return table(torch.tensor([len(text) for text in texts_of(chunk)]))

    assert_close(chunked_apply(embed, inputs, chunk_size=chunk_size, grad=grad), embed(inputs))


@every_size
def test_a_table_that_has_the_batchs_length_by_chance_stays_whole(chunk_size):
    table, indices = [float(row) for row in range(20)], torch.arange(20).flip(0)
    result = chunked_apply(lambda rows, table: torch.tensor(table)[rows], indices, table, chunk_size=chunk_size)
    assert_close(result, indices.float())


def test_a_list_that_could_be_either_is_refused():
    def is_listed(rows, listed):
        return torch.tensor([row in listed for row in rows.tolist()])

    rows = torch.arange(200)
    listed = [1000 + row for row in range(200)]
    listed[60], listed[130], listed[199] = 150, -1, 5000
    with pytest.raises(ValueError, match="pass it as a tensor; if every chunk needs all of it, pass it in kwargs"):
        chunked_apply(is_listed, rows, listed, chunk_size=8)


@every_size
def test_padded_labels_in_a_list_give_the_unsplit_gradient(chunk_size):
    model, labels = nn.Linear(4, 3), [-100 if 5 < row < 12 else row % 3 for row in range(20)]

    def loss_fn(rows, labels):
        return F.cross_entropy(model(rows), torch.tensor(labels))

    (expected,) = torch.autograd.grad(loss_fn(X, labels), model.weight)
    chunked_backward(loss_fn, X, labels, chunk_size=chunk_size)
    assert_close(model.weight.grad, expected)
