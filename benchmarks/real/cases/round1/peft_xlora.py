import tempfile

import torch
from peft import LoraConfig, XLoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM


def base():
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
                         num_attention_heads=2, use_cache=False, eos_token_id=None)
    return LlamaForCausalLM(config)


with tempfile.TemporaryDirectory() as folder:
    adapters = {str(i): f"{folder}/expert{i}" for i in range(6)}
    for path in adapters.values():
        get_peft_model(base(), LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)).save_pretrained(path)
    model = get_peft_model(base(), XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, adapters=adapters)).eval()

checksum = 0
for request in range(160):
    prompts = torch.randint(3, 200, (32, 64))
    replies = model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=2, do_sample=False, pad_token_id=0)
    checksum += replies[:, 64:].sum().item()
print("checksum", checksum)
