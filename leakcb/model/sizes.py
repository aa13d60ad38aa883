"""Byte counts, to and from the text that people write."""

from __future__ import annotations

import math
import re

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d[\d_]*(?:\.\d*)?(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_bytes(value: object) -> int:
    """Read `512MB`, `1.5 GiB`, `8G`, `1e9` or a number. `GB` is decimal; `GiB` and `G`, as in SLURM, are binary."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary, suffix = match.groups()
        size = float(number.replace("_", ""))
        if prefix:
            base = 1000 if suffix and not binary else 1024
            size *= base ** ("kmgt".index(prefix.lower()) + 1)
        if math.isfinite(size) and size >= 1:
            return round(size)
    raise ValueError(f"{value!r} is not a size; write it like 512MB, 1.5GiB or 1e9")


def format_bytes(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            decimals = 0 if abs(size) >= 100 * unit else 1
            return f"{size / unit:,.{decimals}f} {name}"
    return f"{size:.0f} B"
