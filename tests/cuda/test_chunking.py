"""Every chunk helper, with work that does not fit the device at once."""

import pytest
import torch
import torch.nn.functional as F
from device import GIB, MIB, allow, block, leave_free
from results import output
from torch import nn
from torch.testing import assert_close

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
    assert (result.shape, result.device.type, sum(wide.sizes)) == ((8000,), "cuda", 8000)
    assert max(wide.sizes) > 200
    assert "out of memory" not in output()


@BOUNDS
def test_apply_halves_a_chunk_that_does_not_fit(bound):
    bound(1.5)
    wide = Wide()
    chunked_apply(wide, torch.ones(4096, device="cuda"), chunk_size=4096)
    assert wide.sizes == [1024] * 4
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
    assert sum(wide.sizes) == 8000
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
