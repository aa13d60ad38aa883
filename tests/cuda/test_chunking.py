"""Every chunk helper, with work that does not fit the device at once."""

import pytest
import torch
import torch.nn.functional as F
from device import GIB, MIB, allow, block, leave_free
from results import output
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from leakcb import chunked_apply, chunked_backward, iter_rows, release

ASYNC = pytest.mark.allocator("backend:cudaMallocAsync")
BOUNDS = pytest.mark.parametrize(
    "bound",
    [
        pytest.param(leave_free, id="another_process"),
        pytest.param(allow, id="fraction"),
        pytest.param(leave_free, id="cudaMallocAsync", marks=ASYNC),
    ],
)
ALLOCATORS = pytest.mark.parametrize("backend", ["native", pytest.param("cudaMallocAsync", marks=ASYNC)])


class Wide:
    """A function that needs 1 MiB for each row, and notes the size of each chunk that it finished."""

    def __init__(self):
        self.sizes = []

    def __call__(self, x):
        result = x[:, None].repeat(1, MIB // 4)[:, 0] + 1
        self.sizes.append(len(x))
        return result


def vocabulary_head(rows):
    """The last layer of a language model, whose logits take 125 KiB a row."""
    labels = torch.zeros(rows, dtype=torch.long, device="cuda")
    return nn.Linear(256, 32000, device="cuda"), torch.randn(rows, 256, device="cuda"), labels


@BOUNDS
def test_apply_picks_chunks_that_fit(bound):
    bound(2)
    wide = Wide()
    result = chunked_apply(wide, torch.ones(8000, device="cuda"))
    assert (result.shape, result.device.type) == ((8000,), "cuda")
    assert 8000 < sum(wide.sizes) < 8100
    assert max(wide.sizes) > 200
    assert "out of memory" not in output()


@BOUNDS
def test_apply_halves_a_chunk_that_does_not_fit(bound):
    bound(1.5)
    wide = Wide()
    chunked_apply(wide, torch.ones(4096, device="cuda"), chunk_size=4096)
    assert wide.sizes[-4:] == [1024] * 4
    assert "out of memory" in output()


@ALLOCATORS
def test_apply_keeps_to_max_memory_and_leaves_the_peak(backend):
    assert torch.cuda.get_allocator_backend() == backend
    wide = Wide()
    chunked_apply(wide, torch.ones(8000, device="cuda"), max_memory="256MiB")
    assert 32 * MIB < torch.cuda.max_memory_allocated() < 260 * MIB

    # An earlier, higher peak must neither be reset nor be taken for a chunk's.
    block(2048)
    peak, wide = torch.cuda.max_memory_allocated(), Wide()
    chunked_apply(wide, torch.ones(8000, device="cuda"), max_memory="256MiB")
    assert 32 < max(wide.sizes) <= 256
    assert torch.cuda.max_memory_allocated() == peak


def test_apply_does_not_count_a_cuda_graphs_pool_as_free():
    leave_free(8)
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(7 * 1024)
        counter += 1
    wide = Wide()
    chunked_apply(wide, torch.ones(8000, device="cuda"))
    assert 8000 < sum(wide.sizes) < 8100
    assert "out of memory" not in output()


def test_apply_says_so_when_one_row_does_not_fit():
    allow(1)
    with pytest.raises(torch.OutOfMemoryError, match="row"):
        chunked_apply(lambda x: x + block(2048)[0], torch.ones(4, device="cuda"))


def test_apply_moves_chunks_from_the_host_and_gathers_the_output_there():
    model, x = nn.Sequential(nn.Linear(8, 32768), nn.ReLU(), nn.Linear(32768, 8)).cuda(), torch.randn(50_000, 8)
    allow(1)
    result = chunked_apply(model, x, device="cuda")
    assert (result.shape, result.device.type) == (x.shape, "cpu")
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@pytest.mark.two_devices
def test_apply_sizes_chunks_for_the_device_that_they_are_on():
    with torch.cuda.device(1):
        leave_free(1)
    wide = Wide()
    assert chunked_apply(wide, torch.ones(8000, device="cuda:1")).device.index == 1
    assert max(wide.sizes) > 100
    assert "out of memory" not in output()


@BOUNDS
def test_backward_picks_chunks_that_fit(bound):
    head, features, labels = vocabulary_head(100_000)
    bound(3)
    loss = chunked_backward(lambda x, y: F.cross_entropy(head(x), y), features, labels)
    assert (loss.shape, loss.requires_grad, head.weight.grad.device.type) == ((), False, "cuda")
    assert "out of memory" not in output()


@ALLOCATORS
def test_backward_keeps_to_max_memory(backend):
    assert torch.cuda.get_allocator_backend() == backend
    head, features, labels = vocabulary_head(20_000)
    # A first step makes the gradients and the workspaces, which no chunk size can avoid.
    F.cross_entropy(head(features[:2]), labels[:2]).backward()
    before = torch.cuda.memory_allocated()
    chunked_backward(lambda x, y: F.cross_entropy(head(x), y), features, labels, max_memory="512MiB")
    assert 64 * MIB < torch.cuda.max_memory_allocated() - before <= 512 * MIB


@BOUNDS
def test_a_differentiable_result_fits_through_its_backward(bound):
    head, features, labels = vocabulary_head(50_000)
    bound(3)
    losses = chunked_apply(lambda x, y: F.cross_entropy(head(x), y, reduction="none"), features, labels, grad=True)
    assert torch.cuda.memory_allocated() < GIB / 4
    losses.mean().backward()
    assert head.weight.grad.shape == head.weight.shape


def wide_tile(windows):
    """A function that needs 16 KiB for each pixel, and notes the sides of each tile that it finished."""

    def fn(tile):
        result = tile.repeat(1, 4096, 1, 1)[:, :1] + 1
        windows.append(tuple(tile.shape[2:]))
        return result

    return fn


@BOUNDS
def test_tiles_are_sized_to_fit(bound):
    bound(2)
    windows, image = [], torch.ones(1, 1, 1000, 1500, device="cuda")
    result = chunked_apply(wide_tile(windows), image, dim=(2, 3), overlap=8)
    assert (result.shape, result.device.type) == (image.shape, "cuda")
    assert max(height * width for height, width in windows) > 100 * 100
    assert "out of memory" not in output()


@BOUNDS
def test_a_tile_that_does_not_fit_is_halved(bound):
    bound(1.5)
    windows, image = [], torch.ones(1, 1, 1024, 1024, device="cuda")
    chunked_apply(wide_tile(windows), image, dim=(2, 3), overlap=8, chunk_size=512)
    assert max(windows) == (272, 272)
    assert "out of memory on a tile" in output()


def test_tiles_of_a_volume_on_the_host_keep_to_max_memory():
    model = nn.Sequential(nn.Conv3d(1, 32, 3, 2, 1), nn.ReLU(), nn.Conv3d(32, 2, 3, padding=1)).cuda()
    model(torch.ones(1, 1, 4, 4, 4, device="cuda"))  # This makes the workspaces, which no tile size can avoid.
    before, volume = torch.cuda.memory_allocated(), torch.ones(1, 1, 150, 201, 200)
    result = chunked_apply(model, volume, dim=(2, 3, 4), overlap=4, device="cuda", max_memory="256MiB")
    assert (result.shape, result.device.type) == ((1, 2, 75, 101, 100), "cpu")
    assert 16 * MIB < torch.cuda.max_memory_allocated() - before <= 256 * MIB


@BOUNDS
def test_a_loaders_batch_that_does_not_fit_is_halved(bound):
    bound(1.5)
    wide = Wide()
    result = chunked_apply(wide, DataLoader(torch.ones(4500), batch_size=2048), device="cuda")
    assert (result.shape, result.device.type, wide.sizes[-5:]) == ((4500,), "cpu", [1024] * 4 + [404])
    assert "out of memory" in output()


@ALLOCATORS
def test_a_loaders_batches_keep_to_max_memory(backend):
    assert torch.cuda.get_allocator_backend() == backend
    wide = Wide()
    chunked_apply(wide, DataLoader(torch.ones(4500), batch_size=2048), device="cuda", max_memory="256MiB")
    assert 32 * MIB < torch.cuda.max_memory_allocated() <= 256 * MIB


def test_out_is_compared_by_device_address():
    x = torch.ones(64, 8, device="cuda")
    chunked_apply(torch.neg, x[:, :4], out=x[:, 4:], chunk_size=8)
    with pytest.raises(ValueError, match="overlaps other rows"):
        chunked_apply(torch.neg, x[:-1, 4:], out=x[1:, 3:7], chunk_size=8)


def test_iter_rows_takes_no_device_memory():
    table = block(64).view(2048, -1)
    addresses = [row.data_ptr() for row in iter_rows(table)]
    assert addresses == list(range(table.data_ptr(), table.data_ptr() + table.nbytes, table.stride(0)))
    assert torch.cuda.max_memory_allocated() == table.nbytes


@ALLOCATORS
def test_release_gives_memory_back_unless_a_view_has_it(backend):
    assert torch.cuda.get_allocator_backend() == backend
    tensor = block(4)
    view = tensor[:1]
    with pytest.raises(RuntimeError, match="view"):
        release(tensor)
    del view
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    assert release(tensor) == 4 * MIB
    torch.cuda.synchronize()
    assert before - torch.cuda.memory_allocated() == 4 * MIB


@pytest.mark.real_gpu
@pytest.mark.parametrize("chunk_size", [4096, None])
def test_apply_gives_the_unsplit_result(chunk_size):
    allow(1.5)
    x = torch.arange(4096.0, device="cuda")
    assert_close(chunked_apply(Wide(), x, chunk_size=chunk_size), x + 1)
    model, x = nn.Linear(8, 8).cuda(), torch.randn(1000, 8)
    assert_close(chunked_apply(model, x, device="cuda"), model(x.cuda()).cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.real_gpu
def test_backward_gives_the_unsplit_gradients():
    head, features, labels = vocabulary_head(2000)
    whole = F.cross_entropy(head(features), labels)
    (expected,) = torch.autograd.grad(whole, head.weight)
    loss = chunked_backward(lambda x, y: F.cross_entropy(head(x), y), features, labels, max_memory="256MiB")
    assert_close((loss, head.weight.grad), (whole.detach(), expected), atol=1e-4, rtol=1e-4)


@pytest.mark.real_gpu
def test_recomputation_draws_the_same_dropout_masks():
    x = torch.ones(50, 8, requires_grad=True)
    result = chunked_apply(nn.Dropout(), x, chunk_size=7, grad=True, device="cuda")
    result.sum().backward()
    assert 0 < result.count_nonzero() < 400
    assert_close(x.grad, result)
