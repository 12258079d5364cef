"""The machine's memory: what a store's processes take of it, and the state of the page cache."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch


def descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has exited
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    family = [os.getpid()]
    for pid in family:
        family += children.get(pid, [])
    return set(family[1:])


def peak_megabytes(pids: Iterable[int]) -> float:
    """The sum of the most that each process has had resident, its shared memory included."""
    return _megabytes(pids, "status", "VmHWM:")


def pss_megabytes(pids: Iterable[int]) -> float:
    """Resident memory, with each shared page divided among the processes that map it."""
    return _megabytes(pids, "smaps_rollup", "Pss:")


def private_bytes(pids: Iterable[int]) -> float:
    """Resident memory that is neither a file's nor shared."""
    return 1e6 * _megabytes(pids, "status", "RssAnon:")


def private_and_shared_bytes(pids: Iterable[int]) -> float:
    """With all the shared memory on this host, which the volumes' arenas are part of."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    shared = next(int(line.split()[1]) for line in lines if line.startswith("Shmem:"))
    return private_bytes(pids) + 1024 * shared


def _megabytes(pids: Iterable[int], file: str, field: str) -> float:
    kibibytes = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
            kibibytes += sum(int(line.split()[1]) for line in lines if line.startswith(field))
    return kibibytes * 1024 / 1e6


def reset_page_cache(folder: Path, filler: torch.Tensor) -> None:
    """Start each contender alike: no file cached, and the page cache's next pages just used.

    A virtual machine may hand idle pages back to its host, and whoever touches them next pays
    several times the cost of the write.
    """
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    (folder / "filler").write_bytes(filler.numpy().data)
    (folder / "filler").unlink()
