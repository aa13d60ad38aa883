"""How much host memory this process may use: the machine's, its cgroup's or its address-space limit."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import NamedTuple

# The limit, the use, and the keys of memory.stat that count caches, which the kernel drops before it kills.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
_UNLIMITED = 1 << 60
THREAD_BYTES = 72 << 20
"""Under a limit on address space, any new thread may take this much for its stack and its own heap."""


class Room(NamedTuple):
    """The bytes that can still be had in some memory, and its limit."""

    free: int
    limit: int


class AddressSpaceRoom(Room):
    """Under a limit that counts pages when they are mapped, whether or not they are ever touched."""


def host_available_bytes() -> int:
    return host_room().free


def host_room(proc: Path = Path("/proc")) -> Room:
    """The limit that would be reached first."""
    if sys.platform != "linux":
        import psutil

        machine = psutil.virtual_memory()
        return Room(machine.available, machine.total)
    info = _table(proc / "meminfo")
    rooms = [Room(info.get("MemAvailable:", info["MemFree:"]) * 1024, info["MemTotal:"] * 1024)]
    rooms += _address_space(proc)
    for folder, version in _cgroups(proc):
        # A container may show a folder and hide its files.
        with contextlib.suppress(OSError, ValueError):
            rooms += _cgroup_room(folder, version)
    nearest = min(rooms)
    return nearest._replace(free=max(0, nearest.free))


def shared_memory_room() -> Room | None:
    """Of /dev/shm, through which DataLoader workers pass their batches on Linux. None if it has no limit."""
    if sys.platform != "linux" or not os.path.isdir("/dev/shm"):
        return None
    info = os.statvfs("/dev/shm")
    return Room(info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize) if info.f_blocks else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _address_space(proc: Path) -> list[Room]:
    import resource

    rooms: list[Room] = []
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        limit = resource.getrlimit(kind)[0]
        if 0 < limit < _UNLIMITED:
            mapped = int((proc / "self/statm").read_text().split()[column]) * mmap.PAGESIZE
            rooms.append(AddressSpaceRoom(limit - mapped, limit))
    return rooms


@functools.lru_cache(maxsize=4)
def _cgroups(proc: Path) -> list[tuple[Path, str]]:
    """This process's memory cgroup and its ancestors: SLURM puts the limit on one of those."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "self/mountinfo").read_text().splitlines()]
    except OSError:
        return []
    found = []
    for _, controllers, group in memberships:
        # Version 1 has a hierarchy for each controller, and version 2 a single one, which names none.
        if controllers and "memory" not in controllers.split(","):
            continue
        version = "cgroup" if controllers else "cgroup2"
        for mount in mounts:
            kind, options = mount[-3], mount[-1].split(",")
            if kind != version or (controllers and "memory" not in options):
                continue
            root, top = Path(mount[3]), Path(mount[4])
            inner = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
            found += [(top / part, version) for part in (inner, *inner.parents)]
    return [(folder, version) for folder, version in found if (folder / _CGROUP_FILES[version][0]).exists()]


def _cgroup_room(folder: Path, version: str) -> list[Room]:
    limit_file, usage_file, cache_keys = _CGROUP_FILES[version]
    text = (folder / limit_file).read_text().strip()
    if text == "max":
        return []
    stat = _table(folder / "memory.stat")
    limit = min(int(text), stat.get("hierarchical_memory_limit", _UNLIMITED))
    if limit >= _UNLIMITED:
        return []
    used = int((folder / usage_file).read_text()) - sum(stat.get(key, 0) for key in cache_keys)
    return [Room(limit - used, limit)]
