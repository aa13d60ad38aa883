"""The accuracy and cost of `peak(fn)`, beside torch's `MemTracker`, on one training step of three models.

    python benchmarks/step_peak.py [--device cuda]

The truth is the allocator's own peak on CUDA. On CPU it is the step's tensors before the call, plus the rise in the
bytes that glibc has handed out, which another thread samples. Costs are ratios of CPU time to that of the bare step.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import threading
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

from leakcb import peak

MIB = 1 << 20
REPEATS = 3
MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "transformer": lambda: (
        nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))),
        torch.randn(16, 128, 128),
    ),
    "convolutions": lambda: (
        nn.Sequential(*(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()) for _ in range(6))),
        torch.randn(16, 16, 96, 96),
    ),
    "1,000 modules": lambda: (
        nn.Sequential(*(part for _ in range(500) for part in (nn.Linear(64, 64), nn.GELU()))),
        torch.randn(256, 64),
    ),
}


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def rise_on_host(step: Callable[[], None]) -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo

    def level() -> int:
        info = mallinfo2()
        return int(info.uordblks + info.hblkhd)

    def sample() -> None:
        while not done.wait(1e-4):
            highest[0] = max(highest[0], level())

    highest, done = [start := level()], threading.Event()
    thread = threading.Thread(target=sample)
    thread.start()
    step()
    done.set()
    thread.join()
    return highest[0] - start


def timed(work: Callable[[], object]) -> tuple[object, float]:
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return result, statistics.median(seconds)


def compare(name: str, device: str) -> None:
    def step() -> None:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def with_tracker() -> int:
        tracker = MemTracker()
        tracker.track_external(model, optimizer, inputs)
        with tracker:
            step()
        return int(tracker.get_tracker_snapshot("peak")[inputs.device]["Total"])

    model, inputs = (each.to(device) for each in MODELS[name]())
    optimizer = torch.optim.AdamW(model.parameters())
    step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        truth = torch.cuda.max_memory_allocated()
    else:
        truth = inputs.nbytes + 3 * sum(each.nbytes for each in model.parameters()) + rise_on_host(step)
    bare = timed(step)[1]
    cells = [name, f"{truth / MIB:.0f} MiB", f"{bare:.2f} s"]
    for tool in (lambda: peak(step).total_bytes, with_tracker):
        total, seconds = timed(tool)
        cells += [f"{total / truth - 1:+.1%}", f"{seconds / bare:.1f}x (+{seconds - bare:.2f} s)"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = "HOLLOW_CUDA" not in os.environ
    print("| Model | True peak | Step | `peak` error | `peak` cost | `MemTracker` error | `MemTracker` cost |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in MODELS:
        compare(name, device)


if __name__ == "__main__":
    main()
