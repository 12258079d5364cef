"""`meshstore doctor`."""

import os
import platform
import resource
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import typer
from packaging.requirements import Requirement

from meshstore_core import addresses, host
from meshstore_core.copying import engine
from meshstore_core.errors import StoreError
from meshstore_core.memory import PAGE, SharedFile

from .output import Json, print_json, print_table, size

MIN_OPEN_FILES = 4096
MIN_SPARE_BYTES = 1 << 30


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "warning" or "error"
    found: str
    fix: str = ""


def doctor(as_json: Json = False) -> None:
    """Check this machine: versions, transports and memory. Exits 1 if a store could not run."""
    findings = [*_versions(), _copy_kernel(), *_transports(), *_memory(), _stores()]
    if as_json:
        print_json({"findings": [finding._asdict() for finding in findings]})
    else:
        rows = (
            (*each[:2], f"{each.found}. {each.fix}" if each.fix else each.found)
            for each in findings
        )
        print_table(["Check", "Status", "Found"], rows)
    raise typer.Exit(1 if any(finding.status == "error" for finding in findings) else 0)


def _judge(check: str, is_ok: bool, found: str, fix: str, otherwise: str = "warning") -> Finding:
    return Finding(check, "ok", found) if is_ok else Finding(check, otherwise, found, fix)


def _versions() -> Iterator[Finding]:
    yield Finding("meshstore", "ok", metadata.version("meshstore"))
    yield Finding("Python", "ok", f"{platform.python_version()} on Linux {platform.release()}")
    for required in map(Requirement, metadata.requires("meshstore") or ()):
        if required.name in ("torch", "torchmonarch"):
            fix = f"Run: pip install '{required}'"
            try:
                version = metadata.version(required.name)
            except metadata.PackageNotFoundError:
                yield Finding(required.name, "error", "not installed", fix)
            else:
                is_tested = required.specifier.contains(version, prereleases=True)
                yield _judge(required.name, is_tested, version, f"It is untested. {fix}")


def _copy_kernel() -> Finding:
    if not engine.IS_COMPILED:
        found = "not compiled, so a much slower NumPy runner copies instead"
        fix = "Install a C compiler and Python's headers, then reinstall meshstore"
        return Finding("Copy kernel", "warning", found, fix)
    streams = engine.BEST_METHOD is engine.Method.STREAMED
    return Finding("Copy kernel", "ok", f"compiled; {'streaming' if streams else 'plain'} stores")


def _transports() -> Iterator[Finding]:
    try:
        file = SharedFile(PAGE)
        has_huge_pages = file.fault_in([(0, PAGE)])
        os.close(file.fd)
    except OSError as error:
        yield Finding("SharedMemory", "error", str(error), "Allow memfd_create and mmap")
    else:
        yield Finding("SharedMemory", "ok", "usable")
        fix = "First puts are slower. They take Linux 6.1, with shmem_enabled not set to deny"
        yield _judge("Huge pages", has_huge_pages, "usable" if has_huge_pages else "none", fix)
    yield Finding("Stream, MonarchRPC", "ok", "usable")
    nics = "a NIC is present" if _rdma_devices() else "no NIC, so only through TCP"
    yield Finding("MonarchRDMA", "ok", nics)


def _rdma_devices(root: Path = Path("/")) -> list[str]:
    """Those that this process may open. A container lists its host's in /sys, usable or not."""
    return sorted(
        (entry / "ibdev").read_text().strip()
        for entry in root.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(root / "dev/infiniband" / entry.name, os.R_OK | os.W_OK)
    )


def _memory() -> Iterator[Finding]:
    total, spare = host.total_memory(), host.available_memory()
    share = size(host.default_capacity(1))
    found = f"{size(spare)} free of {size(total)}; volumes share {share} by default"
    yield _judge(
        "Memory", spare >= MIN_SPARE_BYTES, found, "Free some, or raise the container's limit"
    )
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    fix = f"The controller takes one for each client; raise `ulimit -n` to {MIN_OPEN_FILES}"
    yield _judge("Open files", files >= MIN_OPEN_FILES, f"at most {files:,}", fix)
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_unlimited = space == resource.RLIM_INFINITY
    fix = "Each volume maps four times its capacity; lift `ulimit -v`, or lower capacity="
    yield _judge("Address space", is_unlimited, "unlimited" if is_unlimited else size(space), fix)


def _stores() -> Finding:
    try:
        names = [address.name for address in addresses.running()]
    except StoreError as error:
        return Finding("Running stores", "error", str(error))
    return Finding("Running stores", "ok", ", ".join(names) or "none")
