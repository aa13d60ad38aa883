"""What leakcb and four other tools add to a step of about a millisecond. Linux only; takes about five minutes.

    python benchmarks/peers.py [--peers DIR] [--repeats 2] [--stretch 1] [--only TEXT]

The other tools are installed into a scratch folder. docs/comparison.md explains the method and the columns.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import json
import logging
import multiprocessing
import os
import random
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning
import psutil
import torch
import torch._dynamo  # optimizers import it on first use, which takes seconds in every run
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

# Installed without dependencies, so as to bring no second torch; the second line is what the parts used here then lack.
PEERS = ["traceml-ai==0.5.0", "stormlog==0.4.3", "memray==1.21.0"]
PEERS += ["msgspec", "nvidia-ml-py", "rich"]
# Most blocks have the tool on, since work that goes by the clock is charged to those blocks alone.
ROUND = (True, True, True, False)
GROUP_STEPS = 200
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

Step = Callable[[], None]


@dataclass
class Tool:
    step: Step
    switch: Callable[[bool], object] = lambda on: None
    callbacks: list[Any] = field(default_factory=list)
    server: psutil.Process | None = None
    traced_steps: int = 0


@dataclass(frozen=True)
class Case:
    name: str
    attach: Callable[[Model], contextlib.AbstractContextManager[Tool]]
    seconds: float
    warm_up_seconds: float = 0.5
    block_steps: int = 5


@dataclass
class Window:
    """CPU seconds per step."""

    bare: list[float] = field(default_factory=list)
    added: list[float] = field(default_factory=list)
    threads: float = 0
    server: float = 0
    steps: int = 0
    core_share: float = 0

    @property
    def total(self) -> float:
        return statistics.fmean(self.added) + self.threads + self.server


class Model(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.inputs = torch.randn(64, 128)
        self.sgd = torch.optim.SGD(self.parameters(), lr=1e-6)

    def training_step(self, _: object) -> torch.Tensor:
        return self.net(self.inputs).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.sgd

    def plain_step(self) -> None:
        self.sgd.zero_grad()
        self.training_step(None).backward()
        self.sgd.step()


def scalars() -> list[str]:
    (events, *_) = sorted(Path().rglob("events.out.*"), key=lambda path: -path.stat().st_size)
    return EventAccumulator(str(events)).Reload().Tags()["scalars"]


@contextlib.contextmanager
def nothing(model: Model) -> Iterator[Tool]:
    yield Tool(model.plain_step)


@contextlib.contextmanager
def leak_monitor(model: Model) -> Iterator[Tool]:
    from leakcb import LeakMonitor

    def step() -> None:
        model.plain_step()
        monitor.step()

    with LeakMonitor() as monitor:
        tool = Tool(step)
        yield tool
    check_record(tool)


@contextlib.contextmanager
def leak_callback(model: Model) -> Iterator[Tool]:
    from leakcb import LeakCallback

    tool = Tool(model.plain_step, callbacks=[LeakCallback()])
    yield tool
    check_record(tool)


def check_record(tool: Tool) -> None:
    lines = [json.loads(line) for line in next(Path().rglob("record.jsonl")).read_text().splitlines()]
    late = [line for line in lines if line["type"] == "sample" and line["time"] > lines[-1]["time"] - 5]
    assert len(late) > 1 and late[-1]["step"] >= tool.traced_steps, "leakcb stopped sampling"
    assert any(tag.startswith("memory/") for tag in scalars()), "leakcb drew no curves"


@contextlib.contextmanager
def device_stats(model: Model) -> Iterator[Tool]:
    yield Tool(model.plain_step, callbacks=[DeviceStatsMonitor()])
    assert any(tag.startswith("DeviceStatsMonitor") for tag in scalars()), "DeviceStatsMonitor logged nothing"


@contextlib.contextmanager
def traceml_session(tool: Tool, **settings: Any) -> Iterator[Tool]:
    import traceml_ai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve", "--run-name=run"]
    command += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    tool.server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        address = {"aggregator_host": "127.0.0.1", "aggregator_port": port}
        traceml_ai.init(session_id="run", connect_timeout_sec=120, **address, **settings)
        yield tool
        assert traceml_ai.summary(), "TraceML gave no summary"
        database = next(path for path in Path().rglob("telemetry*") if not path.name.endswith(("-wal", "-shm")))
        (stored,) = sqlite3.connect(database).execute("SELECT COUNT(*) FROM step_time_samples").fetchone()
        # Its last two seconds may not have been sent yet.
        assert stored >= 0.75 * tool.traced_steps, f"TraceML stored {stored} of {tool.traced_steps} steps"
    finally:
        tool.server.kill()
        tool.server.wait()


def traceml_steps(model: Model) -> contextlib.AbstractContextManager[Tool]:
    from traceml_ai import trace_step
    from traceml_ai.instrumentation.hooks import optimizer_hooks as hooks

    def step() -> None:
        with trace_step(model):
            model.plain_step()

    def switch(on: bool) -> None:
        # These hooks time every step. Its other patches only pass calls through, outside `trace_step`.
        (hooks.ensure_optimizer_timing_installed if on else hooks.reset_optimizer_timing)()

    return traceml_session(Tool(step, switch), mode="auto")


def traceml_callback(model: Model) -> contextlib.AbstractContextManager[Tool]:
    from traceml_ai.integrations.lightning import TraceMLCallback

    tool = Tool(
        model.plain_step, lambda on: os.environ.update(TRACEML_DISABLED="0" if on else "1"), [TraceMLCallback()]
    )
    return traceml_session(tool, mode="selective", patch_dataloader=True, patch_h2d=True)  # as its Lightning `init()`


@contextlib.contextmanager
def stormlog_tracker(model: Model) -> Iterator[Tool]:
    from stormlog import CPUMemoryTracker

    tracker = CPUMemoryTracker()
    tracker.start_tracking()
    yield Tool(model.plain_step)
    tracker.stop_tracking()
    assert tracker.get_events(event_type="sample"), "stormlog took no samples"


@contextlib.contextmanager
def stormlog_profiler(model: Model) -> Iterator[Tool]:
    from stormlog import CPUMemoryProfiler

    profiler = CPUMemoryProfiler()
    tool = Tool(lambda: profiler.profile_function(model.plain_step))
    yield tool
    assert len(profiler.results) == tool.traced_steps, "stormlog missed steps"


@contextlib.contextmanager
def memray_tracker(model: Model) -> Iterator[Tool]:
    import memray

    def switch(on: bool) -> None:
        tracking.close()
        if on:
            tracking.enter_context(memray.Tracker(destination=capture))

    capture = memray.FileDestination("capture.bin", overwrite=True, compress_on_exit=False)
    with contextlib.ExitStack() as tracking:
        yield Tool(model.plain_step, switch)
    assert memray.FileReader("capture.bin").metadata.total_allocations > 1000, "memray saw no allocations"


# The time goes where the cost is nearest to the noise.
# memray's blocks are long, since each new capture describes every frame afresh.
CASES = [
    Case("Plain loop: no tool", nothing, seconds=8),
    Case("Plain loop: leakcb", leak_monitor, seconds=20, warm_up_seconds=10),
    Case("Plain loop: TraceML", traceml_steps, seconds=6, warm_up_seconds=3),
    Case("Plain loop: stormlog, background tracker", stormlog_tracker, seconds=4),
    Case("Plain loop: stormlog, each step profiled", stormlog_profiler, seconds=2),
    Case("Plain loop: memray", memray_tracker, seconds=6, block_steps=50),
    Case("Lightning: leakcb", leak_callback, seconds=14, warm_up_seconds=10),
    Case("Lightning: TraceML", traceml_callback, seconds=6, warm_up_seconds=3),
    Case("Lightning: DeviceStatsMonitor", device_stats, seconds=5),
]


def server_seconds(tool: Tool) -> float:
    return sum(tool.server.cpu_times()[:4]) if tool.server else 0


def interleave(tool: Tool, window: Window, seconds: float, block_steps: int) -> Iterator[bool]:
    """Yields once a step, saying whether the tool is on, and fills `window`."""

    def clocks() -> tuple[float, float, float, float]:
        return time.perf_counter(), time.thread_time(), time.process_time(), server_seconds(tool)

    begun, state = clocks(), None
    rounds = max(1, GROUP_STEPS // (len(ROUND) * block_steps))
    while time.perf_counter() < begun[0] + seconds:
        spent: dict[bool, list[float]] = {True: [], False: []}
        # Shuffled, since a fixed order falls in with whatever else is periodic.
        for on in [on for _ in range(rounds) for on in random.sample(ROUND, len(ROUND))]:
            if on != state:
                tool.switch(state := on)
            start = time.thread_time()
            for _ in range(block_steps):
                yield on
            spent[on].append((time.thread_time() - start) / block_steps)
        # Means, since a median would hide work that is rare and heavy.
        window.bare.append(statistics.fmean(spent[False]))
        window.added.append(statistics.fmean(spent[True]) - window.bare[-1])
        window.steps += len(spent[True]) * block_steps
    wall, main, process, server = (now - then for now, then in zip(clocks(), begun, strict=True))
    window.threads, window.server = max(0, process - main) / window.steps, server / window.steps
    window.core_share = main / wall
    tool.traced_steps += window.steps


def fit(model: Model, tool: Tool, steps: Iterator[bool]) -> None:
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    logger = TensorBoardLogger(".")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=logger, callbacks=tool.callbacks[:], **quiet)
    own_switch = tool.switch

    def switch(on: bool) -> None:
        trainer.callbacks = tool.callbacks if on else []  # so that Lightning's dispatch to it counts too
        own_switch(on)

    def batches() -> Iterator[bool]:
        """Lightning fetches ahead, and the tool must be on for the hooks that start and end a fit."""
        yield from (True, True)
        yield from steps
        switch(True)

    tool.switch = switch
    trainer.fit(model, batches())


def measure(case: Case, stretch: float, folder: str) -> tuple[Window, float]:
    """The steady state, and the CPU seconds that start-up took beyond it."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    in_lightning = case.name.startswith("Lightning")
    model = Model(width=128 if in_lightning else 256)
    for _ in range(50):
        model.plain_step()
    gc.collect()  # copies the pages shared with the parent now, not when a tool first touches them
    early, steady, start = Window(), Window(), time.process_time()
    with case.attach(model) as tool:
        attaching = time.process_time() - start + server_seconds(tool)

        def steps() -> Iterator[bool]:
            yield from interleave(tool, early, case.warm_up_seconds, case.block_steps)
            yield from interleave(tool, steady, case.seconds * stretch, case.block_steps)

        if in_lightning:
            fit(model, tool, steps())
        else:
            for on in steps():
                tool.step() if on else model.plain_step()
    return steady, attaching + (early.total - steady.total) * early.steps


def summarise(name: str, runs: list[tuple[Window, float]]) -> tuple[float, float]:
    """Prints a row, and returns the added time and its noise."""
    mean, windows = statistics.fmean, [window for window, _ in runs]
    total, groups = mean(each.total for each in windows), [added for each in windows for added in each.added]
    noise = max(2 * statistics.stdev(groups) / len(groups) ** 0.5, *(abs(each.total - total) for each in windows))
    bare = mean(mean(each.bare) for each in windows)
    threads, server = mean(each.threads for each in windows), mean(each.server for each in windows)
    print(
        f"| {name} | {bare * 1e6:,.0f} | {total * 1e6:,.0f} ± {noise * 1e6:.0f} | {threads * 1e6:.0f} "
        f"| {server * 1e6:.0f} | {mean(start_up for _, start_up in runs):.1f} |"
    )
    return total, noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, help="a folder to keep the other tools in; filled if it is missing")
    parser.add_argument("--repeats", type=int, default=2, help="fresh processes for each row")
    parser.add_argument("--stretch", type=float, default=1, help="measure this many times as long, for less noise")
    parser.add_argument("--only", default="", help="run only the rows whose names contain this")
    options = parser.parse_args()
    runs: dict[Case, list[tuple[Window, float]]] = {case: [] for case in CASES if options.only in case.name}
    if not runs:
        parser.error(f"no row has {options.only!r} in its name")
    torch.set_num_threads(1)
    # Whether glibc returns a step's memory to the kernel turns on the heap's layout, which any tool disturbs.
    for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, 32 << 20)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        peers = (options.peers or Path(folder, "peers")).absolute()
        if not peers.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(peers)]
            subprocess.run([*pip, *PEERS], check=True)
        sys.path.insert(0, str(peers))
        os.environ["PYTHONPATH"] = str(peers)
        for _ in range(options.repeats):
            for case in runs:
                # A process each, as the tools patch torch for good; forked, to import torch only once.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    runs[case].append(pool.submit(measure, case, options.stretch, folder).result())
                print(f"{case.name}: {runs[case][-1][0].total * 1e6:.0f} µs", file=sys.stderr)
    print("| Tool | Bare step, µs | Added, µs | in threads | in a server | Start-up, s |\n|---|--:|--:|--:|--:|--:|")
    added = {case.name: summarise(case.name, each) for case, each in runs.items()}
    share = statistics.fmean(window.core_share for each in runs.values() for window, _ in each)
    print(f"\nThe training thread had {share:.0%} of a core.")
    for loop in ("Plain loop", "Lightning"):
        if {f"{loop}: leakcb", f"{loop}: TraceML"} <= added.keys():
            (ours, our_noise), (theirs, their_noise) = added[f"{loop}: leakcb"], added[f"{loop}: TraceML"]
            worst = (ours + our_noise) / (theirs - their_noise)
            print(
                f"{loop}: leakcb adds {ours / theirs:.1%} of what TraceML adds; {worst:.1%} with all noise against it."
            )


if __name__ == "__main__":
    main()
