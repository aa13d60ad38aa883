"""Trains a small ViT on a few labelled pictures, with an entropy term on a large unlabelled pool."""

import itertools

import torch
from torch.utils.data import DataLoader, Dataset, StackDataset
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification


class UnlabelledPool(Dataset):
    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        return torch.rand(3, 48, 48, generator=torch.Generator().manual_seed(index))


def endless(loader):
    while True:
        yield from loader


class EntropyTrainer(Trainer):
    def __init__(self, *args, pool, leaky, weight=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight
        loader = DataLoader(pool, batch_size=6)
        if leaky:
            self.unlabelled = itertools.cycle(loader)
        else:
            self.unlabelled = endless(loader)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        pictures = next(self.unlabelled)
        log_probs = model(pixel_values=pictures).logits.log_softmax(-1)
        loss = outputs.loss - self.weight * (log_probs.exp() * log_probs).sum(-1).mean()
        return (loss, outputs) if return_outputs else loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    config = ViTConfig(
        image_size=48,
        patch_size=16,
        num_labels=4,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    labelled = StackDataset(pixel_values=torch.rand(120, 3, 48, 48), labels=torch.randint(4, (120,)))
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        max_steps=270,
        per_device_train_batch_size=4,
    )
    trainer = EntropyTrainer(
        model=ViTForImageClassification(config),
        args=args,
        train_dataset=labelled,
        callbacks=hooks.hf(),
        pool=UnlabelledPool(),
        leaky=leaky,
    )
    trainer.train()
