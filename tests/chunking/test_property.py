"""The promise itself: over seeded random calls, the result and gradients are the unsplit ones, or leakcb refuses."""

import collections
import contextlib
import dataclasses
import random
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply, chunked_backward

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128, torch.int64]
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Fields:
    a: object
    b: object


# Each is a way to nest two tensors, and to get them back.
NESTINGS = [
    (lambda a, b: (a, b), lambda a, b: (a, b)),
    (lambda a, b: ({"a": a, "rest": ["text", b]},), lambda d: (d["a"], d["rest"][1])),
    (lambda a, b: (Pair(a, None), Fields(3, b)), lambda p, f: (p.a, f.b)),
]


def numbers(rng, count, dtype):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    values = torch.randint(-2, 3, (count, 2), generator=torch.Generator().manual_seed(rng.getrandbits(32))).double()
    return (torch.view_as_complex(values) if dtype.is_complex else values[:, 0]).to(dtype, copy=True)


def view(rng, memory, shape, *, strides=None, lazy=True):
    """Some view of `memory`: permuted, with gaps, at an offset, perhaps expanded, conjugated or negated."""
    if strides is None:
        strides, step = [0] * len(shape), rng.choice([1, 1, 2])
        for axis in rng.sample(range(len(shape)), len(shape)):
            strides[axis], step = step, step * (shape[axis] + rng.choice([0, 0, 2]))
        if lazy and rng.random() < 0.1:
            strides[rng.randrange(len(shape))] = 0
    tensor = memory.as_strided(shape, strides, rng.choice([0, 0, 1, max(strides), max(strides) + 1, rng.randrange(40)]))
    if lazy and rng.random() < 0.3:
        tensor = tensor.conj()
    return torch._neg_view(tensor) if lazy and rng.random() < 0.2 else tensor


def shape_and_dim(rng):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    dim = rng.randrange(-len(shape), len(shape))
    shape[dim] = rng.choice([0, 1, 2, 5, 7, 9])
    return shape, dim


@contextlib.contextmanager
def objections():
    """Yield a list of the refusals in the block. A warning is a failure."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            yield found
        except ValueError as objection:
            found.append(objection)


def inference_case(seed):
    rng = random.Random(seed)
    (shape, dim), dtype, (pack, unpack) = shape_and_dim(rng), rng.choice(DTYPES), rng.choice(NESTINGS)
    with rng.choice(MODES)(), torch.autocast("cpu", enabled=rng.random() < 0.3 and dtype != torch.float16):
        memory, other = numbers(rng, 2000, dtype), numbers(rng, 2000, dtype)
        a, b = view(rng, memory, shape), view(rng, rng.choice([memory, other]), shape)
        shared = view(rng, rng.choice([memory, other, other]), [1] * len(shape))
        matrix = numbers(rng, 16, dtype).view(4, 4).mH

        def fn(*inputs, shared, matrix):
            a, b = unpack(*inputs)
            return {"y": (torch.stack([a * b, a, b, a], -1) @ matrix)[..., 0] + shared, "b": b}

        inputs, kwargs = pack(a, b), {"shared": shared, "matrix": matrix}
        expected = {key: value.clone() for key, value in fn(*inputs, **kwargs).items()}
        place = rng.choice([None, "apart", "same strides", "same strides", "anywhere", "other storage"])
        out = None
        if place is not None:
            home = numbers(rng, 2000, dtype) if place == "apart" else memory
            if place == "other storage" and dtype != torch.bfloat16:
                home = torch.from_numpy(memory.numpy())
            strides = a.stride() if place in ("same strides", "other storage") else None
            out = {"y": view(rng, home, shape, strides=strides, lazy=False), "b": torch.empty(shape, dtype=dtype)}
        options = {"chunk_size": rng.choice([1, 2, 3, 4, 4, None])}
        with objections() as found:
            result = chunked_apply(fn, *inputs, kwargs=kwargs, dim=dim, out=out, **options)
            assert_close(result, expected, rtol=0, atol=0, check_dtype=out is None)
    assert not found or place not in (None, "apart")
    return bool(found)


def gradient_case(seed):
    def run(split):
        rng = random.Random(seed)
        (shape, dim), (pack, unpack) = shape_and_dim(rng), rng.choice(NESTINGS)
        shape[dim] = shape[dim] or 4
        dtype = rng.choice([torch.float64, torch.float32, torch.complex128])
        leaves = [numbers(rng, count, dtype).requires_grad_() for count in (2000, 2000, 9, 1)]
        memory, other, matrix, scale = leaves
        a = view(rng, memory * rng.choice([1, 2]) if rng.random() < 0.5 else memory, shape)
        b = rng.choice([view(rng, other, shape), view(rng, memory, shape), a, a * scale + 1, (a * a).detach()])
        shared, inner = rng.choice([scale, scale * 2, a.mean()]), rng.choice([None, None, "a", "b"])
        autocast, way, size = rng.random() < 0.3, rng.choice(["recompute", "backward"]), rng.choice([1, 2, 3, None])

        def losses(*inputs, shared):
            a, b = unpack(*inputs)
            y = (torch.stack([a * b, a, b], -1) @ matrix.view(3, 3).mH)[..., 0].to(dtype)
            if inner and (wanted := a if inner == "a" else b).requires_grad:
                y = y + torch.autograd.grad(y.real.sum(), wanted, create_graph=True)[0]
            return (y * shared).real

        inputs, options = pack(a, b), {"kwargs": {"shared": shared}, "dim": dim, "chunk_size": size}
        with torch.autocast("cpu", enabled=autocast):
            if split and way == "backward":
                loss = chunked_backward(lambda *chunk, **kwargs: losses(*chunk, **kwargs).mean(), *inputs, **options)
            else:
                whole = (
                    chunked_apply(losses, *inputs, grad=True, **options) if split else losses(*inputs, shared=shared)
                )
                loss = whole.mean()
        if loss.requires_grad:
            loss.backward()
        grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        return torch.cat([loss.detach().to(dtype)[None], *grads]), 0.03 if autocast and dtype == torch.float32 else 1e-5

    expected, tolerance = run(split=False)
    try:
        actual, _ = run(split=True)
    except RuntimeError as error:
        assert "which a chunk does not have" in str(error)
        return True
    assert (actual - expected).abs().max() <= tolerance * max(1, expected.abs().max())
    return False


def tile_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    count = rng.choice([1, 2, 2, 2, 3])
    conv, transposed, pool = (getattr(nn, f"{name}{count}d") for name in ("Conv", "ConvTranspose", "MaxPool"))
    # Each layer comes with the context that it may read, and the factor by which it shrinks the image.
    choices = [
        lambda: (conv(2, 2, 3, padding=1, padding_mode=rng.choice(["zeros", "replicate"])), 1, 1),
        lambda: (conv(2, 2, 3, padding=2, dilation=2), 2, 1),
        lambda: (conv(2, 2, 3, stride=2, padding=1), 1, 2),
        lambda: (conv(2, 2, 3, stride=3), 0, 3),
        lambda: (pool(2, ceil_mode=rng.random() < 0.5), 0, 2),
        lambda: (nn.Upsample(scale_factor=2), 0, 1 / 2),
        lambda: (transposed(2, 2, 4, stride=2, padding=1), 1, 1 / 2),
        lambda: (nn.Sequential(getattr(nn, f"ZeroPad{count}d")((2, 0) * count), conv(2, 2, 3)), 2, 1),
        lambda: (nn.ReLU(inplace=True), 0, 1),
    ]
    layers, overlap, step = [], 0, 1
    for layer, context, factor in (rng.choice(choices)() for _ in range(rng.randint(1, 2 if count == 3 else 3))):
        layers.append(layer)
        overlap, step = overlap + int(context * step + 0.99) + int(step) * (factor < 1), step * factor
    net = nn.Sequential(*layers).double()
    x = torch.randn(rng.randint(1, 2), 2, *(rng.randint(27, 60) // (2 if count == 3 else 1) for _ in range(count)))
    x = x.double().transpose(-1, 2) if rng.random() < 0.3 else x.double()
    dims = rng.sample(range(-count, 0), rng.choice([count, count, 1]))
    size = rng.choice([None, rng.randint(7, 30), [rng.randint(7, 30) for _ in dims]])
    with rng.choice(MODES)(), objections() as found:
        expected = net(x.clone())
        result = chunked_apply(net, x, dim=dims, overlap=rng.choice([overlap, None]), chunk_size=size)
        assert_close(result, expected)
    assert not found
    return False


@pytest.mark.parametrize(
    ("case", "seeds", "most_refused"), [(inference_case, 500, 0.4), (gradient_case, 200, 0.25), (tile_case, 100, 0)]
)
def test_the_result_is_the_unsplit_one_or_refused(case, seeds, most_refused):
    refused = 0
    for seed in range(seeds):
        try:
            refused += case(seed)
        except Exception as error:
            raise AssertionError(f"{case.__name__}({seed}) failed") from error
    # Refusing everything would also keep the promise.
    assert refused <= most_refused * seeds
