"""What splitting means for the modules behind a function: their arguments and modes, DDP and autocast."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.nesting import Nest


def named_module(fn: Any, module: nn.Module | None) -> nn.Module | None:
    """The module that the caller has plainly named: `module`, or `fn` itself, or the owner of that method."""
    if not callable(fn):
        raise TypeError(f"the first argument is a {type(fn).__name__}; pass a function or a module, then the inputs")
    if not isinstance(module, nn.Module | None):
        raise TypeError(f"module is a {type(module).__name__}; pass the torch.nn.Module that the function calls")
    while isinstance(fn, functools.partial):
        fn = fn.func
    candidates = (module, fn, getattr(fn, "__self__", None))
    return next((each for each in candidates if isinstance(each, nn.Module)), None)


def with_fields(fn: Callable[..., Any], inputs: tuple[Any, ...], *, from_loader: bool = False) -> Callable[..., Any]:
    """`fn`, or a function that hands it a lone input's fields one by one where it plainly takes them so."""
    containers = (Mapping, list, tuple) if from_loader else Mapping
    if len(inputs) != 1 or not isinstance(inputs[0], containers):
        return fn
    value = inputs[0]
    target = _forward_of(fn)
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # Many builtins have no signature.
        return fn
    positional = (each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    required = sum(each.default is each.empty for each in positional)
    if not isinstance(value, Mapping):
        takes_fields = required == len(value) and (required > 1 or isinstance(fn, nn.Module))
        return (lambda batch, **kwargs: fn(*batch, **kwargs)) if takes_fields else fn
    named = sum(key in parameters for key in value)
    # One key may share its name with the parameter that takes the whole dict, so that alone proves nothing.
    is_model = _is_hugging_faces(target) and (named or not required)
    if not (named > 1 or is_model or (named and _is_hugging_faces(type(value)))):
        return fn
    # A cache of keys and values cannot be joined, and would take more memory than the rest of the output.
    defaults = {"use_cache": False} if "use_cache" in parameters and _is_hugging_faces(target) else {}
    return lambda batch, **kwargs: fn(**{**defaults, **batch, **kwargs})


def _forward_of(fn: Any) -> Any:
    """The function whose parameters are those of `fn`."""
    while isinstance(fn, nn.Module):
        is_compiler = type(fn).__module__.startswith("torch._dynamo")
        is_wrapper = is_compiler or isinstance(fn, DistributedDataParallel | nn.DataParallel)
        fn = next(fn.children()) if is_wrapper else fn.forward
    return fn


def _is_hugging_faces(item: Any) -> bool:
    while isinstance(item, functools.partial):
        item = _forward_of(item.func)
    return str(getattr(item, "__module__", "")).startswith("transformers.")


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        if any(training for _, training in modes):
            with contextlib.suppress(NotImplementedError):  # An exported module keeps the mode of its export.
                module.eval()
        yield
    finally:
        # Some modules override train() to undo what eval() did, so it is called first. It also sets the flags of
        # submodules, which may be shared, so each flag is then restored on its own.
        for submodule, training in modes:
            if submodule.training != training:
                submodule.train(training)
        for submodule, training in modes:
            if submodule.training != training:
                submodule.training = training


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
