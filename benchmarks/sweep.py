"""The CPU time that watching adds to each run of a sweep that frees its models.

python benchmarks/sweep.py
"""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
import warnings

import lightning
import torch

from leakcb import LeakCallback

RUNS = 16


class Net(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.layers(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def seconds_for_a_run(log_dir: str | None) -> float:
    began = time.process_time()
    callbacks = [LeakCallback(log_dir=log_dir)] if log_dir else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, accelerator="cpu", **quiet)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(160, 256), batch_size=8))
    return time.process_time() - began


def main() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as log_dir:
        plain, watched = zip(
            *((seconds_for_a_run(None), seconds_for_a_run(log_dir)) for _ in range(RUNS + 1)), strict=True
        )
    added = [b - a for a, b in zip(plain[1:], watched[1:], strict=True)]
    print(f"a run takes {statistics.median(plain):.3f} s unwatched")
    print(
        f"watching adds {statistics.median(added):.3f} s at the median, and {statistics.mean(added):.3f} s on average"
    )


if __name__ == "__main__":
    main()
