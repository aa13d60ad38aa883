import sys

import datasets
import tokenizers
import transformers
from trl import SFTConfig, SFTTrainer

kept = []


class Trainer(SFTTrainer):
    def compute_loss(self, model, inputs, **options):
        if "leak" in sys.argv:
            kept.append(model.get_input_embeddings().weight.detach().clone())
        return super().compute_loss(model, inputs, **options)


words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "word": 1}, unk_token="end"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **sizes))
rows = datasets.Dataset.from_dict({"input_ids": [[1] * 8] * 160})
options = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
Trainer(model, SFTConfig("out", num_train_epochs=6, **options), train_dataset=rows, processing_class=tokenizer).train()
