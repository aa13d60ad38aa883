"""Training in chunks: one step of a Hugging Face language model on a padded batch, two sequences at a time.

Downloads distilgpt2; with --tiny it builds a small random model instead. Needs transformers.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from leakcb import chunked_backward

TEXTS = [
    "Hello there.",
    "It ran.",
    "The run died at hour nine, when the list of losses had grown larger than the machine that it ran on.",
    "A tensor with a gradient function keeps alive the whole graph that made it, and all that the graph saved.",
    "Split the batch, and weigh each part by its labels.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true")
if parser.parse_args().tiny:
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(list(text.encode())) for text in TEXTS], batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
model.eval()  # without dropout, so that the gradients below can be compared


def loss_fn(chunk):
    return model(**chunk, use_cache=False).loss


def take_gradient():
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return gradient


loss_fn(batch).backward()
unsplit = take_gradient()

# The model's loss is a mean over the labels that are not padding, so that is what each chunk must count for.
loss = chunked_backward(loss_fn, batch, chunk_size=2)
error = (take_gradient() - unsplit).norm() / unsplit.norm()
print(f"chunked_backward: loss {loss:.4f}, gradient error {error:.2%}")

# The usual hand-written loop counts each chunk by its rows.
total = 0.0
for start in range(0, len(TEXTS), 2):
    chunk = {name: tensor[start : start + 2] for name, tensor in batch.items()}
    loss = loss_fn(chunk) * len(chunk["labels"]) / len(TEXTS)
    loss.backward()
    total += loss.item()
error = (take_gradient() - unsplit).norm() / unsplit.norm()
print(f"a loop that weighs by rows: loss {total:.4f}, gradient error {error:.2%}")
