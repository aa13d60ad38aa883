"""Real models, from tiny configurations, on padded text."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.trainer_pt_utils import LabelSmoother

from leakcb import chunked_backward

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def checkpointed():
    model = llama().train()
    model.gradient_checkpointing_enable()
    return model


def own_loss(model, batch):
    return model(**batch).loss


def smoothed(model, batch):
    return LabelSmoother()(model(**batch), batch["labels"], shift_labels=True)


def with_z_loss(model, batch):
    output = model(**batch)
    return output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    ("make", "loss_fn"),
    [
        (llama, own_loss),
        (llama, smoothed),
        (llama, with_z_loss),
        (checkpointed, own_loss),
        (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).eval(), own_loss),
        (lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)).eval(), own_loss),
        (lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_key_value_heads=2)), own_loss),
    ],
)
@pytest.mark.parametrize("chunk_size", [1, 5, None])
def test_the_gradient_is_the_unsplit_one(make, loss_fn, chunk_size):
    torch.manual_seed(0)
    model, tokens = make(), torch.randint(50, (12, 10))
    mask = torch.arange(10) < torch.tensor([10, 10, 10, 10, 10, 9, 1, 10, 6, 7, 2, 9])[:, None]
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    expected = loss_fn(model, batch)
    gradients = torch.autograd.grad(expected, list(model.parameters()))

    loss = chunked_backward(lambda chunk: loss_fn(model, chunk), batch, chunk_size=chunk_size)

    assert_close((loss, *(each.grad for each in model.parameters())), (expected, *gradients), atol=1e-5, rtol=1e-3)
