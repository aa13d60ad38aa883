"""Turns a record file into checked entries. The file may come from anywhere, so nothing in it is trusted."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from leakcb.model.folders import AnyPath, RemotePath
from leakcb.model.secrets import without_credentials
from leakcb.model.sizes import KIB, MIB, format_bytes
from leakcb.record.lines import FORMAT, Entry

MAX_FILE_BYTES = 16 * MIB
MAX_LINES = 100_000
MAX_LINE_BYTES = 256 * KIB
MAX_DEPTH = 16
_MAX_TEXT = 1000
_MAX_NUMBER = 1e30
_KILLED = re.compile(rb'\{"type": ?"killed"')
_BRACKETS = re.compile(rb"[][{}]")

# A tuple lists alternatives, `[shape]` is a list, and a field that may be None may be absent.
_LOCATION = ({"file": str, "line": int, "source": str, "hint": (bool, None), "cell": (int, None)}, None)
_FINDING = {
    "status": ("growing", "leak", "resolved"),
    **dict.fromkeys(("cause", "memory", "explanation", "fix", "contents"), str),
    **dict.fromkeys(("bytes_per_step", "since_step", "rank"), int),
    "holder": (str, None),
    "location": _LOCATION,
    "steps_to_oom": (int, None),
    "seconds_to_oom": (float, None),
    "finishes_first": (bool, None),
    "unit": (str, None),
    **dict.fromkeys(("bytes_per_unit", "runs_to_oom", "total_bytes_per_unit"), (int, None)),
    "speeds_up": (bool, None),
}
_HOLDER = {"holder": str, "device": str, "kind": str, "tensors": int, "bytes": float}
_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"format": int, "run": str, "rank": int, "ranks": int, "attempt": int, "host": str, "pid": int},
    "stage": {"name": str},
    "sample": {"values": dict},
    "epoch": {"epoch": int},
    "finding": {"id": int, "finding": _FINDING, "context": [[(int, str)]]},
    "action": {"trigger": str, "action": str, "result": str},
    "holders": {"holders": [_HOLDER]},
    "runs": {"number": int, "memories": [{"memory": str, "limit": (float, None), "levels": [[float]]}]},
    "unit": {"name": ("step", "request", "minute")},
    "census": {"holders": [_HOLDER], "notes": [str]},
    "unexplained": {"memory": str, "bytes": float},
    "leaks_at_end": {"ids": [int]},
    "missing": {"subject": str},
    "oom": {
        **dict.fromkeys(("verdict", "message"), str),
        **dict.fromkeys(("cause", "memory"), (str, None)),
        "asked": (int, None),
        "parts": ([{"name": str, "kind": str, "bytes": int}], None),
    },
    "killed": {"signal": (int, None), "location": _LOCATION, "used": (float, None), "limit": (float, None)},
    "end": {"outcome": str},
}
_SHAPES = {
    kind: {"time": float, **({} if kind == "start" else {"step": int}), **fields} for kind, fields in _FIELDS.items()
}


class RecordError(ValueError):
    """The run cannot be read. The message says why, and is safe to print."""


def printable(text: object) -> str:
    """One line of bounded length, with escapes for whatever could steer a terminal or reorder text."""
    line = without_credentials(str(text)).expandtabs(4)
    line = line if len(line) <= _MAX_TEXT else line[:_MAX_TEXT] + "..."
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _MAX_NUMBER


def read_entries(path: AnyPath) -> Iterator[Entry]:
    """The entries of known types, `start` first, with known fields only and printable text."""
    name = printable(path)
    lines = _read(path, name).rstrip().split(b"\n")
    # A kill tears the last line, and the launcher then appends its own entry, perhaps without a line break.
    killed = _KILLED.search(lines[-1])
    if killed and killed.start():
        lines[-1:] = lines[-1][: killed.start()], lines[-1][killed.start() :]
    may_be_torn = len(lines) - bool(killed)
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_BYTES:
            raise RecordError(f"{name}, line {number}, is over {format_bytes(MAX_LINE_BYTES)}; leakcb did not write it")
        if _is_too_deep(line):
            raise RecordError(f"{name}, line {number}, is nested more than {MAX_DEPTH} deep; leakcb did not write it")
        try:
            entry = json.loads(line.decode())
        except ValueError:
            if number > 1 and (number >= may_be_torn or not line.strip()):
                continue
            entry = None
        kind = entry.get("type") if isinstance(entry, dict) else None
        if number == 1:
            _check_start(entry if kind == "start" else {}, name)
        try:
            if not isinstance(kind, str) or (kind == "start" and number > 1):
                raise TypeError("it is not an entry")
            if kind in _SHAPES:
                yield {"type": kind, **_checked(entry, _SHAPES[kind], kind)}
        except TypeError as error:
            raise RecordError(f"{name}, line {number}, is damaged ({error}); delete it to read the rest") from None


def _read(path: AnyPath, name: str) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise RecordError(f"{name} is not a regular file; pass a run's log folder")
        if isinstance(path, RemotePath):
            data = path.read_bytes(MAX_FILE_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RecordError(f"cannot read {name}: {printable(error.strerror or error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise RecordError(f"{name} is over {format_bytes(MAX_FILE_BYTES)}, which no run record is; pass a log folder")
    if data.count(b"\n") > MAX_LINES:
        raise RecordError(f"{name} has over {MAX_LINES:,} lines, which no run record has; pass a log folder")
    if not data:
        raise RecordError(f"{name} is empty; its process has only just started, or died before it could write")
    return data


def _check_start(entry: Entry, name: str) -> None:
    version = entry.get("format")
    if not isinstance(version, int) or version < 1:
        raise RecordError(f"{name} is not a run record, as it does not begin with a start entry; pass a log folder")
    if version > FORMAT:
        raise RecordError(f"{name} has format {version}, and this leakcb reads up to {FORMAT}; upgrade leakcb")


def _is_too_deep(line: bytes) -> bool:
    """Checked before parsing, since how deep the parser goes before it fails depends on the interpreter."""
    if line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        return False
    outside_strings = b"".join(line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    depths = itertools.accumulate(1 if each[0] in b"[{" else -1 for each in _BRACKETS.finditer(outside_strings))
    return any(depth > MAX_DEPTH for depth in depths)


def _checked(value: Any, shape: Any, field: str) -> Any:
    for option in shape if isinstance(shape, tuple) else (shape,):
        if isinstance(option, dict):
            if isinstance(value, dict):
                return {key: _checked(value.get(key), inner, key) for key, inner in option.items()}
        elif isinstance(option, list):
            if isinstance(value, list):
                return [_checked(each, option[0], field) for each in value]
        elif option is int or option is float:
            if is_number(value):
                return option(value)
        elif option is str:
            if isinstance(value, str):
                lines = value.split("\n")[:40] if field == "message" else [value]
                return "\n".join(map(printable, lines))
        elif isinstance(value, option) if isinstance(option, type) else value == option:
            return value
    raise TypeError(f"{field} is missing or has a wrong value")
