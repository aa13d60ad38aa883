"""What splitting means for the modules behind a function: their modes, BatchNorm, DDP and autocast."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.nesting import Nest

# This is enough to get from a partial through a method and its closure to the module.
_MAX_HOPS = 4


def named_module(fn: Any, module: nn.Module | None) -> nn.Module | None:
    """The module that the caller has plainly named: `module`, or `fn` itself, or the owner of that method."""
    if not callable(fn):
        raise TypeError(f"the first argument is a {type(fn).__name__}; pass a function or a module, then the inputs")
    if not isinstance(module, nn.Module | None):
        raise TypeError(f"module is a {type(module).__name__}; pass the torch.nn.Module that the function calls")
    while isinstance(fn, functools.partial):
        fn = fn.func
    return next((m for m in (module, fn, getattr(fn, "__self__", None)) if isinstance(m, nn.Module)), None)


def modules_behind(*roots: Any) -> list[nn.Module]:
    """Every module and submodule that `roots` refer to by name, as a lambda refers to its model.

    A global forward hook would see more, but `torch.compile` would trace it into the user's graphs.
    """
    found: dict[int, nn.Module] = {}
    seen: set[int] = set()
    level = list(roots)
    for _ in range(_MAX_HOPS):
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        for item in fresh.values():
            if issubclass(type(item), nn.Module):
                found.update((id(module), module) for module in item.modules())
        level = [referent for item in fresh.values() for referent in _referents(item)]
    return list(found.values())


def _referents(item: Any) -> list[Any]:
    # Types are compared directly, since `isinstance` would wake lazy proxies.
    kind = type(item)
    if kind is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if kind is types.MethodType:
        return [item.__self__, item.__func__]
    if kind is not types.FunctionType:
        if issubclass(kind, nn.Module | types.ModuleType | type) or not kind.__dictoffset__:
            return []
        return [value for value in list(vars(item).values()) if issubclass(type(value), nn.Module)]
    named = map(item.__globals__.get, item.__code__.co_names)
    return [*(item.__defaults__ or ()), *named, *gc.get_referents(*item.__closure__ or ())]


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        module.eval()
        yield
    finally:
        # Some modules override train() to undo what eval() did, so it is called first. It also sets the flags of
        # submodules, which may be shared, so each flag is then restored on its own.
        for submodule, training in modes:
            if submodule.training != training:
                submodule.train(training)
        for submodule, training in modes:
            submodule.training = training


def warn_of_batch_norm(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, _BatchNorm) and (module.training or not module.track_running_stats):
            remedy = "Put it in eval mode, or use" if module.track_running_stats else "Use"
            warnings.warn(
                f"{type(module).__name__} takes its statistics from each chunk, as BatchNorm does in training mode, "
                f"so results differ from the unsplit call. {remedy} LayerNorm or GroupNorm.",
                stacklevel=3,
            )
            return


def ddp_among(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


@contextlib.contextmanager
def bypassing(wrappers: Iterable[DistributedDataParallel]) -> Iterator[None]:
    """Send calls of DDP wrappers straight to the modules inside.

    Under `no_sync` a forward still broadcasts buffers and rebuilds buckets, which a recomputation must not do.
    """

    def forward(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.device_ids:
            nest = Nest((args, kwargs))
            args, kwargs = nest.rebuild(tensor.to(wrapper.device) for tensor in nest.tensors.values())
        return wrapper.module(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for wrapper in wrappers:
            if "forward" in vars(wrapper):
                undo.callback(setattr, wrapper, "forward", wrapper.forward)
            else:
                undo.callback(delattr, wrapper, "forward")
            wrapper.forward = functools.partial(forward, wrapper)  # type: ignore[method-assign]
        yield


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """A cached cast sums the chunks' gradients in half precision; one made under no_grad passes on none at all."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
