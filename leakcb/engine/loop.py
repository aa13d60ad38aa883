"""What a monitor needs from whatever runs the loop. This base class serves a plain loop."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from leakcb.diagnosis.suspects import RunLength
from leakcb.model import folders
from leakcb.model.findings import LeakError

if TYPE_CHECKING:
    from leakcb.record.journal import Journal


class Driver:
    """Answers a monitor's questions about the loop, and saves or stops it."""

    repeats = False
    """Whether stages come one after another, so that growth between them is worth a look."""
    saves_together = False
    """Whether saving is a collective that needs every rank of the job."""
    owner: Callable[[], object] | None = None
    """A weak reference to the Trainer."""
    journal: Journal
    """Where leakcb's own files go. It is set when the stage opens."""

    def __init__(self, checkpoint: Callable[[], object] | None = None) -> None:
        self._checkpoint = checkpoint
        self.pass_end: tuple[str, int] | None = None
        """The phase of the iterable that is being watched, and how many of its items are still to come."""
        self.has_epochs = False

    def ranks(self) -> tuple[int, int]:
        """This process's rank, and how many there are."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        return (int(rank), int(ranks)) if rank.isdigit() and ranks.isdigit() else (0, 1)

    def default_log_dir(self, run: str) -> str | Path:
        return Path("leakcb_logs", run)

    def knows_log_dir(self) -> bool:
        """False on a rank that must learn the default folder from another."""
        return True

    def continues(self, last_axis: int) -> bool:
        """Whether this stage's curves belong with the last stage's. A new fit has an axis of its own."""
        axis = self.axis()
        return axis is None or axis >= last_axis

    def axis(self) -> int | None:
        """The step that the user's own logs show, if the loop has one."""
        return None

    def seeds(self) -> Mapping[str, object]:
        """Objects to walk first, by the name to give them."""
        return {}

    def plan(self, phase: str) -> RunLength:
        """In batches of `phase`."""
        left = self.pass_end[1] if self.pass_end and self.pass_end[0] == phase else None
        return RunLength(self.has_epochs, False, None, left if phase == "train" else None, left)

    def log(self, scalars: dict[str, float], step: int) -> None:
        """Hand the curves to the loop's other loggers."""

    def draw_in_tensorboard(self, folder: str, draw: Callable[[], object]) -> None:
        """Call `draw`, which feeds a writer of the loop's in `folder`, unless leakcb's own events are there."""
        if not folders.is_url(folder):
            if folders.absolute(folder) != self.journal.log_dir:
                draw()
        elif folder.rstrip("/") != str(self.journal.log_dir):
            self.journal.writer.submit(draw)  # TensorBoard's writer blocks its caller when the store is slow

    def can_save(self) -> bool:
        return self._checkpoint is not None

    def is_resumable(self, phase: str) -> bool:
        """Whether a checkpoint made at this step would lose nothing, such as half-accumulated gradients."""
        return True

    def save(self, log_dir: folders.AnyPath) -> str:
        """Return what to tell the user."""
        assert self._checkpoint is not None
        self._checkpoint()
        return "saved a checkpoint"

    def stop(self, finish: Callable[[], LeakError]) -> None:
        """End the run. `finish` flushes everything and gives the error to raise."""
        raise finish()
