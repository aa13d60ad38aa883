"""Two real ranks with different numbers of chunks. Run as a script, this file is one rank."""

import copy
import datetime
import json
import os
import sys
import weakref
from pathlib import Path

import forks
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from leakcb import chunked_apply, chunked_backward

TESTS = str(Path(__file__).parents[1])
STEPS = 3  # DDP rebuilds its buckets in the second


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        self.offset = nn.Parameter(torch.ones(()))
        self.register_buffer("scale", torch.ones(3))  # makes each forward a collective

    def forward(self, x):
        return self.layers(x * self.scale)[:, 0].square() + self.offset


def masked_mean(model, x, mask):
    return (model(x) * mask).sum() / mask.sum()


WAYS = {
    "module given": lambda ddp, x, mask: chunked_backward(
        lambda c, m, models: masked_mean(models[0], c, m), x, mask, [ddp], chunk_size=3, weight=count, module=ddp
    ),
    "module found": lambda ddp, x, mask: chunked_backward(lambda c, m: masked_mean(ddp, c, m), x, mask, weight=count),
    "module met": lambda ddp, x, mask: chunked_backward(
        lambda c, m, find: masked_mean(find(), c, m), x, mask, weakref.ref(ddp), chunk_size=3, weight=count
    ),
    "count found": lambda ddp, x, mask: chunked_backward(
        lambda c, m: (ddp(c) * m).sum() / m.sum(), x, mask, chunk_size=3
    ),
    "count from a pass": lambda ddp, x, mask: chunked_backward(
        lambda c, m: (ddp(c) * m).sum() / max(1, m.sum().item()), x, mask, chunk_size=3
    ),
    "recomputed": lambda ddp, x, mask: masked_mean(
        lambda c: chunked_apply(ddp, c, chunk_size=3, grad=True), x, mask
    ).backward(),
}


def count(x, mask, *_):
    return mask.sum()


def sharded_error(rank):
    """FSDP gathers weights in each call, and the ranks' data ask for different numbers of trial calls."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    reference, mesh = copy.deepcopy(net), init_device_mesh("cpu", (2,))
    for module in (net[0], net):
        fully_shard(module, mesh=mesh)
    for _ in range(STEPS):
        padded = torch.randint(4, (12,)).index_fill(0, torch.arange(3, 6), -100)
        batches = [(torch.randn(12, 4), padded), (torch.linspace(1, 2, 48).view(12, 4), torch.arange(12) // 3)]
        for x, y in batches:
            (F.cross_entropy(reference(x), y) / 2).backward()
        chunked_backward(lambda x, y: F.cross_entropy(net(x), y), *batches[rank], chunk_size=2)
    pairs = zip(net.parameters(), reference.parameters(), strict=True)
    return max(float((a.grad.full_tensor() - b.grad).abs().max()) for a, b in pairs)


def rank_main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=2, rank=rank)
    results = {}
    for name, way in WAYS.items():
        torch.manual_seed(0)
        net = Net()
        ddp, reference, reductions = DistributedDataParallel(net), copy.deepcopy(net), []
        ddp.register_comm_hook(reductions, lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket))
        # The first rank's last chunk has no weight, and the second rank has a single chunk.
        masks = [torch.tensor([1.0, 0, 1, 1, 1, 1, 0, 1, 1, 0, 0]), torch.ones(2)]
        for _ in range(STEPS):
            batches = [torch.randn(len(mask), 3) for mask in masks]
            for x, mask in zip(batches, masks, strict=True):
                (masked_mean(reference, reference.layers[0](x), mask) / 2).backward()
            way(ddp, net.layers[0](batches[rank]), masks[rank])  # that layer is used on both sides of the split
        pairs = zip(net.parameters(), reference.parameters(), strict=True)
        results[name] = [max(float((a.grad - b.grad).abs().max()) for a, b in pairs), len(reductions)]
    assert sharded_error(rank) < 1e-5
    with pytest.raises(RuntimeError, match="other DDP ranks would not repeat it"):
        chunked_backward(lambda _: torch.empty(1 << 58), torch.ones(4), chunk_size=4, module=ddp)
    Path(f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # on torch 2.4, destroying a gloo group just after a Python comm hook has run can deadlock


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ranks_with_unequal_chunk_counts_get_the_unsplit_gradients_from_one_reduction(tmp_path):
    options = {"folder": tmp_path, "environment": {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": TESTS}}
    commands = {rank: [__file__, rank, tmp_path / "store"] for rank in range(2)}
    ranks = [forks.Process(forks.DYNAMO, commands[n], output=tmp_path / f"{n}.out", **options) for n in commands]
    try:
        for rank in ranks:
            assert rank.wait() == 0, rank.output
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results == {name: [pytest.approx(0, abs=1e-5), STEPS] for name in WAYS}


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), sys.argv[2])
