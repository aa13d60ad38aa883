"""What parameters, gradients and optimizer state take, and what they will take once a whole step has run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from leakcb.heap import tensors, tree
from leakcb.heap.inventory import Inventory
from leakcb.heap.objects import is_a

# How many copies of each parameter an optimizer of torch's keeps, before its options.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop", "SparseAdam"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Muon"), 1),
    **dict.fromkeys(("SGD", "Adafactor"), 0),
}
# Each of these options adds one more.
_OPTIONS = ("amsgrad", "momentum", "centered")
# On a device these update all parameters at once by default, in scratch memory of the parameters' size.
_WITH_SCRATCH = ("Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")


@dataclass(frozen=True)
class ModelState:
    """In bytes, in one memory. The gradients and the optimizer's state are at their full size."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    scratch: int = 0
    """What the optimizer's step needs on top, and would not with `foreach=False`."""
    present: int = 0
    """What exists of the first three already."""
    has_gradients: bool = False
    optimizer_name: str = ""
    in_float32: bool = False
    sharded: bool = False
    can_fuse: bool = False
    updates: int | None = None
    """How often the optimizer has stepped, where that can be read without waiting for a device."""

    @property
    def resting(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    @property
    def needed(self) -> int:
        return self.resting + self.scratch


def measure(inventory: Inventory, memory: str, *, trains: bool, arriving: int = 0) -> ModelState:
    """`arriving` is the size of the parameters that are still being moved to this memory."""
    held = [each for each in inventory.on(memory) if each.kind in tree.STATE and not each.trail.root.tag.idle]
    now = {kind: sum(each.size for each in held if each.kind == kind) for kind in tree.STATE}
    gradients = state = scratch = largest = 0
    name, updates, sharded = "", None, False
    for optimizer in inventory.optimizers:
        known = next((cls.__name__ for cls in type(optimizer).__mro__ if _is_torchs(cls)), "")
        for group in vars(optimizer).get("param_groups", ()):
            trained = [each for each in group["params"] if tensors.requires_grad(each)]
            sharded |= any(tree.class_name(each) in ("DTensor", "FlatParameter") for each in trained)
            size = sum(_own_bytes(parameter, memory) for parameter in trained)
            gradients += size
            state += (
                size * (_COPIES[known] + sum(bool(group.get(each)) for each in _OPTIONS if known != "Muon"))
                if known
                else 0
            )
            at_once = group.get("foreach") or (group.get("foreach") is None and memory.startswith(("cuda", "xpu")))
            scratch += size if known in _WITH_SCRATCH and at_once and not group.get("fused") else 0
            if size > largest:
                largest, name, updates = size, tree.class_name(optimizer), _updates(optimizer)
    if not inventory.optimizers:
        gradients = sum(each.size for each in held if each.trainable)
    parameters = [each for each in held if each.kind == tree.PARAMETERS]
    return ModelState(
        parameters=now[tree.PARAMETERS] + arriving,
        gradients=max(now[tree.GRADIENTS], gradients if trains else 0),
        optimizer=max(now[tree.OPTIMIZER], state if trains else 0),
        scratch=scratch if trains else 0,
        present=sum(now.values()),
        has_gradients=now[tree.GRADIENTS] > 0,
        optimizer_name=name,
        in_float32=2 * sum(each.size for each in parameters if each.item_size >= 4) >= now[tree.PARAMETERS],
        sharded=sharded,
        can_fuse=name in ("Adam", "AdamW"),
        updates=updates,
    )


def _own_bytes(parameter: torch.Tensor, memory: str) -> int:
    """Not the size of its storage, which FSDP and cuDNN share among many parameters."""
    return sum(block.viewed for block in tensors.blocks(parameter) if block.device == memory)


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim") and cls.__name__ in _COPIES


def _updates(optimizer: torch.optim.Optimizer) -> int | None:
    state: Any = next(iter(vars(optimizer).get("state", {}).values()), None)
    if state is None:
        return 0
    step = state.get("step") if type(state) is dict else None
    return int(step) if is_a(step, torch.Tensor) and step.device.type == "cpu" and step.numel() == 1 else None  # type: ignore[arg-type,union-attr]
