"""Peak memory and CPU time of the chunk helpers beside the usual ways. Linux only.

    python benchmarks/chunking.py [--rows 2000000] [--repeats 3] [--only REGEX] [--one-process | --fork]

Each run is a fresh one-thread process, and the variants take turns. The peak is resident memory above what
the process had once its inputs were made. Unsplit and split-and-cat training need up to 6 GiB at the default size.
Times of separate processes vary by tens of percent with the heap's layout and the machine's load; to compare
them closely, use --one-process with few rows and many repeats. --fork imports torch once, and gives each run a
forked process and a small warm-up. MONAI's sliding window is among the tiles' variants if it is installed.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from leakcb import chunked_apply, chunked_backward, iter_rows

CHUNK = 16_384
MIB = 1 << 20
TILE, OVERLAP, PIXELS_PER_ROW = 256, 2, 8
BATCH = 1024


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


@torch.no_grad()
def tile_loop(model, x):
    out = torch.empty_like(x)
    for top in range(0, x.size(2), TILE):
        for left in range(0, x.size(3), TILE):
            above, beside = min(top, OVERLAP), min(left, OVERLAP)
            result = model(x[..., top - above : top + TILE + OVERLAP, left - beside : left + TILE + OVERLAP])
            out[..., top : top + TILE, left : left + TILE] = result[..., above : above + TILE, beside : beside + TILE]
    return out


@torch.no_grad()
def sliding_window(model, x):
    """Windows of the same size and spacing. MONAI averages where they overlap, so its seams are not exact."""
    from monai.inferers import sliding_window_inference

    window = TILE + 2 * OVERLAP
    return sliding_window_inference(x, (window, window), 1, model, overlap=2 * OVERLAP / window)


def tiled(**options):
    return lambda model, x: chunked_apply(model, x, dim=(2, 3), **{"overlap": OVERLAP, **options})


class Stream(IterableDataset):
    """Rows whose number the loader does not know."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter_rows(self.rows)


@torch.no_grad()
def loader_loop(model, x):
    out, start = torch.empty_like(x), 0
    for batch in DataLoader(x, BATCH):
        out[start : start + len(batch)] = model(batch)
        start += len(batch)
    return out


@torch.no_grad()
def loader_and_cat(model, x):
    return torch.cat([model(batch) for batch in DataLoader(x, BATCH)])


def count(rows):
    return sum(1 for _ in rows)


# The first variant of each job is the one that the others' times are divided by.
VARIANTS = {
    "inference/preallocated loop": preallocated_loop,
    "inference/preallocated loop, named result": named_result_loop,
    "inference/split and cat": split_and_cat,
    "inference/vmap": vmap,
    "inference/chunked_apply": lambda model, x: chunked_apply(model, x, chunk_size=CHUNK),
    "inference/chunked_apply, unchecked": lambda model, x: chunked_apply(model, x, chunk_size=CHUNK, verify=False),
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
    "training/chunked_backward, unchecked": lambda model, x: chunked_backward(
        lambda c: loss(model, c), x, chunk_size=CHUNK, verify=False
    ),
    "training/chunked_backward, max_memory=128MiB": lambda model, x: chunked_backward(
        lambda c: loss(model, c), x, max_memory="128MiB"
    ),
    "tiles/loop": tile_loop,
    **({"tiles/MONAI sliding window": sliding_window} if importlib.util.find_spec("monai") else {}),
    "tiles/chunked_apply": tiled(chunk_size=TILE),
    "tiles/chunked_apply, unchecked": tiled(chunk_size=TILE, verify=False),
    "tiles/chunked_apply, overlap measured": tiled(chunk_size=TILE, overlap=None),
    "tiles/chunked_apply, max_memory=32MiB": tiled(max_memory="32MiB"),
    "data set/loop": loader_loop,
    "data set/list and cat": loader_and_cat,
    "data set/chunked_apply": lambda model, x: chunked_apply(model, DataLoader(x, BATCH)),
    "data set/chunked_apply, unknown length": lambda model, x: chunked_apply(model, DataLoader(Stream(x), BATCH)),
    "iteration/for item in tensor": lambda _, x: count(x),
    "iteration/iter_rows": lambda _, x: count(iter_rows(x)),
}


def status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def model_and_input(name, rows):
    if name.startswith("tiles"):
        side = math.isqrt(rows * PIXELS_PER_ROW)
        model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
        return model, torch.rand(1, 3, side, side)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
    return model, torch.randn(rows * 3 // 2) if name.startswith("iteration") else torch.randn(rows, 64)


def measure_in_fork(name, rows):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(measure, (name, 2048))  # pages in the kernels' code
        return pool.apply(measure, (name, rows))


def measure(name, rows):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = model_and_input(name, rows)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, started = status_mib("VmRSS"), time.process_time()
    VARIANTS[name](model, x)
    return {"cpu_s": time.process_time() - started, "peak_mib": status_mib("VmHWM") - baseline, "mib": x.nbytes / MIB}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000, help="iteration: 1.5 floats a row; tiles: 8 pixels")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the variants whose names match this")
    parser.add_argument("--one-process", action="store_true", help="for times only: the peaks then mean little")
    parser.add_argument("--fork", action="store_true", help="fork each run's process, which is quicker")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if "MONAI" in (args.child or ""):
        importlib.import_module("monai.inferers")
    if args.child:
        print(json.dumps(measure(args.child, args.rows)))
        return
    runs = {name: [] for name in VARIANTS if re.search(args.only, name)}
    if any("MONAI" in name for name in runs):
        importlib.import_module("monai.inferers")
    here = measure if args.one_process else measure_in_fork if args.fork else None
    for _ in range(args.repeats):
        for name, results in runs.items():
            command = [sys.executable, __file__, "--child", name, "--rows", str(args.rows)]
            results.append(here(name, args.rows) if here else json.loads(subprocess.check_output(command)))
    print(f"torch {torch.__version__}, {args.rows:,} rows; each output is as large as its input")
    print(f"{'variant':46}{'peak MiB':>16}{'CPU s':>8}{'ratio':>8}{'input MiB':>11}")
    references = {}
    for name, results in runs.items():
        peaks, times = [run["peak_mib"] for run in results], [run["cpu_s"] for run in results]
        reference = references.setdefault(name.split("/")[0], times)
        ratio = statistics.median(mine / theirs for mine, theirs in zip(times, reference, strict=True))
        span = f"{min(peaks):,.0f}-{max(peaks):,.0f}"
        print(f"{name:46}{span:>16}{statistics.median(times):8.2f}{ratio:8.2f}{results[0]['mib']:11,.0f}")


if __name__ == "__main__":
    main()
