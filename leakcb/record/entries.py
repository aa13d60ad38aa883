"""Turns a record file into checked entries. The file may come from anywhere, so nothing in it is trusted."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from leakcb.model.account import REASONS
from leakcb.model.folders import AnyPath, RemotePath
from leakcb.model.secrets import without_credentials
from leakcb.model.sizes import KIB, MIB, format_bytes
from leakcb.record.lines import FORMAT, Entry

MAX_FILE_BYTES = 16 * MIB
MAX_LINES = 100_000
MAX_LINE_BYTES = 256 * KIB
MAX_DEPTH = 16
_MAX_TEXT = 1000
_MAX_MESSAGE_LINES = 40
_MAX_NUMBER = 1e30
_KILLED = re.compile(rb'\{"type": ?"killed"')
_BRACKETS = re.compile(rb"[][{}]")

# The shape of each entry that is read. A tuple lists alternatives, and `[shape]` is a list of that shape. A field that
# may be None may also be absent, which is how a record of an earlier release lacks the newer fields.
_LINE = {"file": str, "line": int, "source": str, "hint": (bool, None), "cell": (int, None)}
_LOCATION = {**_LINE, "package": (str, None), "caller": (_LINE, None)}
_FINDING = {
    "status": ("growing", "leak", "resolved"),
    "cause": str,
    "memory": str,
    "explanation": str,
    "fix": str,
    "contents": str,
    "bytes_per_step": int,
    "since_step": int,
    "rank": int,
    "holder": (str, None),
    "location": (_LOCATION, None),
    "steps_to_oom": (int, None),
    "seconds_to_oom": (float, None),
    "finishes_first": (bool, None),
    "unit": (str, None),
    "bytes_per_unit": (int, None),
    "runs_to_oom": (int, None),
    "total_bytes_per_unit": (int, None),
    "speeds_up": (bool, None),
}
_HOLDER = {"holder": str, "device": str, "kind": str, "tensors": int, "bytes": float}
_GROWTH = {"memory": str, "holder": (str, None), "bytes": int, "reason": REASONS, "ignored": bool, "unjudged": bool}
_START = {"time": float, "format": int, "run": str, "rank": int, "ranks": int, "attempt": int, "host": str, "pid": int}
# Every entry after the first has a `time` and a `step`, besides these fields.
_FIELDS: dict[str, dict[str, Any]] = {
    "stage": {"name": str},
    "sample": {"values": dict},
    "epoch": {"epoch": int},
    "finding": {"id": int, "finding": _FINDING},
    "action": {"trigger": str, "action": str, "result": str},
    "holders": {"holders": [_HOLDER]},
    "runs": {"number": int, "memories": [{"memory": str, "limit": (float, None), "levels": [[float]]}]},
    "unit": {"name": ("step", "request", "minute")},
    "census": {"holders": [_HOLDER], "notes": [str]},
    "unexplained": {"memory": str, "bytes": float},
    "growth": {"rows": [_GROWTH]},
    "gains": {"rows": [{"memory": str, "holder": str, "bytes": int}]},
    "leaks_at_end": {"ids": [int]},
    "missing": {"subject": str},
    "oom": {
        "verdict": str,
        "message": str,
        "cause": (str, None),
        "memory": (str, None),
        "asked": (int, None),
        "parts": ([{"name": str, "kind": str, "bytes": int}], None),
    },
    "killed": {"signal": (int, None), "location": (_LINE, None), "used": (float, None), "limit": (float, None)},
    "end": {"outcome": str},
}


class RecordError(ValueError):
    """The run cannot be read. The message says why, and is safe to print."""


def printable(text: object) -> str:
    """One line of bounded length, with escapes for whatever could steer a terminal or reorder text."""
    line = without_credentials(str(text)).expandtabs(4)
    if len(line) > _MAX_TEXT:
        line = line[:_MAX_TEXT] + "..."
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _MAX_NUMBER


def read_entries(path: AnyPath) -> Iterator[Entry]:
    """The entries of known types, `start` first, with known fields only and printable text."""
    name = printable(path)
    lines = _read(path, name).rstrip().split(b"\n")
    # A kill can tear the job's last line. The launcher then appends its own entry, perhaps without a line break.
    if killed := _KILLED.search(lines[-1]):
        last_line = lines.pop()
        if killed.start():
            lines.append(last_line[: killed.start()])
        lines.append(last_line[killed.start() :])
    first_torn_line = len(lines) - bool(killed)
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number},"
        _check_limits(line, where)
        try:
            entry = json.loads(line.decode())
        except ValueError:
            if number > 1 and (number >= first_torn_line or not line.strip()):
                continue
            entry = None
        kind = entry.get("type") if isinstance(entry, dict) else None
        try:
            if number == 1:
                _check_format(entry.get("format") if kind == "start" else None, name)
                yield {"type": kind, **_checked(entry, _START, "start")}
            elif not isinstance(kind, str) or kind == "start":
                raise TypeError("it is not an entry")
            elif kind in _FIELDS:
                shape = {"time": float, "step": int, **_FIELDS[kind]}
                yield {"type": kind, **_checked(entry, shape, kind)}
        except TypeError as error:
            raise RecordError(f"{where} is damaged ({error}); delete it to read the rest") from None


def _read(path: AnyPath, name: str) -> bytes:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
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


def _check_format(version: object, name: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise RecordError(f"{name} is not a run record, as it does not begin with a start entry; pass a log folder")
    if version > FORMAT:
        raise RecordError(f"{name} has format {version}, and this leakcb reads up to {FORMAT}; upgrade leakcb")


def _check_limits(line: bytes, where: str) -> None:
    """This comes before parsing, since how deep the parser goes before it fails depends on the interpreter."""
    if len(line) > MAX_LINE_BYTES:
        raise RecordError(f"{where} is over {format_bytes(MAX_LINE_BYTES)}; leakcb did not write it")
    if line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        return
    without_escapes = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(without_escapes.split(b'"')[::2])
    depth = 0
    for bracket in _BRACKETS.findall(outside_strings):
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_DEPTH:
            raise RecordError(f"{where} is nested more than {MAX_DEPTH} deep; leakcb did not write it")


def _checked(value: Any, shape: Any, field: str) -> Any:
    """The value with only the fields that `shape` lists, and with printable text. Raises TypeError if it differs."""
    options = shape if isinstance(shape, tuple) else [shape]
    for option in options:
        if isinstance(option, dict) and isinstance(value, dict):
            return {key: _checked(value.get(key), inner, key) for key, inner in option.items()}
        if isinstance(option, list) and isinstance(value, list):
            return [_checked(item, option[0], field) for item in value]
        if option in (int, float) and is_number(value):
            return option(value)
        if option is str and isinstance(value, str):
            # Only the explanation of an out-of-memory error may have several lines.
            lines = value.split("\n")[:_MAX_MESSAGE_LINES] if field == "message" else [value]
            return "\n".join(map(printable, lines))
        if value == option or (option in (bool, dict) and isinstance(value, option)):
            return value
    raise TypeError(f"{field} is missing or has a wrong value")
