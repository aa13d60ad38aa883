"""`LeakMonitor`: the public face of the loop, and the part of it that runs at every step."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, TypeVar

from torch.compiler import is_compiling

from leakcb.cluster.child_findings import Relay
from leakcb.engine import excepthook
from leakcb.engine.loop import Driver
from leakcb.engine.run import Run
from leakcb.engine.supervisor import Supervisor
from leakcb.model import folders
from leakcb.model.findings import Finding
from leakcb.policy.loading import PolicySource, load_policy
from leakcb.support import switches
from leakcb.support.internal_errors import InternalErrors
from leakcb.support.oom_errors import is_out_of_memory, is_out_of_shared_memory

T = TypeVar("T")
_PHASES = ("train", "val", "test", "predict")
_OOM_QUIET_SECONDS, _OOM_TRIAL_STEPS = 30.0, 5


class LeakMonitor:
    """Watches a plain loop. Call `step()` after each batch and `epoch_end()` after each epoch, or use `watch()`.

    Args:
        policy: A preset's name, a YAML file's path, a mapping or a `DictConfig`.
        log_dir: The folder or fsspec URL for the curves and the run record; by default `leakcb_logs/<run id>`.
        checkpoint: Saves the loop's state, for the `checkpoint` action. It takes no arguments, and runs on every rank.
        **overrides: Policy keys, which go on top of `policy`.
    """

    def __init__(
        self,
        policy: PolicySource = "warn",
        *,
        log_dir: str | os.PathLike[str] | None = None,
        checkpoint: Callable[[], object] | None = None,
        **overrides: Any,
    ) -> None:
        if checkpoint is not None and not callable(checkpoint):
            raise TypeError(f"checkpoint is {checkpoint!r}; pass a function that saves the loop's state")
        self._policy = load_policy(policy, **overrides)
        self._log_dir = None if log_dir is None else folders.absolute(log_dir)
        self._checkpoint = checkpoint
        self._inherited: list[Finding] = []
        self._relay: Relay | None = None
        self._reset()
        if not self._disabled:
            excepthook.listen(self)
            switches.announce(self)

    @property
    def findings(self) -> list[Finding]:
        """What has been told so far: standing findings first, the weightiest first."""
        own = self._run.ledger.findings if self._run else self._inherited
        return self._relay.merged(own) if self._relay and self._supervisor is None else list(own)

    def step(self, phase: str = "train") -> None:
        """Mark the end of one batch of `train`, `val`, `test` or `predict`. Raises `LeakError` on `abort`."""
        if is_compiling():  # inside a compiled function, anything more would break its graph
            return
        supervisor = self._supervisor
        if supervisor is None or supervisor.ended:
            supervisor = self._begin("loop", self._loop)
            if supervisor is None:
                return
        stage = supervisor.stage
        if phase != stage.phase:
            _check(phase)
            stage.phase, stage.passes = phase, stage.passes + (phase == "train")
        if phase == "train":
            stage.train_steps += 1
        stage.steps += 1
        if stage.steps >= stage.due_step or perf_counter() >= stage.due_time:
            if os.getpid() == supervisor.run.pid:
                supervisor.advance(phase)
            else:  # a forked child must not write to its parent's files
                self._reset()

    def epoch_end(self) -> None:
        """Mark the end of a training epoch."""
        if not is_compiling() and self._supervisor:
            self._supervisor.epoch_end()

    def watch(self, iterable: Iterable[T], phase: str = "train") -> Iterable[T]:
        """Iterate, calling `step(phase)` after each item and, for `train`, `epoch_end()` at the end. Keeps `len()`."""
        _check(phase)
        return (_SizedWatch if isinstance(iterable, Sized) else _Watch)(self, iterable, phase)

    def close(self) -> None:
        """Give the final verdict and flush the files. `with` does this, and so does the interpreter's exit."""
        self._end("finished")

    def __enter__(self) -> LeakMonitor:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._fail(error)
            self._end("error")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the policy and the findings so far, and watches on its own."""
        kept = {name: vars(self)[name] for name in ("_policy", "_log_dir", "_checkpoint", "_relay")}
        return {**kept, "_inherited": self.findings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    def _reset(self) -> None:
        self._disabled = switches.is_disabled()
        self._faults = InternalErrors()
        self._loop = Driver(self._checkpoint)
        self._standby: tuple[str, Driver] = ("loop", self._loop)
        """The stage to open for an out-of-memory error that comes before any step."""
        self._run: Run | None = None
        self._supervisor: Supervisor | None = None
        self._at_exit: Any = None
        self._explained_at = float("-inf")

    def _begin(self, name: str, driver: Driver, *, alone: bool = False) -> Supervisor | None:
        """Open a stage. `alone` is for one that the other ranks may not be opening."""
        if self._run and self._run.pid != os.getpid():
            self._reset()
        if self._disabled:
            return None
        # A Trainer's stage that is still open was left by an error that someone caught.
        self._end("finished" if self._supervisor and self._supervisor.driver is self._loop else "error")
        with self._faults.contained("starting"):
            self._run = self._run or Run(self._policy, self._log_dir, driver, self._faults)
            self._supervisor = Supervisor(name, self._run, driver, alone=alone)
            self._at_exit = weakref.finalize(self, self._supervisor.end, "finished", walk=False)
            excepthook.listen(self)
            switches.announce(self)
        self._disabled = self._supervisor is None  # a start that failed would fail at every step
        return self._supervisor

    def _end(self, outcome: str) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if self._standby[1] is self._loop:
            excepthook.forget(self)
        if supervisor:
            self._at_exit.detach()
            supervisor.end(outcome)
            if self._relay and supervisor.run.pid == os.getpid():
                with self._faults.contained("passing the findings to the parent process"):
                    self._relay.send(supervisor.run.rank, supervisor.run.ledger.findings)

    def _is_watching(self) -> bool:
        return self._supervisor is not None and not self._supervisor.ended and self._supervisor.run.pid == os.getpid()

    def _fail(self, error: BaseException, stage: tuple[str, Driver] | None = None) -> None:
        """An error is passing through. It is never changed, kept or swallowed."""
        excepthook.release_reserve()
        with self._faults.contained("closing"):
            oom = is_out_of_memory(error) or is_out_of_shared_memory(error)
            if oom:
                self._explain(error, stage or self._standby)
            if self._supervisor:
                self._end("oom" if oom else "error")

    def _explain(self, error: BaseException, stage: tuple[str, Driver]) -> None:
        supervisor = self._supervisor if self._is_watching() else None
        # A batch-size finder runs out of memory on purpose, many times over, in a stage's first steps.
        early = supervisor is None or supervisor.stage.steps < _OOM_TRIAL_STEPS
        retried = early and perf_counter() < self._explained_at + _OOM_QUIET_SECONDS
        if not excepthook.is_new(error) and supervisor is None:
            return
        if not retried and (supervisor := supervisor or self._begin(*stage, alone=True)):
            self._explained_at = perf_counter()
            supervisor.explain_oom(error)


def _check(phase: str) -> None:
    if phase not in _PHASES:
        raise ValueError(f"phase is {phase!r}; pass one of {', '.join(map(repr, _PHASES))}")


class _Watch(Generic[T]):
    def __init__(self, monitor: LeakMonitor, iterable: Iterable[T], phase: str) -> None:
        self._monitor, self._iterable, self._phase = monitor, iterable, phase

    def __iter__(self) -> Iterator[T]:
        monitor, phase = self._monitor, self._phase
        monitor._loop.has_epochs |= phase == "train"
        try:
            left = len(self._iterable)  # type: ignore[arg-type]
        except TypeError:  # a DataLoader over a stream has the method but no length
            left = None
        for item in self._iterable:
            # Handed over, not kept: `del batch` in the user's loop must free it.
            box = [item]
            del item
            yield box.pop()
            if left is not None:
                left -= 1
                monitor._loop.pass_end = (phase, left)
            monitor.step(phase)
        if phase == "train":
            monitor.epoch_end()


class _SizedWatch(_Watch[T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]
