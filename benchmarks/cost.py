"""What leakcb adds to a step in the steady state, and whether its own memory stays flat.

    python benchmarks/cost.py [--seconds 30] [--only plain leak lightning memory cuda]

Ten microseconds are lost in the noise of two whole runs, so this adds up the CPU time spent inside the calls
themselves, cold caches included, and that of all other threads. The first third of each run is left out. The run
with a leak is fifteen times as long, since the diagnosis has its own allowance at first. It can take 6 GiB: each
tensor that it keeps may pin a gap in the heap.
"""

from __future__ import annotations

import argparse
import gc
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer import call
from torch import nn

from leakcb import LeakCallback, LeakMonitor
from leakcb.model.gauges import HOST
from leakcb.probes.malloc import read_heap


class Meter:
    """CPU time inside `timed` functions and on other threads, before and after the warm-up."""

    def __init__(self, seconds: float) -> None:
        self.inside = self.start_up = 0.0
        self.steps = 0
        self._begun, self._seconds = time.perf_counter(), seconds
        self._from: tuple[float, float, float] | None = None

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.inside += time.thread_time() - start

        return wrapper

    def goes_on(self) -> bool:
        self.steps += 1
        elapsed = time.perf_counter() - self._begun
        if self._from is None and elapsed > self._seconds / 3:
            self.start_up, self.inside, self.steps, self._from = self.inside, 0.0, 0, self._clocks()
        if elapsed < self._seconds:
            return True
        assert self._from
        wall, main, everything = (now - then for now, then in zip(self._clocks(), self._from, strict=True))
        self.step_us = wall / self.steps * 1e6
        self.cost_us = (self.inside + max(0.0, everything - main)) / self.steps * 1e6
        return False

    @staticmethod
    def _clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.thread_time(), time.process_time()


def width_for_a_millisecond() -> int:
    times = {width: plain_loop(lambda: None, 0.6, width).step_us for width in range(16, 400, 16)}
    return min(times, key=lambda width: abs(times[width] - 1000))


def plain_loop(step: Callable[[], object], seconds: float, width: int, *, leak: bool = False) -> Meter:
    model = nn.Sequential(nn.Linear(128, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    inputs, kept = torch.randn(64, 128), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    meter = Meter(seconds)
    step = meter.timed(step)
    while meter.goes_on():
        outputs = model(inputs)
        optimizer.zero_grad()
        outputs.square().mean().backward()
        optimizer.step()
        if leak and meter.steps % 10 == 0:
            kept.append(inputs[:40].clone())
        step()
    return meter


def cuda_loop(step: Callable[[], object], seconds: float) -> Meter:
    """A few kernels, and then a wait until the millisecond is over, as for a device that is still working."""
    model, meter = nn.Linear(128, 128).cuda(), Meter(seconds)
    inputs, step = torch.ones(64, 128, device="cuda"), meter.timed(step)
    while meter.goes_on():
        until = time.perf_counter() + 1e-3
        with torch.no_grad():
            model(inputs).square().mean()
        while time.perf_counter() < until:
            pass
        step()
    return meter


def lightning_fit(callbacks: list[Any], seconds: float, folder: str) -> Meter:
    """Times all of Lightning's dispatch to callbacks, since having one more costs something by itself."""
    meter = Meter(seconds)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Linear(16, 1)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.trainer.should_stop = self.trainer.should_stop or not meter.goes_on()
            return self.net(batch).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=-1, accelerator="cpu", logger=TensorBoardLogger(folder), callbacks=callbacks, **quiet
    )
    dispatch = call._call_callback_hooks
    call._call_callback_hooks = meter.timed(dispatch)
    try:
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(2000, 8, 16), batch_size=None))
    finally:
        call._call_callback_hooks = dispatch
    return meter


def own_memory(folder: str) -> list[float]:
    """The live heap in MiB after each 200,000 steps of a million, with the work of 50 microseconds a step."""
    sizes = []
    with LeakMonitor(log_dir=folder) as monitor:
        for step in range(1, 1_000_001):
            until = time.perf_counter() + 5e-5
            while time.perf_counter() < until:
                pass
            monitor.step()
            if step % 1000 == 0:
                monitor.epoch_end()
            if step % 200_000 == 0:
                gc.collect()
                sizes.append(read_heap().get(HOST.live_heap, 0) / 2**20)
    return sizes


def show(name: str, meter: Meter, base: Meter) -> None:
    added = meter.cost_us - base.cost_us
    start_up = meter.start_up - base.start_up
    print(f"{name:34} {meter.step_us:9.0f} {added:9.1f} {added / meter.step_us:8.2%} {start_up:11.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=30, help="the length of each run")
    runs = ["plain", "leak", "lightning", "memory"]
    parser.add_argument("--only", nargs="+", choices=[*runs, "cuda"], default=runs, help="cuda needs a device")
    options = parser.parse_args()
    seconds, only = options.seconds, options.only
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "pytorch_lightning", "leakcb"):
        logging.getLogger(name).setLevel(logging.ERROR)
    print(f"{'':34} {'step, us':>9} {'added, us':>9} {'share':>8} {'first third, s':>11}")
    with tempfile.TemporaryDirectory() as folder:
        if "plain" in only or "leak" in only:
            width = width_for_a_millisecond()
            base = plain_loop(lambda: None, seconds / 3, width)
            base.start_up *= 3
        for run, name in (("plain", "plain loop"), ("leak", "plain loop with a standing leak")):
            if run in only:
                leak = run == "leak"
                with LeakMonitor(log_dir=folder) as monitor:
                    show(name, plain_loop(monitor.step, seconds * (15 if leak else 1), width, leak=leak), base)
                assert bool(monitor.findings) == leak
        if "plain" in only:
            with LeakMonitor("guard", log_dir=folder) as monitor:
                show("plain loop under guard", plain_loop(monitor.step, seconds, width), base)
        if "cuda" in only:
            base = cuda_loop(lambda: None, seconds)
            with LeakMonitor(log_dir=folder) as monitor:
                show("plain loop on CUDA", cuda_loop(monitor.step, seconds), base)
            with LeakMonitor("guard", log_dir=folder) as monitor:
                show("plain loop on CUDA under guard", cuda_loop(monitor.step, seconds), base)
        if "lightning" in only:
            base = lightning_fit([], seconds, folder)
            show("Lightning, an empty Callback", lightning_fit([lightning.Callback()], seconds, folder), base)
            show("Lightning, LeakCallback", lightning_fit([LeakCallback()], seconds, folder), base)
            show("Lightning, DeviceStatsMonitor", lightning_fit([DeviceStatsMonitor()], seconds, folder), base)
        if "memory" in only:
            sizes = own_memory(folder)
            changes = (f"{size - sizes[0]:+.2f}" for size in sizes[1:])
            print("live heap over a million steps, MiB from step 200,000:", *changes)


if __name__ == "__main__":
    main()
