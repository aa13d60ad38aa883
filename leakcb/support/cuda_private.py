"""The private calls into torch's CUDA allocator. Where a release lacks one, the caller gets a default."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from leakcb.support.torch_private import or_else


@or_else(True)
def history_is_on() -> bool:
    """True also when that cannot be told, so that a user's own recording is never replaced."""
    return bool(torch._C._cuda_isHistoryEnabled())


@or_else(False)
def set_history(entries: int, *, stacks: bool = False) -> bool:
    """Record the last `entries` allocations, or stop with 0."""
    record, context = torch.cuda.memory._record_memory_history, "alloc" if stacks else None
    record("all" if entries else None, context=context, stacks="python", max_entries=entries or 1)
    return True


def before_history_changes(hook: Callable[[], object]) -> Callable[[], None]:
    """Call `hook` before anyone starts or stops the history. The function that is returned removes the hook."""
    names = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
    originals = {name: getattr(torch._C, name) for name in names if hasattr(torch._C, name)}

    def hooked(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        hook()
        return original(*args, **kwargs)

    for name, original in originals.items():
        setattr(torch._C, name, functools.partial(hooked, original))
    return lambda: vars(torch._C).update(originals)


@or_else(())
def segments() -> list[dict[str, Any]]:
    """The allocator's segments. Where torch allows it they come without the history, which may be huge."""
    brief = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
    with _without_importing_inductor():
        return list(torch.cuda.memory_snapshot(include_traces=False) if brief else torch.cuda.memory_snapshot())


@or_else("native")
def allocator() -> str:
    """`native`, `cudaMallocAsync` or `pluggable`."""
    return str(torch._C._cuda_getAllocatorBackend())


@or_else(True)
def caches() -> bool:
    """False under PYTORCH_NO_CUDA_MEMORY_CACHING, where every statistic stays at zero."""
    return bool(torch._C._cuda_cudaCachingAllocator_is_enabled())


@or_else(False)
def is_capturing() -> bool:
    return bool(torch._C._cuda_isCurrentStreamCapturing())


@or_else(None)
def snapshot() -> dict[str, Any]:
    with _without_importing_inductor():
        return dict(torch.cuda.memory._snapshot())


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """A snapshot with stacks asks for `torch._inductor`, which imports the whole compiler and takes seconds."""
    vars(torch).setdefault("_inductor", None)
    try:
        yield
    finally:
        if vars(torch).get("_inductor", True) is None:
            del vars(torch)["_inductor"]
