"""Trial calls of the user's function, which leave no trace."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from leakcb.chunking.callee import uncompiled
from leakcb.chunking.checks import aliasing, rounding
from leakcb.chunking.checks.guard import TrialGuard
from leakcb.chunking.checks.refusal import AMONG_THE_INPUTS, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.state import RandomState, SavedModules, SavedVariables
from leakcb.chunking.checks.tape import Tape
from leakcb.chunking.checks.watcher import Watcher
from leakcb.chunking.loop import Job, free_leftovers
from leakcb.chunking.modules import bypassing
from leakcb.support.oom_errors import is_out_of_memory
from leakcb.support.signals import pass_on_signals

T = TypeVar("T")
_MakeWatcher = Callable[[list[Tensor]], Watcher]

# A check of a function that waits for other ranks makes a multiple of this many calls.
_CALLS_IN_STEP = 32


class TrialMode(enum.Enum):
    """How a trial is run. Each is closer to a real call than the one before, for functions that fail otherwise."""

    #: Watched, without noise, and without keeping anything for backward.
    LIGHT = enum.auto()
    WATCHED = enum.auto()
    PLAIN = enum.auto()


@dataclasses.dataclass
class Trial:
    result: Any
    #: It has seen nothing if the function could not be watched.
    watcher: Any
    #: See `TrialGuard.prefixes`.
    prefixes: set[int | None]


class _FoundWrapper(BaseException):
    """Ends a trial before a DDP wrapper that was not known of waits for the other ranks."""


class Trials:
    """Runs the function on copies. Random state, modules and gradients are put back after each series of calls."""

    def __init__(self, job: Job[Any]) -> None:
        self.callee = job.callee
        self.batch = job.batch
        self.mode = TrialMode.LIGHT
        #: What the function gets in the place of the columns that are not split, by path.
        self.stand_ins: Mapping[str, Any] = {}
        #: Whether any series has drawn random numbers.
        self.is_random = False
        #: The state in which the last series left the generators.
        self.random_state: object = None
        self._guard = TrialGuard(job.buffer.given, self.callee.parameters())
        self._is_sharded = self.callee.is_sharded
        self._calls = 0
        self._variables = SavedVariables(self.callee.references)
        self._restores_variables = False

    @contextlib.contextmanager
    def series(self) -> Iterator[None]:
        """Calls in this block see each other's effects, as real chunks do."""
        callee = self.callee
        self._saved_modules = [SavedModules(callee.modules.values())]
        with contextlib.ExitStack() as self._undo:
            self._undo.callback(self._restore, RandomState(callee.references.generators, callee.devices))
            # FSDP fills and swaps its weights as it goes, and keeps track of that, so its writes are not undone.
            self._guard.undo = contextlib.ExitStack() if self._is_sharded else self._undo
            # DDP's other ranks need not make these calls.
            self._undo.enter_context(bypassing(callee.wrappers))
            self._undo.enter_context(uncompiled())
            if not callee.references.compiled:  # A compiled module warns of global hooks.
                self._undo.enter_context(callee.finding_modules(self._on_new_module))
            yield

    def run(self, rows: Sequence[int], watch: _MakeWatcher = Tape, *, noisy: bool = False, jitter: float = 0) -> Trial:
        """Call the function on these rows, within a series. `jitter` changes their values by that share."""
        return self.call(functools.partial(self._copies, rows, jitter), watch, rows, noisy)

    def call(
        self, copies: Callable[[], list[Tensor]], watch: _MakeWatcher, rows: Sequence[int] = (), noisy: bool = False
    ) -> Trial:
        """Call the function on `copies()`, within a series, under the watcher that `watch` makes for them."""
        batch = self.batch
        chunk = copies()
        sizes = [chunk[0].size(dim) for dim in batch.dims] if chunk else [len(rows)]
        lengths = () if batch.is_loaded else set(zip(batch.lengths, sizes, strict=True))
        is_light = self.mode is TrialMode.LIGHT
        self._guard.begin(chunk, lengths, without_noise=is_light and not noisy)
        watcher = watch(chunk)
        watcher.run = self._guard.run
        self._calls += 1
        try:
            with contextlib.ExitStack() as stack:
                if is_light and torch.is_grad_enabled():
                    stack.enter_context(self._saving_nothing())
                if self.mode is not TrialMode.PLAIN and self.callee.can_be_watched():
                    stack.enter_context(watcher)
                result = batch.call(self.callee.fn, chunk, rows, stand_ins=self.stand_ins)
        except _FoundWrapper:
            self._undo.enter_context(bypassing(self.callee.wrappers))
            return self.call(copies, watch, rows, noisy)
        except ValueError:
            if self._guard.uses_batch_statistics:  # BatchNorm does not even accept one row.
                raise self.batch_norm_refusal() from None
            raise
        return Trial(result, watcher, self._guard.prefixes)

    def attempt(self, work: Callable[..., T], *args: Any, keep_frames: bool = False) -> T | Exception:
        """The result of `work(*args)`, or the error that the function raised in it, without that call's tensors.

        With `keep_frames`, which suits an error that the user may get to debug, only a lack of memory frees them.
        An error whose frames were cleared must not pass through another attempt, as it looks like a signal handler's.
        """
        try:
            return work(*args)
        except (Refusal, Unrepeatable):
            raise
        except Exception as error:
            pass_on_signals(error)
            lacks_memory = is_out_of_memory(error)
            if lacks_memory or not keep_frames:
                traceback.clear_frames(error.__traceback__)
            if lacks_memory:
                free_leftovers(self.callee.devices)
            return error

    def failure(self, rows: Sequence[int]) -> Exception | None:
        """The error that the function raises on these rows, if any."""
        with self.series():
            outcome = self.attempt(self.run, rows)
        return outcome if isinstance(outcome, Exception) else None

    def keep_step(self, rows: Sequence[int]) -> bool:
        """Make as many calls as the other ranks, if those take part in each. Return whether they do."""
        communicates = self._is_sharded or self._guard.communicates
        while communicates and self._calls % _CALLS_IN_STEP:
            self.failure(rows)
        return communicates

    def tolerance(self, *results: Tensor) -> float:
        """The relative difference that rounding explains in what the trials have computed."""
        # The weights' dtypes stand for what scripted code computes unseen.
        dtypes = {tensor.dtype for tensor in (*results, *self._guard.weights, *self.batch.tensors)}
        devices = {result.device for result in results}
        return rounding.tolerance(dtypes | self._guard.dtypes, devices | self.callee.devices)

    def restore_variables(self) -> bool:
        """Put the function's variables back, now and after each later series. False if that would be nothing new.

        This is done only for a function whose result turns out to depend on its earlier calls.
        """
        if self._restores_variables or not self._variables.have_changed():
            return False
        self._variables.restore()
        self._restores_variables = True
        return True

    def refuse_what_was_seen(self) -> None:
        """Refuse what the trials so far have done that is wrong whatever the values are."""
        if self._guard.uses_batch_statistics:
            raise self.batch_norm_refusal()
        arrays = self.callee.references.named_arrays
        if self._guard.reads_out or aliasing.any_overlap(arrays, self._guard.out):
            raise depends_on_split(
                "the function reaches the memory of out by a way other than its arguments, such as a closure or a "
                "parameter, so later chunks would read what earlier ones have written",
                "Let it use a clone",
            )

    def refuse_prefixes(self, whole: Trial, later_part: Trial) -> None:
        if whole.prefixes & later_part.prefixes:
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

    def _copies(self, rows: Sequence[int], jitter: float) -> list[Tensor]:
        copies = []
        for copy, tensor in zip(self.batch.take(rows), self.batch.tensors, strict=True):
            if jitter and copy.is_floating_point():
                copy = copy * (1 + jitter)
            if tensor.requires_grad and torch.is_grad_enabled():
                copy = copy.requires_grad_().clone()  # The clone is no leaf, so the function may change it in place.
            copies.append(copy)
        return copies

    def _saving_nothing(self) -> contextlib.AbstractContextManager[Any]:
        # FSDP expects a backward after each forward that has a graph.
        if self._is_sharded:
            return torch.no_grad()
        return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unavailable)

    def _on_new_module(self, module: nn.Module) -> None:
        self._saved_modules.append(SavedModules([module]))
        self._guard.weights += module.parameters(recurse=False)
        if isinstance(module, DistributedDataParallel):
            raise _FoundWrapper

    def _restore(self, random_state: RandomState) -> None:
        self.random_state = RandomState(self.callee.references.generators, self.callee.devices).comparable()
        for saved in self._saved_modules:
            saved.restore_buffers()
        if self._restores_variables:
            self._variables.restore()
        # What a lazy module has drawn for its weights, the first real chunk would have drawn.
        if any(saved.have_grown() for saved in self._saved_modules):
            return
        if not self._is_sharded:
            for saved in self._saved_modules:
                saved.attributes.restore()
        if self.random_state != random_state.comparable():
            self.is_random = True
            random_state.restore()


def _unavailable(_: object) -> Tensor:
    raise RuntimeError("a trial keeps nothing for backward")


def _class_name(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
