"""A Hugging Face Trainer that keeps a few logits of each step, as a slice that pins all of them.

python examples/hugging_face_trainer.py           # leaks
python examples/hugging_face_trainer.py --fixed   # the repair

The model is a tiny GPT-2 with random weights, so nothing is downloaded.
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from leakcb import LeakCallback


class SamplingTrainer(Trainer):
    def __init__(self, *, fixed: bool, **kwargs) -> None:
        super().__init__(**kwargs)
        self.fixed = fixed
        self.first_logits = []

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        sample = outputs.logits.detach()[0, 0, :8]
        if self.fixed:
            self.first_logits.append(sample.tolist())
        else:
            self.first_logits.append(sample)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--policy", default="warn", help="a preset or a YAML file")
    options = parser.parse_args()
    config = GPT2Config(vocab_size=1000, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (400, 16))]
    SamplingTrainer(
        fixed=options.fixed,
        model=GPT2LMHeadModel(config),
        args=TrainingArguments("outputs/hugging_face", num_train_epochs=3, save_strategy="no", report_to="none"),
        train_dataset=texts,
        callbacks=[LeakCallback(options.policy)],
    ).train()
