"""`snapshot` writes the findings, the curves and the live tensors to a file. See docs/files.md."""

from __future__ import annotations

import dataclasses
import json
import pickle
from collections.abc import Mapping
from typing import Any

from leakcb.heap.census import take_census
from leakcb.model.folders import AnyPath
from leakcb.policy.actions.base import ActionContext, BuiltIn
from leakcb.record import writer
from leakcb.support import cuda_private

FORMAT = 1
_MAX_ROWS = 500


class Snapshot(BuiltIn):
    """Numbers one rank's snapshots, and keeps only a few of them."""

    _count = 0

    def run(self, context: ActionContext, options: Mapping[str, Any]) -> str | None:
        event = context.event
        census = take_census(context.seeds())
        content = {
            "format": FORMAT,
            "trigger": event.trigger,
            "step": event.step,
            "rank": self.journal.rank,
            "findings": [dataclasses.asdict(finding) for finding in event.findings],
            "curves": self.journal.curve,
            "tensors": [dataclasses.asdict(row) for row in census.rows[:_MAX_ROWS]],
            "notes": census.notes,
        }
        files = {".json": json.dumps(content, indent=1).encode()}
        uses_cuda = any(memory.kind == "cuda" for memory in self.sampler.devices)
        allocator = uses_cuda and cuda_private.snapshot()
        if allocator:
            files[".pickle"] = pickle.dumps(allocator, protocol=4)  # PyTorch's viewer reads no later protocol.
        self._count += 1
        stem = f"{self._count:04}-step{event.step}-{event.trigger}"
        written: list[AnyPath] = []
        self.journal.save(lambda folder: written.append(_write(folder / "snapshots", stem, files, options["keep"])))
        self.journal.flush_in_step()
        if self.journal.is_remote:
            return f"sending the snapshot {stem}.json to {self.journal.log_dir}"
        return f"wrote {written[0]}" if written else None


def _write(folder: AnyPath, stem: str, files: dict[str, bytes], keep: int) -> AnyPath:
    folder.mkdir(exist_ok=True)
    for suffix, data in files.items():
        writer.replace(folder / f"{stem}{suffix}", data)
    stems = sorted(path.name.removesuffix(".json") for path in folder.rglob("[0-9]*-step*.json"))
    # The first shows how the trouble began, and the latest how it ended.
    unwanted = stems[1 : 1 - keep] if keep > 1 else stems[:-1]
    for old in unwanted:
        for suffix in (".json", ".pickle"):
            (folder / f"{old}{suffix}").unlink(missing_ok=True)
    return folder / f"{stem}.json"
