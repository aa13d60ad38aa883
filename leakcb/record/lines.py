"""Writes the run record: JSON lines, appended as the run goes so that it outlives a SIGKILL. See docs/files.md."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from leakcb.model.secrets import all_without_credentials
from leakcb.record import writer

FORMAT = 1
FILE_NAME = "record.jsonl"
CENSUS_REQUEST = "census.request"
"""An empty file of this name beside the record asks the job for a `census` entry."""
MAX_BYTES = 2 << 20
# The most lines of each type that compaction keeps; the types that are not here keep `_OTHERS`.
_KEPT = {"sample": 1500, "epoch": 500, "gains": 200, "holders": 8, "census": 8}
_OTHERS = 100

Entry = dict[str, Any]


def add(path: Path, entries: Iterable[Entry]) -> None:
    if writer.append(path, encode(entries)) > MAX_BYTES:
        writer.replace(path, thinned(path.read_bytes()))


def thinned(lines: bytes) -> bytes:
    entries = list(map(json.loads, lines.splitlines()))
    return encode(_compact(entries))


def _compact(entries: list[Entry]) -> list[Entry]:
    """Thin each type of entry evenly over time. The last entry of each of the latest findings always stays."""
    by_type: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        by_type.setdefault(entry["type"], []).append(index)
    last_of_each_finding = {entries[index]["id"]: index for index in by_type.get("finding", [])}
    kept = set(list(last_of_each_finding.values())[-_OTHERS:])
    for kind, indices in by_type.items():
        most = _KEPT.get(kind, _OTHERS)
        if len(indices) <= most:
            kept.update(indices)
            continue
        start = entries[indices[0]]["time"]
        end = entries[indices[-1]]["time"]
        bucket_seconds = max(end - start, 1e-6) / most
        last_in_bucket = {(entries[index]["time"] - start) // bucket_seconds: index for index in indices}
        kept.update([indices[0], *last_in_bucket.values()])
    return [entries[index] for index in sorted(kept)]


def encode(entries: Iterable[Entry]) -> bytes:
    # Samples are most of the entries, and have only numbers.
    masked = (entry if entry["type"] == "sample" else all_without_credentials(entry) for entry in entries)
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in masked).encode()
