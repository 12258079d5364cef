"""Commands for checkpoints, on a disk or in object storage. None needs a running store."""

import asyncio
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from meshstore_core.errors import StoreError
from meshstore_core.schema import METADATA, entry_name
from meshstore_core.storage import Location

from .._checkpoint import offline
from .._checkpoint.casting import ExportCast, check_dtype
from .._checkpoint.model import Checkpoint
from .._checkpoint.opening import open_checkpoint
from .output import (
    Json,
    checking_flags,
    count,
    print_json,
    print_table,
    progress_bar,
    report,
    say,
    size,
    warn,
)

CheckpointPath = Annotated[
    str,
    typer.Argument(
        help="Ours, a Hugging Face or DCP directory, or a single file. It may be a URL."
    ),
]
Destination = Annotated[str, typer.Argument(help="The directory or URL to write.")]
Entry = Annotated[str | None, typer.Option(help="Only this entry, such as model.")]
Dtype = Annotated[str | None, typer.Option(help="Cast floating tensors, as to bfloat16.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Allow pickles, which can run any code when read.")
]


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each warning once, in the command line's words and without a line of our source."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *args, **kwargs: warn(str(message))
        yield


@plain_warnings()
def inspect(path: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False) -> None:
    """List a checkpoint's entries."""
    checkpoint = open_checkpoint(path, allow_pickle)
    entries, first_names = [], dict[object, str]()
    for item in checkpoint.leaves():
        if item.path[-1:] == (METADATA,):
            continue
        entry: dict[str, Any] = {"name": entry_name(item.path)}
        if item.kind is None:
            tensor = item.value
            entry |= {"dtype": tensor.dtype, "shape": tensor.shape, "nbytes": tensor.nbytes}
            entry |= {"digest": tensor.digest, "tied_to": first_names.get(tensor)}
            first_names.setdefault(tensor, entry["name"])
        else:
            entry["value"] = item.value
        entries.append(entry)
    if as_json:
        return print_json(_summary(checkpoint) | {"entries": entries})
    print_table(["Entry", "Type", "Shape or value", ">Size"], map(_row, entries))
    say(_sentence(checkpoint))


@plain_warnings()
def verify(path: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False) -> None:
    """Read all of a checkpoint, and check its coverage and digests. Exits 1 if it is damaged."""
    try:
        checkpoint = open_checkpoint(path, allow_pickle)
        with progress_bar("verifying", _nbytes(checkpoint)) as progress:
            offline.read_digests(checkpoint, progress)
    except StoreError as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        raise
    has_sums = checkpoint.has_checksums
    if as_json:
        return print_json(_summary(checkpoint) | {"ok": True, "has_checksums": has_sums})
    caveat = "" if has_sums else " It has no checksums, so a flipped bit would not show."
    say(f"OK. {_sentence(checkpoint)}{caveat}")


@plain_warnings()
def convert(
    source: CheckpointPath,
    dest: Destination,
    entry: Entry = None,
    dtype: Dtype = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> None:
    """Rewrite any checkpoint as `save` would write it, in safetensors."""
    with checking_flags():
        dtype = check_dtype(dtype)
    target, checkpoint = Location.of(dest), open_checkpoint(source, allow_pickle, entry)
    is_export = entry is not None or dtype is not None
    nbytes = sum(tensor.nbytes for tensor in ExportCast(checkpoint.items, dtype).tensors)
    with progress_bar("converting", nbytes) as progress:
        asyncio.run(offline.convert(checkpoint, target, progress, dtype, is_export))
    if as_json:
        return print_json({"path": dest, "nbytes": nbytes})
    say(f"Wrote {count(len(checkpoint.tensors), 'tensor')}, {size(nbytes)}, to {dest}")


@plain_warnings()
def diff(
    a: CheckpointPath, b: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False
) -> None:
    """Compare two checkpoints bit for bit, in any formats and layouts.

    Exits 1 if they differ, and 2 if one cannot be read.
    """
    try:
        first, second = (open_checkpoint(path, allow_pickle) for path in (a, b))
        with progress_bar("comparing", _nbytes(first) + _nbytes(second)) as progress:
            found = list(offline.differences(first, second, progress))
    except StoreError as error:
        report(error)
        raise typer.Exit(2) from None
    if as_json:
        print_json({"differences": [{"name": name, "difference": how} for name, how in found]})
    elif found:
        print_table(["Entry", "Difference"], found)
    else:
        say("The checkpoints are equal.")
    raise typer.Exit(1 if found else 0)


def _nbytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors)


def _summary(checkpoint: Checkpoint) -> dict[str, object]:
    files = [str(file) for file in checkpoint.files]
    return {
        "format": checkpoint.format,
        "version": checkpoint.version,
        "files": files,
        "nbytes": _nbytes(checkpoint),
        "warnings": checkpoint.warnings,
    }


def _sentence(checkpoint: Checkpoint) -> str:
    return (
        f"{checkpoint.format}: {count(len(checkpoint.tensors), 'tensor')}, "
        f"{size(_nbytes(checkpoint))}, in {count(len(checkpoint.files), 'file')}."
        + ("" if checkpoint.version is None else f" Saved from version {checkpoint.version}.")
    )


def _row(entry: dict[str, Any]) -> list[object]:
    if "value" in entry:
        return [entry["name"], "object", f"{entry['value']!r:.50}", ""]
    tied = entry["tied_to"]
    held = size(entry["nbytes"]) if tied is None else f"tied to {tied}"
    return [entry["name"], entry["dtype"], list(entry["shape"]), held]
