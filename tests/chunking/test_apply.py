import collections
import dataclasses
import functools
import logging
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    item: object
    label: str = "box"


def mapped(fn, value):
    if isinstance(value, torch.Tensor):
        return fn(value)
    if isinstance(value, dict):
        return {key: mapped(fn, item) for key, item in value.items()}
    if isinstance(value, Box):
        return Box(mapped(fn, value.item))
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([mapped(fn, item) for item in value])
    return value


@st.composite
def batches(draw):
    rows, dim = draw(st.integers(0, 9)), draw(st.integers(-3, 2))

    @st.composite
    def tensors(draw):
        others = draw(st.lists(st.integers(0, 3), min_size=max(dim, -dim - 1), max_size=3))
        others.insert(dim % (len(others) + 1), rows)
        return torch.arange(float(np.prod(others))).reshape(others).to(draw(st.sampled_from([torch.int64, torch.half])))

    def nestings(inner):
        return st.one_of(
            st.lists(inner, min_size=1, max_size=3),
            st.tuples(inner, st.sampled_from([None, "text", 3])),
            st.dictionaries(st.sampled_from(["a", "b", 0]), inner, min_size=1),
            st.builds(Pair, inner, inner),
            st.builds(Box, inner),
        )

    return draw(st.recursive(tensors(), nestings, max_leaves=5)), dim


@settings(max_examples=60, deadline=None, database=None)
@given(batches(), st.none() | st.integers(1, 11), st.booleans())
def test_equals_the_unsplit_call(batch, chunk_size, grad):
    value, dim = batch
    fn = functools.partial(mapped, lambda tensor: tensor * 2 + 1)

    result = chunked_apply(fn, value, chunk_size=chunk_size, dim=dim, grad=grad)

    describe = functools.partial(mapped, lambda tensor: (tensor.dtype, tensor.shape, tensor.tolist()))
    assert repr(describe(result)) == repr(describe(fn(value)))


def test_other_inputs_and_kwargs_reach_every_chunk_whole():
    sizes, table = [], torch.randn(4, 3)

    def fn(x, log, scale, *, table, dim):
        log.append(len(x))
        return (x @ table * scale).sum(dim)

    x = torch.randn(10, 4)
    result = chunked_apply(fn, x, sizes, 2.0, chunk_size=4, kwargs={"table": table, "dim": 1})

    assert sizes[-3:] == [4, 4, 2]
    assert_close(result, (x @ table * 2).sum(1))


def test_torch_return_types_and_other_mappings_keep_their_type():
    x = torch.randn(7, 3)
    assert_close(chunked_apply(lambda c: c.max(1), x, chunk_size=2).indices, x.argmax(1))
    for kind in (collections.UserDict, collections.OrderedDict, types.MappingProxyType):
        batch = kind({"x": x})
        result = chunked_apply(lambda chunk: chunk, batch, chunk_size=2)
        assert type(result) is kind and batch["x"] is x
        assert_close(result["x"], x)


def test_batch_encoding_in_and_model_output_out():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    batch = transformers.BatchEncoding({"input_ids": torch.randint(20, (5, 6)), "attention_mask": torch.ones(5, 6)})
    options = {"use_cache": False, "output_hidden_states": True}

    result = chunked_apply(lambda b, **kw: model(**b, **kw), batch, chunk_size=2, kwargs=options, module=model)

    assert model.training and len(batch["input_ids"]) == 5
    expected = model.eval()(**batch, **options)
    assert type(result) is type(expected) and list(result) == list(expected)
    assert_close((result.logits, result["logits"]), (expected.logits, expected.logits))
    assert_close(result.hidden_states, expected.hidden_states)
    with pytest.raises(ValueError, match=r"output\['loss'\].*chunked_backward"):
        chunked_apply(lambda ids: model(ids, labels=ids, use_cache=False), batch["input_ids"], chunk_size=2)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.forward, functools.partial], ids=["module", "method", "part"]
)
def test_eval_mode_and_no_gradients_last_for_the_call_only(wrap, fails):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm1d(3).eval())
    seen = set()

    def look(*_):
        seen.add((torch.is_grad_enabled(), any(module.training for module in model.modules())))
        if fails:
            raise KeyError

    model[1].register_forward_hook(look)
    if fails:
        with pytest.raises(KeyError):
            chunked_apply(wrap(model), torch.randn(5, 3), chunk_size=2)
    else:
        assert not chunked_apply(wrap(model), torch.randn(5, 3), chunk_size=2).requires_grad

    assert seen == {(False, False)}
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled()


def test_an_overridden_train_method_undoes_its_own_eval():
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    layer = Merging()
    chunked_apply(nn.Sequential(layer), torch.ones(3), chunk_size=2)
    assert not layer.merged


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_result_can_be_used_in_autograd(mode):
    with mode():
        result = chunked_apply(torch.exp, torch.zeros(5), chunk_size=2)
    scale = torch.ones((), requires_grad=True)
    (result.add_(1) * scale).sum().backward()
    assert scale.grad == 10


def test_training_after_inference_in_one_autocast_block_still_gets_gradients():
    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    with torch.autocast("cpu"):
        assert chunked_apply(model, x, chunk_size=2).dtype == torch.bfloat16
        loss = model(x).sum()
    loss.backward()
    assert model.weight.grad is not None


def test_out_may_be_an_input():
    x, y = torch.randn(7, 3), torch.randn(7, 3)
    expected = x + x * y
    assert chunked_apply(lambda a, b: a + a * b, x, y, chunk_size=3, out=x) is x
    assert_close(x, expected)


def test_out_may_be_some_columns_of_an_input():
    x = torch.randn(7, 6)
    expected = x[:, :3] + x[:, 3:]
    chunked_apply(lambda c: c[:, :3] + c[:, 3:], x, chunk_size=3, out=x[:, 3:])
    assert_close(x[:, 3:], expected)


def test_outputs_that_are_views_of_out_are_read_before_it_is_written():
    x, y = torch.randn(5, 3, 3), torch.randn(5, 3, 3)
    expected = (y.mT.clone(), x.clone())
    chunked_apply(lambda a, b: (b.mT, a), x, y, chunk_size=2, out=(x, y))
    assert_close((x, y), expected)


def test_out_may_be_a_file_in_a_narrower_dtype(tmp_path):
    x, file = torch.randn(9, 2), np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float16, (9, 2))
    chunked_apply(torch.sin, x, chunk_size=4, out=torch.from_numpy(file))
    file.flush()
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), x.sin().half())


def test_chunks_and_kwargs_are_moved_to_the_device():
    seen = []

    def fn(x, table):
        seen.append((x.device.type, table.device.type, len(x)))
        return torch.ones(len(x))  # the meta device has no data to bring back

    result = chunked_apply(fn, torch.ones(3), chunk_size=2, device="meta", kwargs={"table": torch.ones(9)})

    assert set(seen) == {("meta", "meta", 2), ("meta", "meta", 1)}
    assert result.tolist() == [1, 1, 1]


def test_progress_bar(capsys):
    chunked_apply(torch.neg, torch.ones(10), chunk_size=3)
    assert not capsys.readouterr().err
    chunked_apply(torch.neg, torch.ones(10), chunk_size=3, progress=True)
    assert "10/10" in capsys.readouterr().err


def test_without_tqdm_the_work_is_still_done(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with caplog.at_level(logging.WARNING):
        assert chunked_apply(torch.neg, torch.ones(4), chunk_size=3, progress=True).sum() == -4
    assert "pip install tqdm" in caplog.text


X = torch.arange(15.0).view(5, 3)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x.sum(), ValueError, r"output has shape \(\) for a chunk of 2 rows"),
        (lambda x: {"mean": x.mean(0)}, ValueError, r"output\['mean'\].*lacks the batch dimension"),
        (lambda x: x.squeeze(), ValueError, r"give squeeze\(\) a dim"),
        (lambda x: x @ x.T, ValueError, r"differs between chunks: \(1, 1\).*implies \(1, 2\)"),
        (lambda x: x.double() if x[0, 0] else x, ValueError, "dtype of output differs"),
        (lambda x: (x, x) if x[0, 0] else (x,), ValueError, "structure differs"),
        (lambda x: (x, x.sum().item()), ValueError, r"output\[1\] differs between chunks"),
        (lambda x: x.sum().item(), TypeError, "output is a float"),
        (lambda x: (x, [0] * len(x)), TypeError, r"output\[1\] is a list"),
        (lambda x: x.to_sparse(), TypeError, "output is sparse"),
        (lambda x: x.numpy(), TypeError, "output is a ndarray"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(fn, error, message, grad):
    with pytest.raises(error, match=message):
        chunked_apply(fn, X, chunk_size=2, grad=grad)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((X, {"y": X[:4]}), {}, ValueError, r"inputs\[0\] has 5 rows, inputs\[1\]\['y'\] has 4 rows.*kwargs"),
        ((X, torch.tensor(1)), {}, ValueError, r"inputs\[1\] has shape \(\).*kwargs"),
        ((X.numpy(),), {}, ValueError, "no tensor to split"),
        ((X.to_sparse(),), {}, TypeError, r"inputs\[0\] is sparse"),
        ((X,), {"dim": 2}, ValueError, "no dim 2"),
        ((X,), {"dim": 0.5}, TypeError, "pass one int"),
        ((X,), {"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ((X,), {"chunk_size": 2.5}, TypeError, "chunk_size is 2.5"),
        ((X,), {"max_memory": "lots"}, ValueError, "max_memory: 'lots' is not a size"),
        ((X,), {"kwargs": [1]}, TypeError, "kwargs is a list"),
        ((X,), {"module": len}, TypeError, "module is a"),
        ((X,), {"out": X, "grad": True}, ValueError, "out cannot be used with grad=True"),
        ((X,), {"out": X.numpy()}, TypeError, "torch.from_numpy"),
        ((X,), {"out": torch.empty(6, 3)}, ValueError, r"needs \(5, 3\)"),
        ((X,), {"out": X.long()}, ValueError, "cannot hold"),
        ((X,), {"out": {"y": X.clone()}}, ValueError, r"out has out\['y'\]"),
        ((X[:-1],), {"out": X[1:]}, ValueError, r"overlaps other rows of inputs\[0\]"),
        ((X[:3],), {"out": X[:3].T}, ValueError, "overlaps other rows"),
        ((X,), {"out": X, "kwargs": {"cloud": X}}, ValueError, "also in kwargs"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(inputs, options, error, message):
    with pytest.raises(error, match=message):
        chunked_apply(lambda x, *_, **__: x + 1, *inputs, **options)
    assert X.flatten().tolist() == list(range(15))
