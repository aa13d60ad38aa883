"""Holders inside torch that a walk can reach."""

from __future__ import annotations

from typing import Any

import torch

from leakcb.code.backward import FILLS_GRAD
from leakcb.heap.objects import is_a
from leakcb.heap.tensors import is_sparse
from leakcb.leaks.catalogue.entry import Attribute, Global, GrowthKind, KnownHolder

_MODULES_HOOKS = "_(forward|backward|state_dict|load_state_dict)(_pre|_post)?_hooks(_with_kwargs|_always_called)?"
_REGISTERS_HOOK = r"register_\w*hook"


def _has_sparse_momentum(optimizer: dict[str, Any], _: str) -> bool:
    state = dict.get(optimizer, "state")
    entries = list(dict.values(state)) if is_a(state, dict) else []  # type: ignore[arg-type]
    buffers = (dict.get(each, "momentum_buffer") for each in entries if is_a(each, dict))
    return any(is_a(buffer, torch.Tensor) and is_sparse(buffer) for buffer in buffers)  # type: ignore[arg-type]


def _has_stale_state(optimizer: dict[str, Any], _: str) -> bool:
    state, groups = dict.get(optimizer, "state"), dict.get(optimizer, "param_groups")
    if not is_a(state, dict) or type(groups) is not list:
        return False
    lists = [dict.get(group, "params") for group in groups if is_a(group, dict)]
    # Some optimizers keep a few entries under strings, and some key the state by copies of the parameters.
    keys = sum(is_a(key, torch.Tensor) for key in list(dict.keys(state)))  # type: ignore[arg-type]
    return keys > sum(len(each) for each in lists if type(each) is list)


ENTRIES = (
    KnownHolder(
        "module hooks",
        (Attribute("torch.Module", _MODULES_HOOKS),),
        "{owner} gets a new hook again and again; each one stays, runs, and keeps what it refers to.",
        "Register it once, or keep the handle that registering returns and call handle.remove() after use.",
        # The last two are transformers' methods, which register a hook at every call.
        rf"{_REGISTERS_HOOK}|enable_input_require_grads|gradient_checkpointing_enable",
        way_round="If the call only sets something up, make it once, outside the loop. Otherwise note the hooks before "
        "the loop: tables = [(t, set(t)) for m in {model}.modules() for name, t in vars(m).items() if '_hooks' in name "
        "and isinstance(t, dict)]   And remove the new ones at the end of each step: "
        "[t.pop(key) for t, old in tables for key in set(t) - old]",
    ),
    KnownHolder(
        "tensor hooks",
        (Attribute("torch.Tensor", "_(backward|post_accumulate_grad)_hooks"),),
        "{owner} outlives the step and gets a new hook in each; they all stay, run, and keep what they refer to.",
        "Register it once, before the loop, or call handle.remove() after backward.",
        _REGISTERS_HOOK,
    ),
    KnownHolder(
        "optimizer hooks",
        (Attribute("torch.Optimizer", r"_optimizer_\w+_hooks"),),
        "{owner} gets a new hook again and again; each one stays, runs, and keeps what it refers to.",
        "Register it once, where the optimizer is made, or call handle.remove() after the step.",
        _REGISTERS_HOOK,
    ),
    KnownHolder(
        "global hooks",
        (
            *(
                Global("torch.nn.modules.module", f"_global_{when}_hooks")
                for when in ("forward", "forward_pre", "backward", "backward_pre")
            ),
            *(Global("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post")),
        ),
        "{name} gains a hook again and again. A global hook stays until it is removed, even if the model is deleted.",
        "Register it once, or keep the handle that registering returns and call handle.remove() after use.",
        r"register_(module|optimizer)_\w*hook",
    ),
    KnownHolder(
        "module tracker",
        (Attribute("torch.(ModuleTracker|ModTracker)", "_hooks"),),
        "A ModuleTracker, as in FlopCounterMode, keeps backward hooks for every forward pass until its block ends.",
        "Put the `with` block around one step, not around the loop.",
        "FlopCounterMode|ModuleTracker|ModTracker",
        GrowthKind.NEVER_INTENDED,
        watchable=False,
    ),
    KnownHolder(
        "pruning masks",
        (Attribute("torch.PruningContainer", "_pruning_methods"),),
        "Pruning a tensor that is pruned already adds a method to its PruningContainer, with a mask of its own.",
        "Call prune.remove(module, name) before pruning again, and pass the total amount to prune.",
        r"global_unstructured|custom_from_mask|\w+_(un)?structured",
    ),
    KnownHolder(
        "parametrizations",
        (Attribute("torch.Module", r"parametrizations\.\w+"),),
        "Each registration adds one more module to {name}, on top of the earlier ones.",
        "Register it once and update it in place, or call parametrize.remove_parametrizations(module, name) first.",
        "register_parametrization|spectral_norm|weight_norm|orthogonal",
    ),
    KnownHolder(
        "sparse momentum",
        (Attribute("torch.SGD", "state"),),
        "With sparse gradients SGD's momentum_buffer is sparse too. It is never coalesced, so each step adds rows.",
        "Use torch.optim.SparseAdam or momentum=0 for these parameters, or make the embedding with sparse=False.",
        "SGD|step",
        GrowthKind.NEVER_INTENDED,
        when=_has_sparse_momentum,
    ),
    KnownHolder(
        "stale optimizer state",
        (Attribute("torch.Optimizer", "state"),),
        "{name} keeps each parameter that has been replaced in param_groups, with all its state.",
        "When you replace a parameter, drop the old one's state: {owner}.state.pop(old, None).",
        "Parameter|step",
        GrowthKind.NEVER_INTENDED,
        when=_has_stale_state,
    ),
    KnownHolder(
        "sparse gradient",
        (Attribute("torch.Parameter", "grad"),),
        "{name} is sparse and is never reset, so every backward pass adds its rows to it.",
        "Set {name} = None after each step. optimizer.zero_grad() resets only that optimizer's own parameters.",
        FILLS_GRAD,
    ),
    KnownHolder(
        "generated code",
        (Global("torch.fx.graph_module", "_loader.eval_cache"),),
        "torch.fx keeps the source of every graph that it has compiled, in {name}.",
        "Trace the model once, outside the loop, and reuse the result.",
        "symbolic_trace|recompile|GraphModule|make_fx|create_feature_extractor",
    ),
    KnownHolder(
        "shuffle buffer",
        (Attribute("torch.ShufflerIterDataPipe", "_buffer"),),
        "{name} fills with whole samples until it has buffer_size of them, which is 10,000 by default.",
        "Pass a smaller buffer_size to shuffle(), or shuffle before the samples are loaded.",
        "shuffle|Shuffler",
        limit="buffer_size",
    ),
    KnownHolder(
        "forked data pipe",
        (Attribute("torch._ForkerIterDataPipe", "buffer"),),
        "{name} keeps each sample until every branch of fork() has read it, and one branch lags.",
        "Read all the branches in step, as zip() does, or drop the fork that is not read.",
        "fork|Forker",
        GrowthKind.BACKLOG,
        limit="buffer_size",
    ),
)
