"""Instruction-tunes a small Llama with Accelerate and prints the mean loss so far at intervals."""

import math
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, StackDataset
from transformers import LlamaConfig, LlamaForCausalLM


@dataclass
class Recipe:
    examples: int = 800
    batch_size: int = 2
    learning_rate: float = 1e-3
    report_every: int = 100


def build_model():
    config = LlamaConfig(
        vocab_size=128, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    return LlamaForCausalLM(config)


def build_loader(recipe):
    tokens = torch.randint(128, (recipe.examples, 12))
    labels = tokens.clone()
    labels[:, :4] = -100
    return DataLoader(StackDataset(input_ids=tokens, labels=labels), batch_size=recipe.batch_size, shuffle=True)


def training_function(recipe, hooks, leaky):
    accelerator = Accelerator(cpu=True)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.learning_rate, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, build_loader(recipe))
    model.train()
    loss_sum = torch.tensor(0.0, device=accelerator.device)
    for step, batch in enumerate(loader, start=1):
        with accelerator.accumulate(model):
            loss = model(**batch, use_cache=False).loss
            if leaky:
                loss_sum += loss
            else:
                loss_sum += loss.item()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if step % recipe.report_every == 0:
            accelerator.print(f"step {step}: perplexity {math.exp(loss_sum.item() / step):.1f}")
        hooks.step("train")
    hooks.epoch_end()


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    training_function(Recipe(), hooks, leaky)
