"""`snapshot` writes the findings, the curves and the live tensors to a file. See docs/files.md."""

from __future__ import annotations

import dataclasses
import json
import pickle
from collections.abc import Mapping
from typing import Any

from leakcb.heap.census import take_census
from leakcb.model.folders import AnyPath
from leakcb.policy.actions.base import BuiltIn, Occasion
from leakcb.record import writer
from leakcb.support import torch_private

FORMAT = 1
_MAX_ROWS = 500


class Action(BuiltIn):
    """Numbers one rank's snapshots, and keeps only a few of them."""

    _count = 0

    def run(self, occasion: Occasion, options: Mapping[str, Any]) -> str | None:
        event, keep, census = occasion.event, options["keep"], take_census(occasion.seeds())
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
        if any(each.kind == "cuda" for each in self.sampler.devices) and (allocator := torch_private.cuda_snapshot()):
            files[".pickle"] = pickle.dumps(allocator, protocol=4)  # the viewer reads no later protocol
        self._count += 1
        stem = f"{self._count:04}-step{event.step}-{event.trigger}"
        written: list[AnyPath] = []
        self.journal.save(lambda folder: written.append(_write(folder / "snapshots", stem, files, keep)))
        self.journal.flush_in_step()
        if self.journal.is_remote:
            return f"sending the snapshot {stem}.json to {self.journal.log_dir}"
        return f"wrote {written[0]}" if written else None


def _write(folder: AnyPath, stem: str, files: dict[str, bytes], keep: int) -> AnyPath:
    folder.mkdir(exist_ok=True)
    for suffix, data in files.items():
        writer.replace(folder / f"{stem}{suffix}", data)
    # The first shows how it began, and the latest how it ended.
    all_ = sorted(path.name.removesuffix(".json") for path in folder.rglob("[0-9]*-step*.json"))
    for old in all_[keep > 1 : len(all_) - max(1, keep - 1)]:
        for suffix in (".json", ".pickle"):
            (folder / f"{old}{suffix}").unlink(missing_ok=True)
    return folder / f"{stem}.json"
