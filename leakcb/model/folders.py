"""Where files go: a local `Path`, or a `RemotePath` for an fsspec URL. fsspec is imported only for a URL."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from leakcb.model.secrets import MASK, password_in, without_credentials

# A protocol has two letters or more, since one letter is a Windows drive.
_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+)://")


@dataclass(frozen=True)
class RemotePath:
    """An fsspec URL with the few methods of `Path` that an object store can honour. Failures are `OSError`s."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return f"RemotePath({without_credentials(self.url)!r})"

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(f"{self.url.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        protocol, _, path = self.url.partition("://")
        return RemotePath(f"{protocol}://{path.rpartition('/')[0]}")

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def rglob(self, pattern: str) -> list[RemotePath]:
        """The files at any depth whose paths end in `pattern`, in order."""
        with self._connected() as (system, path):
            system.invalidate_cache()
            names = [name.removeprefix(path).lstrip("/") for name in sorted(system.find(path))]
        return [self / name for name in names if PurePosixPath(name).match(pattern)]

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since writing a file makes whatever folders it needs."""

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        with self._connected() as (system, path):
            file: IO[Any] = system.open(path, mode, **options)
            return file

    def read_bytes(self, most: int = -1) -> bytes:
        with self._connected() as (system, path), system.open(path, "rb") as file:
            return bytes(file.read(most))

    def write_bytes(self, data: bytes, **options: Any) -> None:
        """Send the file in one request, which an object store carries out whole or not at all."""
        with self._connected() as (system, path):
            try:
                system.pipe_file(path, data, **options)
            except FileNotFoundError:  # Some protocols, such as SFTP, do have directories.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.pipe_file(path, data, **options)

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def create(self, data: bytes) -> bool:
        """Write a file unless it is there already. Return whether it was written."""
        if self.exists():
            return False
        try:
            self.write_bytes(data, mode="create")
        except FileExistsError:
            return False
        except OSError:  # Not every store and driver can write on a condition.
            self.write_bytes(data)
        return True

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            with self._connected() as (system, path):
                system.rm(path)

    def _kind(self) -> str | None:
        # fsspec's own `exists` takes a failed request for a missing file.
        with contextlib.suppress(FileNotFoundError), self._connected() as (system, path):
            system.invalidate_cache()
            return str(system.info(path)["type"])
        return None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        try:
            yield url_to_fs(self.url)
        except (FileNotFoundError, FileExistsError) as error:
            kind = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EEXIST
            raise OSError(kind, os.strerror(kind), without_credentials(self.url)) from None
        except Exception as error:  # Each driver has errors of its own, as for missing credentials.
            reason = f"{type(error).__name__}: {error}"
            if password := password_in(self.url):  # The driver may quote it outside of any URL.
                reason = reason.replace(password, MASK)
            raise OSError(errno.EIO, reason, without_credentials(self.url)) from None


AnyPath = Path | RemotePath


def is_url(place: object) -> bool:
    return _URL.match(str(place)) is not None


def locate(place: str | os.PathLike[str] | RemotePath) -> AnyPath:
    """Make no request, but raise `ValueError` for a URL that no installed driver serves."""
    url = str(place)
    scheme = _URL.match(url)
    if not scheme:
        return Path(place).expanduser()  # type: ignore[arg-type]
    import fsspec

    if scheme[1] in ("file", "local"):
        return Path(fsspec.core.strip_protocol(url))
    shown = without_credentials(url)
    for protocol in scheme[1].split("::"):
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise ValueError(f"{shown} needs a driver that is not installed ({error}); or use a local folder") from None
        except ValueError:
            raise ValueError(
                f"{shown} has the unknown protocol {protocol!r}; use a local folder or a protocol that fsspec knows, "
                "such as s3, gs or az, or install the package that provides it"
            ) from None
    return RemotePath(scheme[0] + url[scheme.end() :].rstrip("/"))


def absolute(place: str | os.PathLike[str] | RemotePath) -> AnyPath:
    """As `locate`, for a place that must stay the same when the working directory changes."""
    path = locate(place)
    return path.absolute() if isinstance(path, Path) else path


def create_empty(path: AnyPath) -> bool:
    """Make an empty file, unless the name is taken, and return whether it was made. A link there is not followed."""
    if isinstance(path, RemotePath):
        return path.create(b"")
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
