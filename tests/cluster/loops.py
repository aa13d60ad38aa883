"""Small plain loops and what the tests read from them. As a script, it is one rank under torchrun."""

import contextlib
import hashlib
import json
import os
import resource
import time
from pathlib import Path

import torch
import torch.distributed as dist

from leakcb import LeakError, LeakMonitor

MIB = 1 << 20
MANY = 3000
"""Steps enough for any leak here to be found."""
STOP = {"on_pressure": ["checkpoint", "abort"], "on_oom_soon": [], "on_leak": [], "on_growing": []}
"""Stops as soon as `memory_limit` is reached, whatever the diagnosis."""


class Net(torch.nn.Module):
    def __init__(self, leaky=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.leaky, self.history = leaky, []

    def forward(self, x):
        output = self.layers(x)
        if self.leaky:
            self.history.append((output.expand(-1, 8192) + 1).exp().mean())
        return {"loss": output.square().mean()}


def batch(step):
    return torch.randn(4, 16, generator=torch.Generator().manual_seed(step))


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    model(batch(step))["loss"].backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def digest(model):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()


def trained(steps, after_step=lambda step: None, leaky=False):
    """The weights and the random state at the end."""
    model = Net(leaky)
    optimizer = sgd(model)
    for step in range(steps):
        train_step(model, optimizer, step)
        after_step(step)
    return [digest(model), torch.rand(1).item()]


def connect():
    dist.init_process_group("gloo")
    return dist.get_rank()


def used_bytes():
    _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE")


def records(folder, kind):
    """The entries of one type, in all the records under a folder."""
    lines = (line for path in sorted(Path(folder).rglob("record.jsonl")) for line in path.read_text().splitlines())
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def noting_leak_error(rank, step):
    """Leaves `stopped<rank>.json` behind and lets the error end the process, as it would a user's."""
    try:
        yield
    except LeakError as error:
        told = [[finding.rank, finding.holder] for finding in error.findings]
        Path(f"stopped{rank}.json").write_text(json.dumps({"step": step(), "findings": told}))
        raise


def stops(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("stopped*.json"))]


def main():
    from leakcb.cluster import channel as distributed

    distributed.BRIEF_SECONDS = 2.0
    rank = connect()
    net = Net(leaky=rank == 1)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer, done = sgd(model), 0

    def save():
        if rank == 0:
            time.sleep(3)  # longer than the others wait for a rank that is not saving
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "done": done}, "state.pt")

    monitor = LeakMonitor("abort", checkpoint=save)
    with noting_leak_error(rank, lambda: done):
        while done < MANY:
            train_step(model, optimizer, done)
            done += 1
            monitor.step()


if __name__ == "__main__":
    main()


def limit_address_space(headroom):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + headroom, resource.RLIM_INFINITY))
