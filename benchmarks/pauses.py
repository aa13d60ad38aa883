"""The longest pause and the extra memory of a diagnosis on a very large heap, or in tangled code.

python benchmarks/pauses.py objects    # ten million Python objects
python benchmarks/pauses.py tensors    # a million tensors
python benchmarks/pauses.py code       # programs that are costly to read
"""

from __future__ import annotations

import gc
import logging
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from leakcb import LeakMonitor, census, why_alive


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def tangled_code() -> None:
    programs = runpy.run_path(str(Path(__file__).parent.parent / "tests/tangled_code.py"))
    for program in programs["ALL"]:
        pauses = []
        with tempfile.TemporaryDirectory() as folder, LeakMonitor(log_dir=folder) as monitor:
            runner = programs["load"](program, Path(folder))
            for _ in range(300):
                runner.step()
                pauses.append(cpu_seconds(monitor.step))
        found = [(finding.status, finding.holder) for finding in monitor.findings]
        print(f"{program.__name__:18} {max(pauses):.2f} s at most, {sum(pauses):.2f} s in all, to find {found}")


def main(kind: str = "objects") -> None:
    logging.getLogger("leakcb").setLevel(logging.ERROR)
    if kind == "code":
        return tangled_code()
    gc.disable()
    heap = [[] for _ in range(10_000_000)] if kind == "objects" else [torch.empty(4) for _ in range(1_000_000)]
    gc.collect()
    before = peak_mib()
    print(f"census     {cpu_seconds(census):.2f} s")
    print(f"why_alive  {cpu_seconds(lambda: why_alive(heap[765_432])):.2f} s")
    # Garbage has no holder, so it sets off every search there is.
    pauses = []
    with tempfile.TemporaryDirectory() as folder, LeakMonitor(log_dir=folder) as monitor:
        while not monitor.findings and len(pauses) < 2000:
            cycle: list[object] = [torch.ones(16_384)]
            cycle.append(cycle)
            pauses.append(cpu_seconds(monitor.step))
    causes = [finding.cause for finding in monitor.findings]
    print(
        f"a run      {max(pauses):.2f} s at most, {sum(pauses):.2f} s in all, to find {causes} in {len(pauses)} steps"
    )
    print(f"extra peak {peak_mib() - before - len(pauses) / 16:.0f} MiB")
    assert causes == ["reference_cycle"], "short pauses count only if the search succeeds"


if __name__ == "__main__":
    main(*sys.argv[1:])
