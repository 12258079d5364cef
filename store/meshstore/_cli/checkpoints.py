"""The commands for checkpoint files: `inspect`, `verify`, `convert` and `diff`.

They work on a disk or in object storage, and need no running store.
"""

import asyncio
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from meshstore_core.errors import StoreError
from meshstore_core.schema import METADATA, entry_name

from .._checkpoint import offline
from .._checkpoint.casting import check_dtype
from .._checkpoint.model import Checkpoint
from .._checkpoint.opening import open_checkpoint
from .._state.exporting import open_for_export
from .output import (
    Json,
    checking_flags,
    count,
    print_json,
    print_line,
    print_table,
    progress_bar,
    report,
    size,
    warn,
)

CheckpointPath = Annotated[
    str,
    typer.Argument(
        help="The path or URL of a checkpoint: a meshstore, Hugging Face or DCP directory, or "
        "a single file."
    ),
]
Destination = Annotated[str, typer.Argument(help="The directory or URL to write.")]
Entry = Annotated[
    str | None, typer.Option(help='Take only this entry or subtree, such as "model".')
]
Dtype = Annotated[
    str | None, typer.Option(help="Cast floating-point tensors to this dtype, such as bfloat16.")
]
AllowPickle = Annotated[
    bool,
    typer.Option(
        "--allow-pickle",
        help="Allow pickled values. Reading a pickle can run any code, so use this only for "
        "files that you trust.",
    ),
]


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, as one line with no Python source location."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *args, **kwargs: warn(str(message))
        yield


@plain_warnings()
def inspect(path: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False) -> None:
    """List a checkpoint's entries, with their dtypes, shapes and sizes."""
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
    print_line(_sentence(checkpoint))


@plain_warnings()
def verify(path: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False) -> None:
    """Check a checkpoint for damage.

    It reads every byte, checks that no part of a tensor is missing, and compares the checksums if
    the format has them. The exit code is 1 if the checkpoint is damaged or cannot be read.
    """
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
    caveat = "" if has_sums else " It has no checksums, so corrupted values cannot be detected."
    print_line(f"OK. {_sentence(checkpoint)}{caveat}")


@plain_warnings()
def convert(
    source: CheckpointPath,
    dest: Destination,
    entry: Entry = None,
    dtype: Dtype = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> None:
    """Rewrite a checkpoint as safetensors, in meshstore's format.

    To export a model from a training checkpoint, pass for example --entry model --dtype bfloat16.
    A transformers or PEFT model is written with its config, as from_pretrained loads it.
    """
    with checking_flags():
        dtype = check_dtype(dtype)
    checkpoint, rewrite = open_for_export(source, dest, entry, dtype, allow_pickle)
    nbytes = sum(tensor.nbytes for tensor in rewrite.tensors)
    with progress_bar("converting", nbytes) as progress:
        asyncio.run(offline.convert(checkpoint, dest, progress, rewrite))
    if as_json:
        return print_json({"path": dest, "nbytes": nbytes})
    print_line(f"Wrote {count(len(rewrite.tensors), 'tensor')}, {size(nbytes)}, to {dest}")


@plain_warnings()
def diff(
    a: CheckpointPath, b: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False
) -> None:
    """Compare two checkpoints bit for bit, in any formats and layouts.

    The exit code is 1 if they differ, and 2 if one of them cannot be read.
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
        print_line("The checkpoints are equal.")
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
