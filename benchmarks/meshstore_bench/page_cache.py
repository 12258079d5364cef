"""The page cache, for benchmarks of files."""

import os
from pathlib import Path

import torch


def level(folder: Path, filler: torch.Tensor) -> None:
    """Start each contender alike: no file cached, and the page cache's next pages just used.

    A virtual machine may hand idle pages back to its host, and whoever touches them next pays
    several times the cost of the write.
    """
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    (folder / "filler").write_bytes(filler.numpy().data)
    (folder / "filler").unlink()
