"""Peak memory and CPU time of the chunk helpers beside the usual ways. Linux only.

    python benchmarks/chunking.py [--rows 2000000] [--repeats 3] [--only REGEX] [--one-process]

Each run is a fresh one-thread process, and the variants take turns. The peak is resident memory above what
the process had once its inputs were made. Unsplit and split-and-cat training need up to 6 GiB at the default size.
Times of separate processes vary by tens of percent with the heap's layout and the machine's load; to compare
them closely, use --one-process with few rows and many repeats.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from leakcb import chunked_apply, chunked_backward, iter_rows

CHUNK = 16_384
MIB = 1 << 20


@torch.no_grad()
def split_and_cat(model, x):
    return torch.cat([model(chunk) for chunk in x.split(CHUNK)])


@torch.no_grad()
def preallocated_loop(model, x):
    out = torch.empty_like(x)
    for start in range(0, len(x), CHUNK):
        out[start : start + CHUNK] = model(x[start : start + CHUNK])
    return out


@torch.no_grad()
def named_result_loop(model, x):
    """Keeps each result through the next chunk, which often stops glibc from shrinking its heap in between."""
    out = torch.empty_like(x)
    for start in range(0, len(x), CHUNK):
        result = model(x[start : start + CHUNK])
        out[start : start + CHUNK] = result
    return out


@torch.no_grad()
def vmap(model, x):
    return torch.vmap(model, chunk_size=CHUNK)(x)


@torch.no_grad()
def in_place_loop(model, x):
    for chunk in x.split(CHUNK):
        chunk.copy_(model(chunk))


def loss(model, x):
    return model(x).square().mean()


def backward_loop(model, x):
    for chunk in x.split(CHUNK):
        (loss(model, chunk) * len(chunk) / len(x)).backward()


def count(rows):
    return sum(1 for _ in rows)


# The first variant of each job is the one that the others' times are divided by.
VARIANTS = {
    "inference/preallocated loop": preallocated_loop,
    "inference/preallocated loop, named result": named_result_loop,
    "inference/split and cat": split_and_cat,
    "inference/vmap": vmap,
    "inference/chunked_apply": lambda model, x: chunked_apply(model, x, chunk_size=CHUNK),
    "inference/chunked_apply, no size": lambda model, x: chunked_apply(model, x),
    "in place/loop": in_place_loop,
    "in place/chunked_apply": lambda model, x: chunked_apply(model, x, chunk_size=CHUNK, out=x),
    "in place/chunked_apply, max_memory=32MiB": lambda model, x: chunked_apply(model, x, max_memory="32MiB", out=x),
    "training/backward loop": backward_loop,
    "training/unsplit": lambda model, x: loss(model, x).backward(),
    "training/split and cat": lambda model, x: torch.cat([model(c) for c in x.split(CHUNK)]).square().mean().backward(),
    "training/chunked_apply, grad=True": lambda model, x: (
        chunked_apply(lambda c: model(c).square().mean(1), x, chunk_size=CHUNK, grad=True).mean().backward()
    ),
    "training/chunked_backward": lambda model, x: chunked_backward(lambda c: loss(model, c), x, chunk_size=CHUNK),
    "training/chunked_backward, max_memory=128MiB": lambda model, x: chunked_backward(
        lambda c: loss(model, c), x, max_memory="128MiB"
    ),
    "iteration/for item in tensor": lambda _, x: count(x),
    "iteration/iter_rows": lambda _, x: count(iter_rows(x)),
}


def status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, rows):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
    x = torch.randn(rows * 3 // 2) if name.startswith("iteration") else torch.randn(rows, 64)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, started = status_mib("VmRSS"), time.process_time()
    VARIANTS[name](model, x)
    return {"cpu_s": time.process_time() - started, "peak_mib": status_mib("VmHWM") - baseline}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000, help="iteration takes 1.5 times as many floats")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the variants whose names match this")
    parser.add_argument("--one-process", action="store_true", help="for times only: the peaks then mean little")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.child, args.rows)))
        return
    runs = {name: [] for name in VARIANTS if re.search(args.only, name)}
    for _ in range(args.repeats):
        for name, results in runs.items():
            command = [sys.executable, __file__, "--child", name, "--rows", str(args.rows)]
            results.append(
                measure(name, args.rows) if args.one_process else json.loads(subprocess.check_output(command))
            )
    print(f"torch {torch.__version__}, {args.rows:,} rows, output {args.rows * 64 * 4 / MIB:,.0f} MiB")
    print(f"{'variant':46}{'peak MiB':>16}{'CPU s':>8}{'ratio':>8}")
    references = {}
    for name, results in runs.items():
        peaks, times = [run["peak_mib"] for run in results], [run["cpu_s"] for run in results]
        reference = references.setdefault(name.split("/")[0], times)
        ratio = statistics.median(mine / theirs for mine, theirs in zip(times, reference, strict=True))
        print(f"{name:46}{f'{min(peaks):,.0f}-{max(peaks):,.0f}':>16}{statistics.median(times):8.2f}{ratio:8.2f}")


if __name__ == "__main__":
    main()
