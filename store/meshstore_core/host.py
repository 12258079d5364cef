"""The memory and CPUs that this host gives a store, and which processes can share them."""

import contextlib
import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

DEFAULT_SHARE = 0.75  # of a host's memory, for all its volumes together
RANGE_PER_CAPACITY = 4  # a volume's address range is this many times its capacity
ADDRESS_SPACE_SHARE = 0.5  # of `ulimit -v`, for those ranges; a client maps all on its host


@cache
def domain() -> str:
    """Return an id that two processes share if they can talk over an abstract Unix socket.

    That means the same kernel and the same network namespace. Such processes can also pass each
    other a volume's memory, so this is what "the same host" means throughout meshstore.
    """
    return f"{boot_id()}/{os.stat('/proc/self/ns/net').st_ino}"


def boot_id() -> str:
    """Return an id of the running kernel, which changes when the host reboots."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def process_stat(pid: int | Literal["self"]) -> tuple[str, int]:
    """Return a process's state, such as "T" if it is stopped, and its start in the kernel's ticks.

    The state is "" if there is no such process.
    """
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return "", 0
    fields = stat.rpartition(b")")[2].split()  # after its name, which may have any bytes
    return fields[0].decode(), int(fields[19])


def total_memory() -> int:
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _cgroup_memory())])


def available_memory() -> int:
    return min([_meminfo("MemAvailable"), *(limit - used for limit, used in _cgroup_memory())])


def default_capacity(volumes_on_host: int) -> int:
    capacity = int(total_memory() * DEFAULT_SHARE)
    limit = address_space_limit()
    if limit is not None:
        capacity = min(capacity, int(limit * ADDRESS_SPACE_SHARE) // RANGE_PER_CAPACITY)
    return capacity // volumes_on_host


def address_space_limit() -> int | None:
    """Return the bytes that `ulimit -v` lets this process map, or None if it sets no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    return limit


def use_the_jobs_cpus() -> None:
    """Let this process run on the CPUs of all the tasks that srun has bound on this host.

    A store's processes are started by one rank, and inherit its binding. But they serve all ranks.
    """
    cpus = os.sched_getaffinity(0) | _cpus_bound_by_srun()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # the thread has ended
            os.sched_setaffinity(int(thread), cpus)  # the kernel keeps it within our cgroup


def _cpus_bound_by_srun() -> set[int]:
    """Parse srun's list, which has a CPU's number or a hexadecimal mask for each task."""
    kind = os.environ.get("SLURM_CPU_BIND_TYPE", "")
    cpus = set()
    for task in os.environ.get("SLURM_CPU_BIND_LIST", "").split(","):
        binding = task.partition("*")[0]  # a count of repeats may follow
        with contextlib.suppress(ValueError):
            if kind.startswith("mask_cpu"):
                mask = int(binding, 16)
                cpus |= {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
            elif kind.startswith("map_cpu"):
                cpus.add(int(binding, 0))
    return cpus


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
                stat.get(files[2] + field, 0) for field in ("active_file", "inactive_file")
            )
            yield limit, used - droppable
