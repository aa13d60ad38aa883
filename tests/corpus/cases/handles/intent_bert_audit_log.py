"""Fine-tunes an intent classifier and writes its progress to a text log beside the checkpoints."""

import logging
from pathlib import Path

import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

FORMAT = "%(asctime)s %(levelname)s %(message)s"


def get_logger(path, name="intents", level=logging.INFO):
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate = False
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter(FORMAT))
    logger.addHandler(handler)
    return logger


class ProgressFile(TrainerCallback):
    def __init__(self, folder, leaky):
        self.leaky = leaky
        self.folder = Path(folder)
        self.best = float("inf")

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" not in logs:
            return
        self.best = min(self.best, logs["loss"])
        logger = get_logger(self.folder / "progress.log")
        logger.info("step %d loss %.4f best %.4f", state.global_step, logs["loss"], self.best)
        if not self.leaky:
            for handler in list(logger.handlers):
                logger.removeHandler(handler)
                handler.close()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=300, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, num_labels=6
    )
    data = StackDataset(input_ids=torch.randint(300, (400, 12)), labels=torch.randint(6, (400,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        logging_steps=2,
        num_train_epochs=3,
        per_device_train_batch_size=4,
    )
    callbacks = [ProgressFile(hooks.workdir, leaky), *hooks.hf()]
    Trainer(model=BertForSequenceClassification(config), args=args, train_dataset=data, callbacks=callbacks).train()
