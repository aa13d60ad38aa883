"""Asks a running DataLoader worker to inspect itself, and reads its answers.

The request goes through the worker's own queue of indices, so it reaches a spawned worker as well as a forked one, and
a worker that is never asked has nothing of leakcb's in it.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.queues
import multiprocessing.util
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from leakcb.heap import tracked
from leakcb.heap.objects import Reader, is_a
from leakcb.model.evidence import Evidence
from leakcb.probes import workers

# Unpickling the request runs this. The worker's loop takes `Empty` for a wait that has timed out, and waits again.
_ON_ARRIVAL = """
import contextlib, queue
with contextlib.suppress(Exception):
    from leakcb.engine.in_worker import attach
    attach(folder, only_epoch)
raise queue.Empty
"""
_FILE_NAME = "answer"
# An inspection holds up the worker's next batch, which must not pass for a worker that hangs.
_LEAST_TIMEOUT_SECONDS = 30
# Going through more objects than this would be too long a pause.
_MOST_BLOCKS = 40_000_000


class Answer(NamedTuple):
    """A worker's latest inspection. Its steps are that worker's batches."""

    evidence: tuple[Evidence, ...] = ()
    is_settled: bool = False
    live_share: float = 1.0
    """How much of what the worker has mapped since it was asked is in use."""


class Loader(NamedTuple):
    """A DataLoader's running workers. It refers to the data set, so it must not be kept."""

    dataset: object
    queues: dict[int, Any]
    """By the worker's process id."""
    persistent: bool
    timeout: float


class _Call(NamedTuple):
    """Is unpickled as the result of the call."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


class Link:
    """The way to one worker, which stops inspecting once this has been dropped."""

    def __init__(self, loader: Loader, pid: int, *, only_epoch: bool) -> None:
        self.pid = pid
        self.workers = len(loader.queues)
        self.persistent = loader.persistent
        self.dataset_id = id(loader.dataset)
        self._folder = tempfile.mkdtemp(prefix="leakcb-")
        # Unlike a `weakref.finalize`, this does nothing in a forked child.
        multiprocessing.util.Finalize(self, shutil.rmtree, (self._folder, True), exitpriority=0)
        request = {"folder": self._folder, "only_epoch": only_epoch or not loader.persistent}
        loader.queues[pid].put(_Call(exec, (_Call(compile, (_ON_ARRIVAL, "<leakcb>", "exec")), request)))

    @property
    def is_alive(self) -> bool:
        return self.pid in workers.daemon_children()

    def read(self) -> Answer:
        try:
            answer: Answer = pickle.loads(Path(self._folder, _FILE_NAME).read_bytes())
        except FileNotFoundError:
            return Answer()
        return answer


def send(folder: str, answer: Answer) -> None:
    """In the worker. The file is replaced in one step, so that it is never read in part."""
    partial = Path(folder, "partial")
    with contextlib.suppress(FileNotFoundError):  # The link has just been dropped.
        partial.write_bytes(pickle.dumps(answer))
        partial.replace(Path(folder, _FILE_NAME))


def can_be_asked(loader: Loader) -> bool:
    has_time = not loader.timeout or loader.timeout >= _LEAST_TIMEOUT_SECONDS
    return has_time and all(is_a(each, multiprocessing.queues.Queue) for each in loader.queues.values())


def running_loaders() -> list[Loader]:
    """An instance refers to its class. Asking for those writes to no object, so it makes no worker copy a page."""
    classes = tracked.loader_classes()
    referrers = gc.get_referrers(*tracked.family_of(*classes)) if sys.getallocatedblocks() < _MOST_BLOCKS else []
    loaders = []
    for variables in map(Reader().variables, tracked.instances(referrers, *classes)):
        if variables.get("_index_queues") and not variables.get("_shutdown"):
            pids = (worker.pid for worker in variables["_workers"])
            queues = dict(zip(pids, variables["_index_queues"], strict=False))
            loaders.append(
                Loader(variables["_dataset"], queues, variables["_persistent_workers"], variables["_timeout"])
            )
    return loaders
