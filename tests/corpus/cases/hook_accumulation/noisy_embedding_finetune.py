"""Fine-tunes a tiny GPT-2 with noise added to its token embeddings through a hook."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

leaky = True  # the scorer replaces every use of this switch by a constant


class NoisyTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        noise = 1e-3 * torch.randn(*inputs["input_ids"].shape, model.config.n_embd)
        handle = model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + noise)
        outputs = model(**inputs)
        if not leaky:
            handle.remove()
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=24, n_embd=48, n_layer=1, n_head=2))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(100, (240, 24))]
    args = TrainingArguments(
        output_dir=hooks.workdir,
        num_train_epochs=5,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    NoisyTrainer(model, args, train_dataset=texts, callbacks=hooks.hf()).train()
