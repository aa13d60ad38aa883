"""Small Lightning and Hugging Face runs. As a script, it is a run on two ranks with a leak on rank 1."""

import os
import sys

import lightning.pytorch as pl
import torch
import transformers
from cluster.loops import MANY, Net, batch, noting_leak_error, sgd

from leakcb import LeakCallback


def allocate_too_much():
    return torch.empty(1 << 60, dtype=torch.uint8)


class Module(pl.LightningModule):
    def __init__(self, leaky_rank=None, oom_in=None):
        super().__init__()
        self.net, self.leaky_rank, self.oom_in = Net(), leaky_rank, oom_in

    def configure_optimizers(self):
        self.maybe_fail("configure_optimizers")
        self.net.leaky = self.global_rank == self.leaky_rank
        return sgd(self)

    def prepare_data(self):
        self.maybe_fail("prepare_data")

    def training_step(self, _, index):
        self.maybe_fail(f"step {index}")
        return self.net(batch(index))["loss"]

    def validation_step(self, _, index):
        self.maybe_fail("validation")

    def test_step(self, _, index):
        self.maybe_fail("test")

    def maybe_fail(self, where):
        if where == self.oom_in:
            allocate_too_much()


def loader(batches):
    return torch.utils.data.DataLoader(range(batches))


def lightning(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "use_distributed_sampler": False}
    return pl.Trainer(callbacks=list(callbacks), **{**quiet, **defaults, **options})


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": batch(index)[0]}


def hugging_face(model, *callbacks, rows=4 * MANY, **options):
    defaults = {"output_dir": "out", "save_strategy": "no", "num_train_epochs": 1, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(**{**quiet, **defaults, **options})
    data = {"train_dataset": Rows(rows), "eval_dataset": Rows(16)}
    return transformers.Trainer(model, arguments, **data, callbacks=list(callbacks))


def main(framework):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if framework == "lightning":
        logger = pl.loggers.TensorBoardLogger(".")
        trainer = lightning(LeakCallback("abort"), strategy="ddp", devices=2, accumulate_grad_batches=3, logger=logger)
        with noting_leak_error(rank, lambda: trainer.global_step):
            trainer.fit(Module(leaky_rank=1), loader(MANY))
    else:
        options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
        trainer = hugging_face(Net(leaky=rank == 1), LeakCallback("abort"), **options)
        with noting_leak_error(rank, lambda: trainer.state.global_step):
            trainer.train()


if __name__ == "__main__":
    main(sys.argv[1])
