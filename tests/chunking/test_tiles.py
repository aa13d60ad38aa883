import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from leakcb import chunked_apply

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def conv(channels=2, **options):
    return nn.Conv2d(2, channels, 3, padding=1, **options)


class UNet(nn.Module):
    """Its output has the input's size, so only its inside shows the stride of 4. It reads 13 pixels to a side."""

    def __init__(self, depth=2):
        super().__init__()
        self.down, self.up = conv(), nn.Conv2d(4, 2, 3, padding=1)
        self.inner = UNet(depth - 1) if depth > 1 else conv()

    def forward(self, x):
        x = self.down(x).tanh()
        return self.up(torch.cat([x, F.interpolate(self.inner(F.max_pool2d(x, 2)), scale_factor=2)], 1))


def noting(fn, shapes):
    return lambda tile: shapes.append(tuple(tile.shape[2:])) or fn(tile)


@pytest.mark.parametrize(
    ("make", "size", "overlap"),
    [
        (UNet, (52, 76), 13),
        (lambda: nn.Sequential(conv(18), nn.PixelShuffle(3)), (41, 57), 1),
        (lambda: nn.Sequential(conv(stride=2), conv(stride=2), conv(stride=2)), (61, 75), 7),
        (lambda: nn.Conv2d(2, 2, 14, stride=14), (45, 75), 0),
        (lambda: nn.PixelUnshuffle(3), (45, 75), 0),
        (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), (44, 58), 1),
        (lambda: lambda x: x[..., ::5, ::2], (41, 57), 0),
        (lambda: lambda x: x.unflatten(3, (-1, 4)).mean(4), (41, 56), 0),
        (lambda: lambda x: {"fine": x * 2, "coarse": [F.avg_pool2d(x, 4)]}, (41, 57), 0),
    ],
)
@pytest.mark.parametrize("options", [{"chunk_size": 18}, {"chunk_size": (30, 1)}, {}])
def test_tiles_equal_the_unsplit_call(make, size, overlap, options):
    fn, x = make(), torch.randn(2, 2, *size)
    assert_close(chunked_apply(fn, x, dim=(2, 3), overlap=overlap, **options), fn(x), atol=1e-4, rtol=0)


def test_a_volume_with_a_mask_and_an_output_without_channels():
    net, x = nn.Conv3d(1, 3, 3, padding=1).double(), torch.randn(1, 1, 9, 20, 23).double()
    mask = torch.rand(9, 20, 23) > 0.5

    def fn(x, mask):
        return net(x).argmax(1) * mask

    assert_close(chunked_apply(fn, x, mask, dim=(-3, -2, -1), overlap=1, chunk_size=8), fn(x, mask))


def test_channels_last_images_keep_to_the_stride_too():
    net, x = UNet(), torch.randn(1, 52, 60, 2)

    def fn(x):
        return net(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    assert_close(chunked_apply(fn, x, dim=(1, 2), overlap=13, chunk_size=18), fn(x))


def test_chunk_size_is_the_side_without_the_overlap():
    shapes = []
    chunked_apply(noting(conv(), shapes), torch.ones(1, 2, 16, 40), dim=(2, 3), overlap=2, chunk_size=16, verify=False)
    assert shapes[-3:] == [(16, 18), (16, 20), (16, 10)] and len(shapes) <= 5


@pytest.mark.parametrize(("dim", "advice"), [(2, r"dim=\(2,\)"), (-1, r"dim=\(-1,\)"), ((2, 3), "at least overlap=1")])
def test_a_convolution_without_overlap_is_refused(dim, advice):
    x, weight = torch.randn(1, 2, 20, 24), torch.randn(2, 2, 3, 3)
    for fn in (conv(), conv(padding_mode="reflect"), lambda t: F.conv2d(t, weight, padding="same")):
        with pytest.raises(ValueError, match=advice):
            chunked_apply(fn, x, dim=dim, overlap=0, chunk_size=8)
    chunked_apply(nn.Conv2d(2, 2, 1), x, dim=dim, chunk_size=8)
    chunked_apply(conv(), x, dim=dim, chunk_size=24)


def test_a_convolution_along_other_dimensions_is_not_refused():
    net, video = conv(), torch.randn(1, 2, 6, 4, 4)
    chunked_apply(nn.Conv3d(2, 2, (1, 3, 3), padding=(0, 1, 1)), video, dim=2, chunk_size=4)
    chunked_apply(lambda v: net(v[0].transpose(0, 1)).transpose(0, 1)[None], video, dim=2, chunk_size=4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Sequential(conv(), conv(), conv()), "at least overlap=3"),
        (lambda: nn.Sequential(conv(), nn.GroupNorm(1, 2)), "group_norm makes each element depend"),
        (lambda: nn.InstanceNorm2d(2), "instance_norm"),
        (lambda: conv(padding_mode="circular"), "circular padding makes"),
        (lambda: lambda x: x - x.mean((2, 3), keepdim=True), "mean makes"),
    ],
)
def test_tiles_that_depend_on_each_other_are_refused(make, reason):
    x, options = torch.randn(1, 2, 40, 40), {"dim": (2, 3), "overlap": 2, "chunk_size": 16}
    with pytest.raises(ValueError, match=reason):
        chunked_apply(make(), x, **options)
    assert chunked_apply(make(), x, verify=False, **options).shape == x.shape


@pytest.mark.parametrize("fn", [lambda x: x.cumsum(3), lambda x: x.roll(-3, 2), lambda x: x / x.shape[3]])
def test_verify_refuses_what_no_trace_knows_of(fn):
    with pytest.raises(ValueError, match="depends on the split"):
        chunked_apply(fn, torch.randn(1, 1, 30, 70), dim=(2, 3), overlap=2, chunk_size=16)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_traced_models_are_checked_too():
    net, x = UNet().eval(), torch.randn(1, 2, 96, 96)
    traced = torch.jit.trace(net, x)
    assert_close(chunked_apply(traced, x, dim=(2, 3), overlap=16, chunk_size=32), net(x))
    assert_close(chunked_apply(traced, x, dim=(2, 3), chunk_size=30), net(x))
    with pytest.raises(ValueError, match="at least overlap=12"):
        chunked_apply(traced, x, dim=(2, 3), overlap=4, chunk_size=32)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="Dynamo cannot compile this network for varying sizes")
def test_compiled_models_are_checked_too():
    net, x = UNet().eval(), torch.randn(1, 2, 96, 96)
    compiled = torch.compile(net, backend="eager")
    assert_close(chunked_apply(compiled, x, dim=(2, 3), overlap=25, chunk_size=(50, 96)), net(x))
    with pytest.raises(ValueError, match="depends on the split"):
        chunked_apply(compiled, x, dim=2, chunk_size=48)


def test_the_check_costs_the_same_for_any_size_of_image():
    def extra_elements(side):
        plain, verified, x = [], [], torch.randn(1, 2, side, side).bfloat16()
        for shapes in (plain, verified):
            chunked_apply(noting(net, shapes), x, dim=(2, 3), overlap=2, chunk_size=64, verify=shapes is verified)
        return np.prod(verified, 1).sum() - np.prod(plain, 1).sum()

    net = conv().bfloat16()
    assert 0 < extra_elements(100) == extra_elements(300) < 6 * 64 * 64


def test_a_function_that_works_in_place_leaves_its_neighbours_context():
    net, x = conv(), torch.randn(1, 2, 20, 20)
    assert_close(chunked_apply(lambda t: net(t.mul_(2)), x, dim=(2, 3), overlap=1, chunk_size=8), net(x * 2))


def test_out_may_be_a_file_or_without_overlap_the_input(tmp_path, capsys):
    net, x = conv(), torch.randn(1, 2, 20, 30)
    out = torch.from_numpy(np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, tuple(x.shape)))
    assert chunked_apply(net, x, dim=(2, 3), overlap=1, chunk_size=8, out=out, progress=True, device="cpu") is out
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), net(x))
    assert "600/600" in capsys.readouterr().err
    expected = x + 1
    assert_close(chunked_apply(lambda t: t + 1, x, dim=(2, 3), chunk_size=8, out=x), expected)


def test_tiles_fit_max_memory():
    shapes, x = [], torch.randn(1, 1, 300, 400)
    wide = noting(lambda t: t.repeat(1, 256, 1, 1)[:, :1] + 1, shapes)  # 1 KiB a pixel
    assert_close(chunked_apply(wide, x, dim=(2, 3), overlap=4, max_memory="16MiB"), x + 1)
    assert 2 << 20 < np.prod(shapes, 1).max() << 10 < 8 << 20
    with pytest.raises(ValueError, match=r"smallest tile, 81 x 81 with its overlap, takes 6\.\d MiB"):
        chunked_apply(wide, x, dim=(2, 3), overlap=40, max_memory="4MiB")


@pytest.mark.parametrize("options", [{"chunk_size": 100}, {"chunk_size": 64}, {}])
def test_a_tile_that_does_not_fit_is_halved(caplog, options):
    net, x = nn.Sequential(conv(stride=2), conv()), torch.randn(1, 2, 99, 100)

    def fn(tile, room=900):
        return torch.empty(1 << 58) if tile[0, 0].numel() > room else net(tile)

    assert_close(chunked_apply(fn, x, dim=(2, 3), overlap=3, **options), net(x))
    assert "out of memory on a tile of" in caplog.text or not options  # A trial tile may have failed instead.
    with pytest.raises(torch.cuda.OutOfMemoryError, match="even on"):
        chunked_apply(fn, x, dim=(2, 3), overlap=3, kwargs={"room": 70}, **options)


X = torch.ones(1, 2, 40, 40)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (nn.Conv2d(2, 2, 3), {}, ValueError, "give the convolutions padding"),
        (nn.AdaptiveAvgPool2d(1), {}, ValueError, "does not follow the tile's"),
        (lambda x: x.sum(1), {}, ValueError, r"dim=\(-2, -1\)"),
        (torch.neg, {"out": X}, ValueError, "later tiles still read"),
        (torch.neg, {"out": X[:, :1].clone()}, ValueError, "the output needs"),
        (torch.neg, {"grad": True}, ValueError, "cannot be used with tiles"),
        (torch.neg, {"overlap": -1}, ValueError, "overlap is -1"),
        (torch.neg, {"overlap": 0.25}, TypeError, "whole number of elements"),
        (torch.neg, {"chunk_size": (8, 8, 8)}, ValueError, "for each of dim"),
        (torch.neg, {"dim": (3, -1)}, ValueError, "twice"),
        (torch.neg, {"dim": (3, 4)}, ValueError, "no dim 4"),
    ],
)
def test_what_cannot_be_tiled_is_refused(fn, options, error, message):
    with pytest.raises(error, match=message):
        chunked_apply(fn, X, **{"dim": (2, 3), "overlap": 2, "chunk_size": 16, **options})


def causal(size, dilation):
    return nn.Sequential(nn.ConstantPad1d(((size - 1) * dilation, 0), 0), nn.Conv1d(2, 2, size, dilation=dilation))


def then(net, last):
    return lambda x: last(net(x))


IMAGE, WAVE = (1, 2, 84, 112), (1, 2, 3000)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (UNet, IMAGE),
        (lambda: then(UNet(), lambda y: y.argmax(1, keepdim=True)), IMAGE),
        (lambda: then(UNet(), lambda y: y > 0), IMAGE),
        (lambda: nn.Conv2d(2, 2, 3, padding=30, dilation=30), IMAGE),
        (lambda: nn.Conv2d(2, 2, (1, 9), padding=(0, 4)), IMAGE),
        (lambda: nn.Sequential(conv(stride=2), nn.Upsample(scale_factor=2, mode="bicubic")), IMAGE),
        (lambda: then(torch.nan_to_num, conv()), IMAGE),
        (lambda: lambda x: F.max_pool2d((x > 2.5).float(), 7, 1, 3), IMAGE),
        (lambda: lambda x: x.unflatten(2, (-1, 7)).softmax(3).flatten(2, 3), IMAGE),
        (lambda: nn.Sequential(*(causal(2, 2**layer) for layer in range(8))), WAVE),
        (lambda: lambda x: x + F.pad(x, (900, 0))[..., :-900], WAVE),
    ],
)
def test_the_overlap_is_measured(make, shape):
    fn, x = make(), torch.randn(shape)
    dims = tuple(range(2, len(shape)))
    assert_close(chunked_apply(fn, x, dim=dims, chunk_size=28 if shape == IMAGE else 500), fn(x))


def test_the_overlap_that_a_refusal_advises_is_enough_and_one_less_is_not():
    net, x = causal(9, 1), torch.randn(WAVE)
    with pytest.raises(ValueError, match="at least overlap=8"):
        chunked_apply(net, x, dim=(2,), overlap=7, chunk_size=500)
    assert_close(chunked_apply(net, x, dim=(2,), overlap=8, chunk_size=500), net(x))


def test_a_flat_background_does_not_hide_the_reach():
    net, x = UNet(), torch.zeros(IMAGE).index_fill(3, torch.tensor([55]), 5)
    assert_close(chunked_apply(net, x, dim=(2, 3), chunk_size=28), net(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_the_overlap_is_measured_for_whole_numbers_too(dtype):
    net, x = then(lambda x: x.float(), UNet()), torch.randint(2, IMAGE).to(dtype)
    assert_close(chunked_apply(net, x, dim=(2, 3), chunk_size=28), net(x))
