"""Finds the run records under a path or a URL."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from leakcb.model.folders import AnyPath, RemotePath, is_url, locate
from leakcb.record.entries import RecordError, printable
from leakcb.record.lines import FILE_NAME


def find_records(log_dir: str | os.PathLike[str] | RemotePath) -> tuple[AnyPath, Sequence[AnyPath], list[str]]:
    """The path itself, the records at any depth under it, and a message for each folder that could not be listed."""
    errors: list[OSError] = []
    try:
        path = locate(log_dir) if is_url(log_dir) else Path(os.path.expanduser(log_dir))  # type: ignore[arg-type]
        files = _remote_records(path) if isinstance(path, RemotePath) else _local_records(path, errors)
    except OSError as error:
        raise RecordError(f"cannot read {printable(log_dir)}: {printable(error.strerror or error)}") from None
    except ValueError as error:
        raise RecordError(printable(error)) from None
    if files is None:
        raise RecordError(f"{printable(path)} does not exist; pass the folder that leakcb named at the end of the run")
    return path, files, [f"cannot read {printable(each.filename)}: {each.strerror}" for each in errors]


def _remote_records(path: RemotePath) -> Sequence[AnyPath] | None:
    if not path.exists():
        return None
    return [path] if path.is_file() else path.rglob(FILE_NAME)


def _local_records(path: Path, errors: list[OSError]) -> Sequence[AnyPath] | None:
    if not os.path.exists(path):
        return None
    files = _walk(path, errors) if path.is_dir() else [path]
    # A path such as "record.jsonl" does not name the log folder above it until it is resolved.
    return [file if len(file.parts) > 1 and ".." not in file.parts else file.resolve() for file in files]


def _walk(root: Path, errors: list[OSError]) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, files in os.walk(root, onerror=errors.append, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # This is a link such as "latest", or a loop of links.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        if FILE_NAME in files:
            yield Path(folder, FILE_NAME)
