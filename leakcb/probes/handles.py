"""File descriptors and threads."""

from __future__ import annotations

import os
import sys

import psutil

from leakcb.model.gauges import HANDLES, Readings


def open_files() -> int:
    if sys.platform == "linux":
        # Linux 6.2 gives the count as the folder's size, without listing it.
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
    process = psutil.Process()
    return int(process.num_handles() if sys.platform == "win32" else process.num_fds())


def threads() -> int:
    linked = os.stat("/proc/self/task").st_nlink - 2 if sys.platform == "linux" else 0
    return linked if linked > 0 else psutil.Process().num_threads()


def read_handles() -> Readings:
    readings: Readings = {HANDLES.files: open_files(), HANDLES.threads: threads()}
    if sys.platform != "win32":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit != resource.RLIM_INFINITY:
            readings[HANDLES.free] = limit - readings[HANDLES.files]
    return readings
