"""What a user of each framework types to get a repair."""

from __future__ import annotations

from typing import NamedTuple

from leakcb.oom.calls import LIGHTNING, PLAIN, TRANSFORMERS


class FrameworkSettings(NamedTuple):
    """The defaults are those of a plain loop. An empty one is an option that the framework lacks."""

    fused_optimizer: str = "fused=True"
    light_optimizer: str = "torch.optim.Adafactor"
    sharding: str = "FSDP"
    mixed_precision: str = "torch.autocast with bfloat16"
    checkpointing: str = "gradient_checkpointing_enable() on the model"
    fused_loss: str = "Liger, Cut Cross-Entropy"
    accumulation: str = ""
    train_batch_size: str = ""
    eval_batch_size: str = ""


SETTINGS = {
    PLAIN: FrameworkSettings(),
    LIGHTNING: FrameworkSettings(
        sharding='Trainer(strategy="fsdp")',
        mixed_precision='Trainer(precision="bf16-mixed")',
        accumulation="accumulate_grad_batches",
    ),
    TRANSFORMERS: FrameworkSettings(
        fused_optimizer='optim="adamw_torch_fused"',
        light_optimizer='optim="adafactor"',
        sharding="FSDP or DeepSpeed ZeRO",
        mixed_precision="bf16=True",
        checkpointing="gradient_checkpointing=True",
        fused_loss="use_liger_kernel=True",
        accumulation="gradient_accumulation_steps",
        train_batch_size="per_device_train_batch_size",
        eval_batch_size="per_device_eval_batch_size",
    ),
}
