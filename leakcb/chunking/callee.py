"""The function that a helper splits, with the modules and devices behind it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.batch import Batch
from leakcb.chunking.checks.references import References
from leakcb.support import torch_private


class Callee:
    """`fn` is what gets called. It may be a wrapper that passes a lone input's fields to the user's function."""

    def __init__(self, fn: Callable[..., Any], module: nn.Module | None, batch: Batch) -> None:
        self.fn = fn
        self.references = References(module, fn, *batch.others())
        #: The modules that the function refers to, and those that it has been seen to call, by id.
        self.modules = {id(each): each for each in self.references.modules}
        self.wrappers: list[Any] = [each for each in self.modules.values() if isinstance(each, DistributedDataParallel)]
        self.is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.devices = {tensor.device for tensor in (*batch.tensors, *batch.shared, *self.parameters())}
        if batch.device is not None:
            # A tensor names the device with its index. Otherwise "cuda" and "cuda:0" would count as two.
            self.devices.add(torch.empty(0, device=batch.device).device)
        self.devices = self.devices or {torch.device("cpu")}

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP gathers weights from the other ranks in each call."""
        if not self.is_distributed:
            return False
        kinds = {base for module in self.modules.values() for base in type(module).__mro__}
        return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in kinds)

    def parameters(self) -> list[Tensor]:
        tables = [module._parameters for module in self.modules.values()]
        return [parameter for table in tables for parameter in table.values() if parameter is not None]

    def known_tensors(self) -> list[Any]:
        """The tensors and arrays that the function could read besides its arguments."""
        buffers = [buffer for module in self.modules.values() for buffer in module.buffers(recurse=False)]
        return self.references.tensors + self.parameters() + buffers

    @contextlib.contextmanager
    def finding_modules(self, on_module: Callable[[nn.Module], object]) -> Iterator[None]:
        """Call `on_module` just before the block first runs a module that no reference led to.

        The block must not compile anything, since the hook would be traced into the user's graph.
        """
        thread = threading.get_ident()

        def on_call(module: nn.Module, _: Any) -> None:
            if torch.compiler.is_compiling() or id(module) in self.modules or threading.get_ident() != thread:
                return
            new = [each for each in module.modules() if id(each) not in self.modules]
            self.modules.update({id(each): each for each in new})
            self.wrappers += [each for each in new if isinstance(each, DistributedDataParallel)]
            self.references.compiled |= any(torch_private.is_compiled(vars(each)) for each in new)
            for each in reversed(new):
                on_module(each)

        with register_module_forward_pre_hook(on_call):
            yield

    def finding_wrappers(
        self, on_module: Callable[[nn.Module], object] = lambda module: None
    ) -> contextlib.AbstractContextManager[None]:
        """`finding_modules`, but only where there can be a DDP wrapper that no reference led to."""
        if not self.is_distributed or self.wrappers or self.references.compiled or torch_private.compilations():
            return contextlib.nullcontext()
        return self.finding_modules(on_module)

    def stop_syncing(self, stack: contextlib.ExitStack) -> None:
        """Keep DDP from reducing gradients until `stack` is closed."""

        def on_module(module: nn.Module) -> None:
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())

        for wrapper in self.wrappers:
            stack.enter_context(wrapper.no_sync())
        stack.enter_context(self.finding_wrappers(on_module))

    def can_be_watched(self) -> bool:
        """Whether a mode or a hook may be used. Before torch 2.6 compiled code cannot be made to run eagerly."""
        return hasattr(torch.compiler, "set_stance") or not self.references.compiled


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Run compiled functions eagerly, so that they can be watched, and new shapes compile nothing."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return contextlib.nullcontext()
