"""Calls whose split result would differ from the unsplit one, each beside a harmless one that looks like it."""

import copy
import functools
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normed():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def behind_attributes(model):
    run = types.SimpleNamespace(state=types.SimpleNamespace(nets={"g": [model]}))
    return lambda x: sum(run.state.nets["g"][0](view) for view in (x, -x))


def found_at_run_time(model):
    find = weakref.ref(model)
    return lambda x: find()(x)


@pytest.mark.parametrize("wrap", [behind_attributes, found_at_run_time, lambda m: lambda x: m[1].forward(x)])
def test_batch_norm_is_noticed_wherever_it_runs(wrap):
    model, x = normed(), torch.randn(8, 3)
    with pytest.raises(ValueError, match="BatchNorm1d takes its statistics"):
        chunked_apply(wrap(model), x, chunk_size=4)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    chunked_apply(wrap(model), x, chunk_size=4, verify=False)
    assert model[1].num_batches_tracked > 0
    chunked_apply(wrap(model.eval()), x, chunk_size=4)
    assert not nn.modules.module._global_forward_pre_hooks


def test_batch_norm_that_does_not_run_is_not_refused():
    model = normed()
    chunked_backward(lambda x: model[0](x).mean(), torch.randn(8, 3), chunk_size=4)
    chunked_apply(lambda x: model.eval()(x), torch.randn(8, 3), chunk_size=4)


def test_batch_norm_is_noticed_when_only_the_back_off_splits():
    model = normed()
    with pytest.raises(ValueError, match="BatchNorm1d"):
        chunked_apply(lambda x: torch.empty(1 << 58) if len(x) > 4 else model(x), torch.randn(8, 3), chunk_size=8)


def test_batch_norm_as_a_function_is_noticed():
    with pytest.raises(ValueError, match="batch_norm takes its statistics"):
        chunked_apply(lambda x: F.batch_norm(x, None, None, training=True), torch.randn(8, 3), chunk_size=4)


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="torch before 2.6 compiles the extra calls")
@pytest.mark.parametrize("wrap", [behind_attributes, found_at_run_time])
def test_compiled_code_is_compiled_once(wrap):
    graphs, model, x = [], normed(), torch.randn(8, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with pytest.raises(ValueError, match="BatchNorm1d"):
        chunked_apply(wrap(compiled), x, chunk_size=4)
    model.eval()
    for _ in range(3):
        assert_close(chunked_apply(wrap(compiled), x, chunk_size=4), wrap(model)(x))
    assert len(graphs) == 1


MASK = torch.arange(8.0)[:, None]


@pytest.mark.parametrize(
    ("mask", "read"),
    [
        (MASK, lambda mask: mask),
        (MASK.numpy(), torch.from_numpy),
        (MASK.tolist(), torch.tensor),
        ({"inner": MASK}, lambda mask: mask["inner"]),
    ],
)
@pytest.mark.parametrize("cuts", [False, True])
def test_an_unsplit_argument_with_an_entry_for_each_row_is_refused(mask, read, cuts):
    def masked(x, mask):
        return x * read(mask)[: len(x) if cuts else None]

    x = torch.randn(8, 3)
    with pytest.raises(ValueError, match=r"kwargs\['mask'\].* not split"):
        chunked_apply(masked, x, kwargs={"mask": mask}, chunk_size=4)
    assert_close(chunked_apply(masked, x, kwargs={"mask": mask}, chunk_size=8), x * MASK)
    assert_close(chunked_apply(lambda x, mask: x + read(mask).sum(), x, kwargs={"mask": mask}, chunk_size=4), x + 28)
    assert_close(chunked_apply(torch.cdist, x, kwargs={"x2": x}, chunk_size=4), torch.cdist(x, x))


def test_out_is_compared_by_address():
    x = torch.randn(9, 8)
    array, double = x.numpy(), functools.partial(chunked_apply, lambda t, **_: t * 2, chunk_size=2)
    for inputs, options in [
        (x, {"out": x, "kwargs": {"row": x[5]}}),
        (torch.from_numpy(array[:-1]), {"out": torch.from_numpy(array[1:])}),
        (x[:-1, 4:], {"out": x[1:, 3:7]}),
        (x, {"out": torch.empty(1, 8).expand(9, 8)}),
    ]:
        with pytest.raises(ValueError, match="clone"):
            double(inputs, **options)
    expected = x[1:, :4] * 2
    assert_close(double(x[1:, :4], out=x[:-1, :4], kwargs={"column": x[:3, 4]}), expected)


def test_a_function_that_reads_out_through_a_closure_is_refused():
    x = torch.randn(9, 2)
    chunked_apply(lambda t: t / len(x) + x.new_ones(2), x, out=x, chunk_size=4)
    with pytest.raises(ValueError, match="reaches the memory of out"):
        chunked_apply(lambda t: t - x[5], x, out=x, chunk_size=4)


def test_a_quantized_input_is_split_in_inference_mode():
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated these tensors.
        x = torch.quantize_per_tensor(torch.randn(5, 2), 0.1, 0, torch.qint8)
        assert_close(chunked_apply(torch.dequantize, x, chunk_size=2), x.dequantize())
        with pytest.raises(TypeError, match="quantized"):
            chunked_apply(torch.relu, x, chunk_size=2)


def test_a_lone_row_is_held_to_max_memory():
    with pytest.raises(ValueError, match="one row takes"):
        chunked_apply(lambda x: x.repeat(1, 1 << 18)[:, :1], torch.ones(1, 1), max_memory="512KiB")


def test_a_change_between_forward_and_backward_is_noticed():
    x, queue = torch.randn(8, 3, requires_grad=True), torch.ones(3)
    result = chunked_apply(lambda t, queue: t * queue, x, kwargs={"queue": queue}, grad=True, chunk_size=4)
    closed_over = chunked_apply(lambda t: t * queue, x, grad=True, chunk_size=4)
    queue.mul_(3)
    with pytest.raises(RuntimeError, match=r"kwargs\['queue'\] was modified"):
        result.sum().backward()
    with pytest.raises(ValueError, match="another result when backward recomputed"):
        closed_over.sum().backward()


def test_the_users_generators_are_replayed():
    x, own = torch.ones(8, 3, requires_grad=True), torch.Generator()
    result = chunked_apply(lambda t: t * torch.randn(t.shape, generator=own), x, grad=True, chunk_size=3)
    state = own.get_state()
    result.sum().backward()
    assert_close((x.grad, own.get_state()), (result, state))
    noise = np.random.default_rng(0)
    result = chunked_apply(lambda t: t * torch.from_numpy(noise.random(t.shape)), x, grad=True, chunk_size=3)
    x.grad = None
    result.sum().backward()
    assert_close(x.grad, result.float())


@pytest.mark.parametrize("recompute", [False, True])
def test_an_inner_derivative_is_refused_only_along_a_path_that_was_cut(recompute):
    net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(8, 2, requires_grad=True)

    def split(losses):
        if recompute:
            return chunked_apply(losses, x, x.sin(), grad=True, chunk_size=3).mean().backward()
        return chunked_backward(lambda *chunk: losses(*chunk).mean(), x, x.sin(), chunk_size=3)

    def residual(x, source):
        return (torch.autograd.grad(net(x).sum(), x, create_graph=True)[0] - source).square()

    expected = torch.autograd.grad(residual(x, x.sin()).mean(), [x, net[0].weight])
    split(residual)
    assert_close((x.grad, net[0].weight.grad), expected)
    unrelated = torch.randn(8, 2, requires_grad=True)
    chunked_backward(
        lambda u, x, h: torch.autograd.grad((u * h).sum(), u, create_graph=True)[0].mean(), unrelated, x, x.sin()
    )
    with pytest.raises(RuntimeError, match=r"inputs\[1\] was computed from inputs\[0\]"):
        split(lambda x, h: torch.autograd.grad(net(h + x).sum(), x, create_graph=True)[0])


def test_a_hugging_face_model_takes_an_encoding():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    fields = {"input_ids": torch.randint(20, (5, 6)), "attention_mask": torch.rand(5, 6).round().long()}
    expected = copy.deepcopy(model).eval()(**fields).logits
    for encoding in (transformers.BatchEncoding(fields), fields):
        assert_close(chunked_apply(model, encoding, chunk_size=2).logits, expected)
    with pytest.raises(AttributeError) as caught:
        chunked_apply(lambda batch: model(batch), transformers.BatchEncoding(fields))
    assert "lambda batch: model(**batch)" in caught.value.__notes__[-1]


def test_a_function_that_takes_the_whole_dict_still_gets_it():
    x = torch.ones(4)
    assert_close(chunked_apply(lambda batch: batch["batch"] + batch["x"], {"x": x, "batch": x}, chunk_size=2), x * 2)


@pytest.mark.parametrize("chunk_size", [1, 2, 8, None])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.softmax(0),
        lambda x: x - x.mean(0),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0).cumsum(0).flip(0),
        lambda x: x / len(x),
        lambda x: x @ x.T,
        lambda x: x.argsort(0),
        lambda x: torch.cat([x.softmax(0), torch.full_like(x, -1e9)], 1),
        lambda x: x.bfloat16().softmax(0),
    ],
)
def test_verify_refuses_rows_that_depend_on_each_other(fn, chunk_size):
    x = torch.linspace(1, -1, 40)[:, None] + torch.randn(40, 8)
    with pytest.raises(ValueError, match=r"(differs by up to \d|shape of output differs).*rows depend on each other"):
        chunked_apply(fn, x, chunk_size=chunk_size)


@pytest.mark.parametrize("chunk_size", [2, 8, None])
def test_verify_names_the_likely_reason(chunk_size):
    model, x, weights = normed(), torch.randn(40, 3), torch.randn(40, 1)
    for fn, kwargs, reason in [
        (lambda x: model(x), {}, "BatchNorm1d takes its statistics"),
        (lambda x: F.dropout(x - x.mean(0)), {}, "rows depend on each other"),
        (lambda x, w: x * w[: len(x)], {"w": weights}, r"kwargs\['w'\] has one entry a row"),
    ]:
        with pytest.raises(ValueError, match=reason):
            chunked_apply(fn, x, kwargs=kwargs, chunk_size=chunk_size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_verify_allows_for_rounding(dtype):
    def rounds_by_size(x):
        return (x.to(dtype) * (1 + len(x) / 7) / (1 + len(x) / 7)).float()

    x = torch.randn(40, 64)
    assert not torch.equal(rounds_by_size(x[:8])[:3], rounds_by_size(x[:3]))
    assert_close(chunked_apply(rounds_by_size, x, chunk_size=8), x, rtol=0.02, atol=0)


@pytest.mark.parametrize("chunk_size", [1, 2, 8, 50])
def test_verify_adds_a_few_small_calls_and_changes_nothing(chunk_size):
    sizes, x = [], torch.arange(100.0)
    chunked_apply(lambda c: sizes.append(len(c)) or c.add_(1), x, chunk_size=chunk_size, out=x)
    assert_close(x, torch.arange(100.0) + 1)
    assert 100 < sum(sizes) <= 100 + 2 * max(2, chunk_size) and max(sizes) <= max(2, chunk_size)


def test_verify_backs_off_too():
    x = torch.randn(40)
    assert_close(chunked_apply(lambda c: torch.empty(1 << 58) if len(c) > 5 else -c, x, chunk_size=20), -x)
