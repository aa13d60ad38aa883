"""What this user types to get a repair, checked against their Trainer, their model and their device."""

from __future__ import annotations

import importlib.util
from typing import NamedTuple

import torch

from leakcb.heap import tree
from leakcb.model.gauges import Memory
from leakcb.oom.calls import LIGHTNING, TRANSFORMERS
from leakcb.oom.model_state import ModelState
from leakcb.oom.survey import Survey

# Devices before this generation only emulate bfloat16.
_FIRST_WITH_BFLOAT16 = 8


class FrameworkSettings(NamedTuple):
    """The defaults are those of a plain loop. An empty one is an option that is not to be had."""

    fused_optimizer: str = "fused=True"
    light_optimizer: str = "torch.optim.Adafactor" if hasattr(torch.optim, "Adafactor") else ""
    sharding: str = "FSDP"
    half: str = "bfloat16"
    mixed_precision: str = "torch.autocast with bfloat16"
    checkpointing: str = ""
    fused_loss: str = "Liger, Cut Cross-Entropy"
    accumulation: str = ""
    batch_size: str = ""
    has_device_map: bool = False


def settings_of(survey: Survey, state: ModelState, memory: Memory) -> FrameworkSettings:
    calls = survey.calls
    classes = {type(each.module) for each in survey.inventory.modules.values()}
    can_load = any(hasattr(each, "from_pretrained") for each in classes) or calls.passes("", "from_pretrained")
    settings = FrameworkSettings(has_device_map=can_load)
    if calls.framework == LIGHTNING:
        settings = _under_lightning(settings, survey)
    elif calls.framework == TRANSFORMERS:
        settings = _under_hugging_face(settings, survey, state)
    is_cuda = memory.kind == "cuda" and torch.cuda.is_initialized()
    if is_cuda and torch.cuda.get_device_capability(memory.number)[0] < _FIRST_WITH_BFLOAT16:
        mixed = settings.mixed_precision.replace("bfloat16", "float16 and a GradScaler")
        return settings._replace(half="float16", mixed_precision=mixed.replace("bf16-", "16-").replace("bf16", "fp16"))
    return settings


def _under_lightning(settings: FrameworkSettings, survey: Survey) -> FrameworkSettings:
    variables = survey.inventory.reader.variables
    strategy = variables(variables(survey.setting("_accelerator_connector")).get("strategy"))
    clips = bool(survey.setting("gradient_clip_val"))
    is_mixed = tree.class_name(strategy.get("_precision_plugin")) == "MixedPrecision"
    is_automatic = variables(strategy.get("_lightning_module")).get("_automatic_optimization", True)
    return settings._replace(
        fused_optimizer="" if clips and is_mixed else settings.fused_optimizer,
        sharding='Trainer(strategy="fsdp"' + (', gradient_clip_algorithm="value")' if clips else ")"),
        mixed_precision='Trainer(precision="bf16-mixed")',
        accumulation="accumulate_grad_batches" if is_automatic else "",
    )


def _under_hugging_face(settings: FrameworkSettings, survey: Survey, state: ModelState) -> FrameworkSettings:
    checkpointing = "gradient_checkpointing=True"
    if survey.setting("activation_checkpointing") is not None:
        checkpointing = f"activation_checkpointing=True (formerly {checkpointing})"
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    fused_loss = "use_liger_kernel=True" + ("" if has_liger else ", after pip install liger-kernel")
    settings = settings._replace(
        sharding="FSDP or DeepSpeed ZeRO",
        mixed_precision="bf16=True",
        checkpointing=checkpointing,
        fused_loss="" if survey.setting("use_liger_kernel") else fused_loss,
        accumulation="gradient_accumulation_steps",
        batch_size=f"per_device_{'eval' if survey.calls.in_evaluation else 'train'}_batch_size",
    )
    if _has_own_optimizer(survey, state):
        return settings
    return settings._replace(fused_optimizer='optim="adamw_torch_fused"', light_optimizer='optim="adafactor"')


def _has_own_optimizer(survey: Survey, state: ModelState) -> bool:
    """The Trainer then ignores `optim`. One that it has made has two groups, and is the one that `optim` names."""
    optim = str(getattr(survey.setting("optim"), "value", ""))
    groups = [vars(each)["param_groups"] for each in survey.inventory.optimizers if "param_groups" in vars(each)]
    is_as_named = state.optimizer_name.lower() in optim and not ("fused" in optim and state.scratch)
    return bool(survey.setting("optimizer_cls_and_kwargs")) or not is_as_named or any(len(each) != 2 for each in groups)
