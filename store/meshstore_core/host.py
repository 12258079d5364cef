"""How much memory this host or container has, and which processes can share it."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

DEFAULT_SHARE = 0.75  # of a host's memory, for all its volumes together


@cache
def domain() -> str:
    """Return an id that two processes share if they can talk over an abstract Unix socket.

    That means the same kernel and the same network namespace. Such processes can also pass each
    other a volume's memory, so this is what "the same host" means throughout meshstore.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def total_memory() -> int:
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _cgroup_memory())])


def available_memory() -> int:
    return min([_meminfo("MemAvailable"), *(limit - used for limit, used in _cgroup_memory())])


def default_capacity(volumes_on_host: int) -> int:
    return int(total_memory() * DEFAULT_SHARE) // volumes_on_host


def _meminfo(field: str) -> int:
    return _fields(Path("/proc/meminfo"))[field + ":"] * 1024


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _cgroup_memory(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[tuple[int, int]]:
    """Yield the limit and the use of each cgroup (v1 or v2) above us, not counting page cache."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            top, files = root, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            top, files = (
                root / "memory",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            )
        else:
            continue
        relative = Path(name.lstrip("/"))
        for folder in (top / ancestor for ancestor in (relative, *relative.parents)):
            try:
                limit, used = (int((folder / file).read_text()) for file in files[:2])
            except (OSError, ValueError):  # no such level, or "max"
                continue
            stat = _fields(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            droppable = sum(
                stat.get(files[2] + each, 0) for each in ("active_file", "inactive_file")
            )
            yield limit, used - droppable
