"""Trial calls of the user's function, which leave no trace."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.batch import Batch
from leakcb.chunking.callee import Callee, uncompiled
from leakcb.chunking.checks import aliasing, rounding
from leakcb.chunking.checks.refusal import AMONG_THE_INPUTS, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.state import FunctionVariables, ModuleState, RandomState
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.checks.watcher import Runner
from leakcb.chunking.checks.witness import Witness
from leakcb.chunking.loop import free_leftovers
from leakcb.chunking.modules import bypassing
from leakcb.support.oom_errors import is_out_of_memory
from leakcb.support.signals import pass_on_signals

T = TypeVar("T")

# A check of a function that waits for other ranks makes a multiple of this many calls.
_CALLS_IN_STEP = 32

_Watch = Callable[[list[Tensor], Runner], Any]


class Manner(enum.IntEnum):
    """How a trial is run. Each is closer to a real call than the one before, for functions that fail otherwise."""

    #: Without noise, and without keeping anything for backward.
    LIGHT = 0
    WATCHED = 1
    PLAIN = 2


@dataclasses.dataclass
class Trial:
    result: Any
    #: A tape, or whichever mode was asked for. It has seen nothing if the function could not be watched.
    mode: Any
    witness: Witness


class _MetWrapper(BaseException):
    """Ends a trial before a DDP wrapper that no reference led to waits for the other ranks."""


class Trials:
    """Runs the function on copies. Random state, modules and gradients are put back after each series of calls."""

    def __init__(self, callee: Callee, batch: Batch, out: Sequence[Tensor] = ()) -> None:
        self.callee, self.batch, self._out = callee, batch, out
        self.manner = Manner.LIGHT
        #: Stand-ins for the columns that are not split.
        self.whole: Mapping[str, Any] = {}
        #: Whether any series has drawn random numbers.
        self.is_random = False
        #: The state in which the last series left the generators.
        self.random_state: RandomState | None = None
        #: Whether other ranks take part in each call.
        self.communicates = self._is_sharded = callee.is_sharded
        self._calls = 0
        self._dtypes: set[torch.dtype] = set()
        self._variables = FunctionVariables(callee.references)
        self._restores_variables = False
        self._undo = contextlib.ExitStack()
        self._modules: list[ModuleState] = []
        self._weights = callee.parameters()

    @contextlib.contextmanager
    def series(self) -> Iterator[None]:
        """Calls in this block see each other's effects, as real chunks do."""
        callee = self.callee
        before = RandomState(callee.references.generators, callee.devices)
        self._modules = [ModuleState(module) for module in callee.modules.values()]
        with contextlib.ExitStack() as self._undo:
            self._undo.callback(self._restore, before)
            # DDP's other ranks need not make these calls.
            self._undo.enter_context(bypassing(callee.wrappers))
            self._undo.enter_context(uncompiled())
            if not callee.references.compiled:  # A compiled module warns of global hooks.
                self._undo.enter_context(callee.meeting(self._on_module))
            yield

    def run(self, rows: Sequence[int], watch: _Watch = Tape, *, silent: bool = True, jitter: float = 0) -> Trial:
        """Call the function on these rows, within a series. `jitter` changes their values by that share."""
        return self.call(lambda: self._copies(rows, jitter), watch, rows=rows, silent=silent)

    def call(
        self,
        copies: Callable[[], list[Tensor]],
        watch: _Watch,
        *,
        rows: Sequence[int] = (),
        silent: bool = True,
    ) -> Trial:
        """Call the function on `copies()`, within a series, under the mode that `watch` makes."""
        batch, callee, chunk = self.batch, self.callee, copies()
        sizes = [chunk[0].size(dim) for dim in batch.dims] if chunk else [len(rows)]
        witness = Witness(
            chunk,
            # FSDP fills and swaps its weights as it goes, and keeps track of that.
            contextlib.ExitStack() if self._is_sharded else self._undo,
            lengths=() if batch.is_loaded else set(zip(batch.lengths, sizes, strict=True)),
            out=self._out,
            weights=self._weights,
            silent=silent and self.manner is Manner.LIGHT,
        )
        mode = watch(chunk, witness.run)
        self._calls += 1
        try:
            with contextlib.ExitStack() as stack:
                if self.manner is Manner.LIGHT and torch.is_grad_enabled():
                    stack.enter_context(self._saving_nothing())
                if self.manner is not Manner.PLAIN and callee.can_be_watched():
                    stack.enter_context(mode)
                result = batch.call(callee.fn, chunk, rows, whole=self.whole)
        except _MetWrapper:
            self._undo.enter_context(bypassing(callee.wrappers))
            return self.call(copies, watch, rows=rows, silent=silent)
        except ValueError:
            if not witness.batch_norm:
                raise
            result = None  # BatchNorm does not even accept one row.
        self._dtypes |= witness.dtypes
        self.communicates |= witness.communicates
        if witness.batch_norm and result is None:
            raise self.batch_norm_refusal()
        return Trial(result, mode, witness)

    def attempt(self, work: Callable[[], T]) -> T | Exception:
        """The result of `work`, or the error that the function raised in it, without that call's tensors."""
        try:
            return work()
        except (Refusal, Unrepeatable):
            raise
        except Exception as error:
            pass_on_signals(error)
            traceback.clear_frames(error.__traceback__)
            if is_out_of_memory(error):
                free_leftovers(self.callee.devices)
            return error

    def failure(self, rows: Sequence[int]) -> Exception | None:
        """The error that the function raises on these rows, if any."""
        with self.series():
            outcome = self.attempt(lambda: self.run(rows))
        return outcome if isinstance(outcome, Exception) else None

    def keep_step(self, rows: Sequence[int]) -> None:
        """Make as many calls as the other ranks, if those wait for each. How many are needed depends on the data."""
        while self.communicates and self._calls % _CALLS_IN_STEP:
            self.failure(rows)

    def refuse_what_was_seen(self, trial: Trial) -> None:
        """Some calls are wrong whatever the sample's values."""
        if trial.witness.batch_norm:
            raise self.batch_norm_refusal()
        arrays = self.callee.references.named_arrays
        if trial.witness.reads_out or any(aliasing.overlap(each, target) for each in arrays for target in self._out):
            raise depends_on_split(
                "the function reaches the memory of out by a way other than its arguments, such as a closure or a "
                "parameter, so later chunks would read what earlier ones have written",
                "Let it use a clone",
            )

    def refuse_prefixes(self, whole: Trial, later_part: Trial) -> None:
        if whole.witness.prefixes & later_part.witness.prefixes:
            name = next(iter(self.batch.unsplit_arguments()), "a tensor that the function refers to")
            raise depends_on_split(
                f"{name} has one entry a row but is not split, so each chunk takes the first entries",
                AMONG_THE_INPUTS,
            )

    def refuse_unsplit_argument(self, error: Exception | None) -> None:
        """Name the likely cause of an error that the function raises on a chunk, if there is one."""
        names = self.batch.unsplit_arguments()
        if names and isinstance(error, RuntimeError | ValueError | IndexError | AssertionError):
            raise Refusal(
                f"the function fails on a chunk ({error}), and {names[0]} is as long as the inputs but is not split. "
                f"{AMONG_THE_INPUTS}, if it has one entry a row."
            ) from error

    def batch_norm(self) -> nn.Module | None:
        """A module that would take its statistics from each chunk."""
        for module in self.callee.modules.values():
            is_norm = isinstance(module, _BatchNorm) or _class_name(module).startswith("BatchNorm")
            if is_norm and (module.training or getattr(module, "running_mean", None) is None):
                return module
        return None

    def batch_norm_refusal(self, prefix: str = "") -> Refusal:
        module = self.batch_norm()
        name = "batch_norm" if module is None else _class_name(module)
        remedy = "Put it in eval mode, or use" if getattr(module, "track_running_stats", True) else "Use"
        cause = f"{prefix}{name} takes its statistics from each chunk"
        return depends_on_split(cause, f"{remedy} LayerNorm or GroupNorm")

    def tolerance(self, *results: Tensor) -> float:
        """The relative difference that rounding explains in what the trials have computed."""
        # The weights stand in for what scripted code computes unseen.
        tensors = (*results, *self._weights, *self.batch.tensors)
        dtypes = {*self._dtypes, *(tensor.dtype for tensor in tensors)}
        return rounding.tolerance(dtypes, {*self.callee.devices, *(result.device for result in results)})

    def restore_variables(self) -> bool:
        """Put the function's variables back, now and after each series. False if that is nothing new."""
        is_new = not self._restores_variables and self._variables.restore()
        self._restores_variables |= is_new
        return is_new

    def _copies(self, rows: Sequence[int], jitter: float) -> list[Tensor]:
        copies = self.batch.take(rows)
        if jitter:
            copies = [copy * (1 + jitter) if copy.is_floating_point() else copy for copy in copies]
        if not torch.is_grad_enabled():
            return copies
        # The clone is no leaf, so the function may change it in place.
        pairs = zip(copies, self.batch.tensors, strict=True)
        return [copy.requires_grad_().clone() if tensor.requires_grad else copy for copy, tensor in pairs]

    def _saving_nothing(self) -> contextlib.AbstractContextManager[Any]:
        # FSDP expects a backward after each forward that has a graph.
        if self._is_sharded:
            return torch.no_grad()
        return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unavailable)

    def _on_module(self, module: nn.Module) -> None:
        self._modules.append(ModuleState(module))
        self._weights += module.parameters(recurse=False)
        if isinstance(module, DistributedDataParallel):
            raise _MetWrapper

    def _restore(self, before: RandomState) -> None:
        self.random_state = RandomState(self.callee.references.generators, self.callee.devices)
        for state in self._modules:
            state.restore_buffers()
        if self._restores_variables:
            self._variables.restore()
        # What a lazy module drew for its weights, the first real chunk would have drawn.
        if not any(state.has_grown() for state in self._modules):
            for state in () if self._is_sharded else self._modules:
                state.restore_attributes()
            if self.random_state != before:
                self.is_random = True
                before.restore()


def _unavailable(_: object) -> Tensor:
    raise RuntimeError("a trial keeps nothing for backward")


def _class_name(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
