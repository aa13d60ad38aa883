"""The CUDA allocator's own record of who allocated what, for memory that no Python object holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from leakcb.code import source
from leakcb.model.findings import Location
from leakcb.model.gauges import Memory
from leakcb.support import cuda_private, user_code


def largest_line(device: Memory) -> Location | None:
    """The line whose allocations on `device` have the most bytes still alive."""
    if device.kind != "cuda":
        return None
    lines = active_bytes_by_line({"segments": cuda_private.segments()}, device.number)
    return source.location(*max(lines, key=lines.__getitem__), hint=True) if lines else None


def active_bytes_by_line(snapshot: Mapping[str, Any], device: int) -> Counter[tuple[str, int]]:
    """By the innermost line of the user's. Blocks from before the recording began have no stack."""
    lines: Counter[tuple[str, int]] = Counter()
    blocks = (block for segment in snapshot["segments"] if segment["device"] == device for block in segment["blocks"])
    for block in blocks:
        if not block["state"].startswith("active"):
            continue
        for frame in block.get("frames", ()):
            file = frame["filename"]
            if file.endswith((".py", ">")) and user_code.is_user_file(file):
                lines[file, frame["line"]] += block["size"]
                break
    return lines
