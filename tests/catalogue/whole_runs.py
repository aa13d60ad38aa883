"""Jobs that need a Trainer, a phase or epochs. Each yields `run(options, tick)`, which returns leakcb's findings."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import BasePredictionWriter
from provoking import provokes
from runs import QUIET, block
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchmetrics.image.kid import KernelInceptionDistance

from leakcb import LeakCallback, LeakMonitor


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


class Predicting(lightning.LightningModule):
    def __init__(self, tick, last):
        super().__init__()
        self.tick, self.last = tick, last

    def predict_step(self, batch, index):
        self.tick()
        if index == self.last:
            raise InterruptedError
        return block(256)


@provokes("predictions that are written", "._predictions[*][*]", "trainer.predict(", "return_predictions=False")
def written_predictions(repaired):
    def run(options, tick):
        callback = LeakCallback(**options)
        trainer = lightning.Trainer(logger=False, callbacks=[Writer("batch"), callback], **QUIET)
        trainer.predict(Predicting(tick, None), DataLoader(range(100)), return_predictions=False if repaired else None)
        return callback.findings

    yield run


@provokes("predictions", "._predictions[*][*]", "trainer.predict(", "BasePredictionWriter")
def too_many_predictions(repaired):
    def run(options, tick):
        callback, loader = LeakCallback(**options), DataLoader(range(100_000))
        callbacks = [Writer("batch"), callback] if repaired else [callback]
        trainer = lightning.Trainer(logger=False, callbacks=callbacks, **QUIET)
        with contextlib.suppress(InterruptedError):
            trainer.predict(Predicting(tick, 150), loader, return_predictions=False if repaired else None)
        return callback.findings

    yield run


@provokes("logged names", "_results", "self.log(", "fixed names")
def logged_names(repaired):
    class Logging(lightning.LightningModule):
        def __init__(self, tick):
            super().__init__()
            self.tick, self.weight = tick, nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            self.tick()
            for part in range(8):
                self.log(f"part {part}" if repaired else f"part {part} of {self.global_step}", 1.0)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run(options, tick):
        callback = LeakCallback(**options)
        trainer = lightning.Trainer(max_epochs=5, logger=False, callbacks=[callback], **QUIET)
        trainer.fit(Logging(tick), DataLoader(range(16)))
        return callback.findings

    yield run


@provokes("gathered logits", "all_preds.tensors", "trainer.evaluate(", "preprocess_logits_for_metrics")
def gathered_logits(repaired):
    class Classifier(nn.Module):
        def __init__(self, tick):
            super().__init__()
            self.tick, self.calls, self.weight = tick, itertools.count(), nn.Parameter(torch.ones(1))

        def forward(self, labels):
            self.tick()
            if next(self.calls) == 150:
                raise InterruptedError
            return {"loss": self.weight.sum(), "logits": block(128)[None]}

    def run(options, tick):
        callback = LeakCallback(**options)
        arguments = transformers.TrainingArguments(
            options["log_dir"], per_device_eval_batch_size=1, report_to="none", use_cpu=True, disable_tqdm=True
        )
        trainer = transformers.Trainer(
            Classifier(tick),
            arguments,
            compute_metrics=lambda _: {},
            preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(1)) if repaired else None,
            callbacks=[callback],
        )
        with contextlib.suppress(InterruptedError):
            trainer.evaluate([{"labels": 0}] * 100_000)
        return callback.findings

    yield run


@provokes("real features", "kid.real_features[*]", "kid.update(", "reset_real_features=True")
def real_features(repaired):
    def run(options, tick):
        kid = KernelInceptionDistance(nn.Identity(), reset_real_features=repaired)
        with LeakMonitor(**options) as monitor:
            for _ in range(8):
                tick()
                for _ in monitor.watch(range(20)):
                    kid.update(torch.rand(16, 1024), real=True)
                kid.reset()
        return monitor.findings

    yield run


@provokes("shuffle buffer", "_buffer[*]", ".shuffle(", "smaller buffer_size")
def shuffle_buffer(repaired):
    def run(options, tick):
        def samples():
            for _ in range(150):
                tick()
                monitor.step()
                yield block(256)

        pipe = IterableWrapper(samples(), deepcopy=False).shuffle(buffer_size=4 if repaired else 10_000)
        with LeakMonitor(**options) as monitor:
            for _ in pipe:
                pass
        return monitor.findings

    yield run


@provokes(
    "grad mode of another thread", "stream.state", "= model(chunk, stream.state)", "inside the function that the thread"
)
def other_thread(repaired):
    model, stream = nn.GRU(8, 64), SimpleNamespace(state=None)

    def process(chunk):
        with torch.no_grad() if repaired else contextlib.nullcontext():
            _, stream.state = model(chunk, stream.state)

    def run(options, tick):
        with LeakMonitor(**options) as monitor, ThreadPoolExecutor(1) as worker, torch.no_grad():
            for _ in range(300):
                tick()
                worker.submit(process, torch.rand(4, 32, 8)).result()
                monitor.step("predict")
        return monitor.findings

    yield run
