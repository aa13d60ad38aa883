import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from leakcb import iter_rows


@settings(max_examples=40, deadline=None, database=None)
@given(st.sampled_from([0, 1, 511, 512, 513, 1100]), st.lists(st.integers(0, 3), max_size=2), st.data())
def test_yields_the_views_that_unbind_does(rows, others, data):
    dim = data.draw(st.integers(-len(others) - 1, len(others)))
    tensor = torch.randn(rows, *others, requires_grad=data.draw(st.booleans())).movedim(0, dim)

    def describe(views):
        return [(view.data_ptr(), view.shape, view.stride(), view.requires_grad) for view in views]

    assert describe(iter_rows(tensor, dim)) == describe(tensor.unbind(dim))


def test_the_first_of_a_trillion_rows_comes_at_once():
    assert next(iter_rows(torch.ones(1).expand(10**12))) == 1


def test_gradients_flow():
    x = torch.randn(600, requires_grad=True)
    sum(row * row for row in iter_rows(x)).backward()
    assert_close(x.grad, 2 * x)


def test_sparse_rows():
    assert_close([row.to_dense() for row in iter_rows(torch.eye(3).to_sparse())], list(torch.eye(3)))


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(TypeError, match="not a list"):
        iter_rows([1])
    with pytest.raises(IndexError, match="dim is 0, but the tensor has 0 dimensions"):
        iter_rows(torch.tensor(1))
