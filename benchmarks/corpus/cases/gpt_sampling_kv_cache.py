"""Fine-tunes a tiny GPT-2 and, after each epoch, samples continuations token by token with a KV cache."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Sampler(TrainerCallback):
    def __init__(self, hooks):
        self.hooks = hooks

    @torch.no_grad()
    def on_epoch_end(self, args, state, control, model, **kwargs):
        model.eval()
        token, cache = torch.zeros(32, 1, dtype=torch.long), None
        for _ in range(120):
            out = model(token, past_key_values=cache, use_cache=True)
            token, cache = torch.multinomial(out.logits[:, -1].softmax(-1), 1), out.past_key_values
            self.hooks.step("predict")
        model.train()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=128, n_positions=128, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (320, 16))]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        save_strategy="no",
        dataloader_pin_memory=False,
        num_train_epochs=6,
        per_device_train_batch_size=4,
        logging_steps=20,
    )
    Trainer(model=model, args=args, train_dataset=data, callbacks=[Sampler(hooks), *hooks.hf()]).train()
