"""Sees what a function really runs, and warns of whatever makes its chunks depend on each other."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.checks.aliasing import overlap
from leakcb.chunking.checks.references import References
from leakcb.chunking.checks.tracing import Spread, Trace
from leakcb.chunking.checks.warn import warn
from leakcb.support import torch_private


class Watcher:
    """One call's view of the function: `references` before it runs, and `ran` afterwards.

    Compiled and scripted code calls no hook, so there the modules that the function refers to stand in.
    """

    def __init__(self, module: nn.Module | None, *roots: Any) -> None:
        self.references = references = References(module, *roots)
        #: The modules that were called so far, by id.
        self.ran: dict[int, nn.Module] = {} if module is None else {id(module): module}
        self.wrappers = [each for each in references.modules if isinstance(each, DistributedDataParallel)]
        #: Called with a DDP wrapper that no reference led to, just before its forward.
        self.on_wrapper: Callable[[DistributedDataParallel], object] | None = None
        self.is_blind = references.compiled
        self._norms = [(each, _updates(each)) for each in references.modules if _uses_batch_statistics(each)]
        self._said: set[str] = set()
        self._at_risk: list[Tensor] = []
        self._chunks = 0
        self._thread = threading.get_ident()
        self._set_compiler = torch_private.frame_compiler_switch()
        self._remove_hook: Callable[[], None] = lambda: None

    def parameters(self) -> list[Tensor]:
        return [parameter for module in self.references.modules for parameter in module.parameters(recurse=False)]

    def running_wrappers(self) -> list[DistributedDataParallel]:
        return [wrapper for wrapper in self.wrappers if self.is_blind or id(wrapper) in self.ran]

    def runs_script(self) -> bool:
        is_script = (isinstance(module, torch.jit.ScriptModule) for module in self.ran.values())
        return self.references.has_script_function or any(is_script)

    def guard(self, out: Sequence[Tensor]) -> None:
        """Look out for a function that reads `out` by a way other than its arguments."""
        buffers = [buffer for module in self.references.modules for buffer in module.buffers(recurse=False)]
        reached = [tensor for tensor in (*self.references.tensors, *self.parameters(), *buffers) if _is_real(tensor)]
        self._at_risk = [target for target in out if any(overlap(tensor, target) for tensor in reached)]

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Note each module that this thread calls in the block."""
        if self.is_blind:
            yield
            return
        torch_private.never_compile(Watcher._on_call.__code__)
        self._remove_hook = register_module_forward_pre_hook(self._on_call).remove
        # The hook must be gone before the compiler looks, or it would be traced into the user's graph.
        remove_callback = torch_private.before_compiling(self._go_blind)
        try:
            yield
        finally:
            self._remove_hook()
            self.on_wrapper = None
            if remove_callback:
                remove_callback()

    def call_rows(self, call: Callable[[], Any], chunk: Sequence[Tensor], dim: int) -> Any:
        """Return `call()`, which runs the function on `chunk`, a part of the rows."""
        dims = [dim] if dim % chunk[0].ndim else []
        self._chunks += 1
        # Under a trace torch.compile would compile anew, and attention would leave its fast path. Unless there is a
        # reason to trace at once, the first chunk shows whether either is used.
        if dims or self._at_risk:
            traced = self._chunks == 1 and not self.is_blind
        else:
            traced = self._chunks == 2 and not self.is_blind and not torch_private.compilations()
        if not traced or self._has_fast_path():
            result = call()
            if self._at_risk and self._chunks == 1:
                self._warn_of_reading_out()
            if dims and self._chunks == 1:
                self._warn_of_convolutions(dim, chunk[0].ndim)
        else:
            with Trace(chunk, dims, self._at_risk) as trace:
                result = call()
            self.warn_of(trace, trace.spread_of(result), dims, [0])
        self.warn_of_modules()
        return result

    @contextlib.contextmanager
    def tracing(self, chunk: Sequence[Tensor], dims: Sequence[int], *, tiles: bool) -> Iterator[Trace]:
        """Trace a call whose result is not kept, and which may therefore run without its compiled code."""
        trace = Trace(chunk, dims, self._at_risk, tiles=tiles)
        with contextlib.ExitStack() as stack:
            can_run_eagerly = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
            if can_run_eagerly:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if (can_run_eagerly or not self.is_blind) and (tiles or not self._has_fast_path()):
                stack.enter_context(trace)
            yield trace

    def warn_of(self, trace: Trace, spread: Spread, dims: Sequence[int], overlaps: Sequence[float]) -> None:
        if trace.batch_norm:
            self._warn_of_batch_norm(self.batch_norm())
        if trace.reads_watched:
            self._warn_of_reading_out()
        if spread.spanned_by:
            self._warn(
                "span",
                f"{spread.spanned_by} makes each element depend on its whole tile or chunk, so results differ from "
                "the unsplit call at any overlap. Apply it to the whole input outside the function, or accept that.",
            )
        for dim, reach, given in zip(dims, spread.reach, overlaps, strict=False):
            self._warn_of_reach(dim, float(reach), given)

    def warn_of_modules(self) -> None:
        if "batch norm" not in self._said and (module := self.batch_norm()) is not None:
            self._warn_of_batch_norm(module)

    def batch_norm(self) -> nn.Module | None:
        """A BatchNorm that has taken statistics from a chunk."""
        for module, updates in self._norms:
            # The count also tells of one that was called past the hook, through `forward` or in compiled code.
            if (id(module) in self.ran or self.is_blind) if updates is None else _updates(module) != updates:
                return module
        return None

    def _on_call(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or id(module) in self.ran or threading.get_ident() != self._thread:
            return
        compiler = self._set_compiler(None)
        try:
            self._meet(module)
        finally:
            self._set_compiler(compiler)

    def _meet(self, module: nn.Module) -> None:
        self.ran[id(module)] = module
        if torch_private.is_compiled(vars(module)):
            self._go_blind()
        hides_calls = self.is_blind or isinstance(module, torch.jit.ScriptModule)
        for each in module.modules() if hides_calls else [module]:
            self.ran[id(each)] = each
            if _uses_batch_statistics(each):
                self._norms.append((each, None))
            if isinstance(each, DistributedDataParallel) and each not in self.wrappers:
                self.wrappers.append(each)
                if self.on_wrapper:
                    self.on_wrapper(each)

    def _has_fast_path(self) -> bool:
        """Whether torch's own attention may run. Its fast path gives other values for padding than its slow one."""
        modules = (*self.references.modules, *self.ran.values())
        attentions = (each.self_attn if isinstance(each, nn.TransformerEncoderLayer) else each for each in modules)
        return any(isinstance(each, nn.MultiheadAttention) and each.batch_first for each in attentions)

    def _warn_of_convolutions(self, dim: int, ndim: int) -> None:
        """Without a trace, `dim` is taken to reach the layers where it is."""
        axis = dim % ndim - 2
        for module in self.references.modules if self.is_blind else self.ran.values():
            if isinstance(module, _ConvNd) and axis >= 0 and len(module.kernel_size) == ndim - 2:
                self._warn_of_reach(dim, (module.kernel_size[axis] - module.stride[axis]) / 2, 0)

    def _warn_of_reach(self, dim: int, reach: float, given: float) -> None:
        if reach > given:
            self._warn(
                "reach",
                f"a convolution or another layer that reads neighbours is split along dim {dim} with "
                f"{f'an overlap of only {given}' if given else 'no overlap'}, so results differ from the unsplit call "
                f"at the seams. It needs at least overlap={math.ceil(reach)}; verify=True checks that it is enough.",
            )

    def _go_blind(self, *_: object) -> None:
        self.is_blind = True
        self._remove_hook()

    def _warn_of_batch_norm(self, module: nn.Module | None) -> None:
        remedy = "Put it in eval mode, or use" if getattr(module, "track_running_stats", True) else "Use"
        self._warn(
            "batch norm",
            f"{'batch_norm' if module is None else class_name(module)} takes its statistics from each chunk, as "
            f"BatchNorm does in training mode, so results differ from the unsplit call. "
            f"{remedy} LayerNorm or GroupNorm.",
        )

    def _warn_of_reading_out(self) -> None:
        self._warn(
            "out",
            "the function reaches the memory of out by a way other than its arguments, such as a closure or a "
            "parameter, so later chunks may read values that earlier ones have overwritten. Let it use a clone.",
        )

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warn(message)


def class_name(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _uses_batch_statistics(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule) and class_name(module).startswith("BatchNorm")
    if not isinstance(module, _BatchNorm) and not is_scripted:
        return False
    return module.training or getattr(module, "running_mean", None) is None


def _updates(module: nn.Module) -> int | None:
    """Rises with each batch that a BatchNorm in training mode sees. None if it does not count them."""
    counter = getattr(module, "num_batches_tracked", None)
    return torch_private.write_count(counter) if isinstance(counter, Tensor) else None


def _is_real(tensor: Any) -> bool:
    return not isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)
