"""`bucket://`, a stand-in for an object store: whole objects under flat keys, with no append, rename or folder."""

import os
import threading
from pathlib import Path
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem

responsive = threading.Event()
responsive.set()


class Denied(Exception):
    """Like a real driver's errors, it is no `OSError`."""


class Bucket(AbstractFileSystem):
    """Keeps each object as a file in the folder that `TEST_BUCKET` names."""

    protocol = "bucket"

    def _objects(self):
        responsive.wait()
        folder = Path(os.environ["TEST_BUCKET"])
        if not folder.exists():
            raise Denied("access denied")
        return folder

    def _file(self, path):
        return self._objects() / quote(self._strip_protocol(path), safe="")

    def ls(self, path, detail=True, **_):
        prefix, found = self._strip_protocol(path) + "/", {}
        for file in self._objects().iterdir():
            if (key := unquote(file.name)).startswith(prefix):
                name, inside, _ = key.removeprefix(prefix).partition("/")
                found[name] = {"name": prefix + name, "type": "directory" if inside else "file", "size": 0}
        return list(found.values()) if detail else [each["name"] for each in found.values()]

    def info(self, path, **_):
        if not self._file(path).exists() and not self.ls(path):
            raise FileNotFoundError(path)
        return {"name": self._strip_protocol(path), "type": "file" if self._file(path).exists() else "directory"}

    def pipe_file(self, path, value, **_):
        self._file(path).write_bytes(value)

    def _open(self, path, mode="rb", **_):
        if mode != "rb":
            raise NotImplementedError(mode)
        return self._file(path).open("rb")

    def _rm(self, path):
        self._file(path).unlink()
