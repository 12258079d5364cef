"""The commands for checkpoint files: `inspect`, `verify`, `convert` and `diff`.

They work on a disk or in object storage, and need no running store.
"""

import asyncio
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from meshstore._state.exporting import open_for_export
from meshstore._tensors.checkpoint_files import offline
from meshstore._tensors.checkpoint_files.casting import check_dtype
from meshstore._tensors.checkpoint_files.file_names import holds_state
from meshstore._tensors.checkpoint_files.files import disk_errors
from meshstore._tensors.checkpoint_files.manifest import MANIFEST
from meshstore._tensors.checkpoint_files.model import Checkpoint
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.run_folder import RunFolder, SavedStep
from meshstore_core.errors import CheckpointError, StoreError
from meshstore_core.schema import entry_name
from meshstore_core.storage import location_of

from .output import (
    Json,
    checking_flags,
    count,
    duration,
    print_json,
    print_line,
    print_table,
    progress_bar,
    report,
    size,
    warn,
)

Step = dict[str, Any]  # as `--json` prints it

CheckpointPath = Annotated[
    str,
    typer.Argument(
        help="The path or URL of a checkpoint: a meshstore, Hugging Face or DCP directory, or "
        "a single file. `inspect`, `verify` and `convert` also take a run's folder."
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
    """List a checkpoint's entries, or a run's steps."""
    run = _as_run(path)
    if run is not None:
        steps = _steps_of(run)
        return print_json({"steps": steps}) if as_json else _print_steps(steps)
    checkpoint = open_checkpoint(path, allow_pickle)
    entries = []
    first_names: dict[object, str] = {}
    for item in checkpoint.leaves():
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
    Given a run's folder, it checks every step.
    """
    try:
        run = _as_run(path)
        steps = [] if run is None else _steps_of(run) + _steps_without_manifest(run)
        if steps:
            return _verify_steps(steps, allow_pickle, as_json)
        checkpoint = _verified(path, allow_pickle)
    except StoreError as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        raise
    if as_json:
        verdict = {"ok": True, "has_checksums": checkpoint.has_checksums}
        return print_json(_summary(checkpoint) | verdict)
    text = f"OK. {_sentence(checkpoint)}"
    if not checkpoint.has_checksums:
        text += " It has no checksums, so corrupted values cannot be detected."
    print_line(text)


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
    Given a run's folder, it takes the newest step.
    """
    with checking_flags():
        dtype = check_dtype(dtype)
    run = _as_run(source)
    steps = run.steps() if run else []
    if run and steps:
        source = str(run.path(steps[-1]))
    checkpoint, rewrite = open_for_export(source, dest, entry, dtype, allow_pickle)
    nbytes = sum(tensor.nbytes for tensor in rewrite.tensors)
    with progress_bar("converting", nbytes) as progress:
        asyncio.run(offline.convert(checkpoint, dest, progress, rewrite))
    if as_json:
        return print_json({"source": source, "path": dest, "nbytes": nbytes})
    origin = "" if run is None else f" from {source}"
    tensors = count(len(rewrite.tensors), "tensor")
    print_line(f"Wrote {tensors}, {size(nbytes)},{origin} to {dest}")


@plain_warnings()
def diff(
    a: CheckpointPath, b: CheckpointPath, allow_pickle: AllowPickle = False, as_json: Json = False
) -> None:
    """Compare two checkpoints bit for bit, in any formats and layouts.

    The exit code is 1 if they differ, and 2 if one of them cannot be read.
    """
    try:
        first = open_checkpoint(a, allow_pickle)
        second = open_checkpoint(b, allow_pickle)
        with progress_bar("comparing", first.nbytes + second.nbytes) as progress:
            differences = list(offline.differences(first, second, progress))
    except StoreError as error:
        report(error)
        raise typer.Exit(2) from None
    if as_json:
        listed = [{"name": name, "difference": how} for name, how in differences]
        print_json({"differences": listed})
    elif differences:
        print_table(["Entry", "Difference"], differences)
    else:
        print_line("The checkpoints are equal.")
    raise typer.Exit(1 if differences else 0)


def _verified(path: str, allow_pickle: bool) -> Checkpoint:
    checkpoint = open_checkpoint(path, allow_pickle)
    with progress_bar("verifying", checkpoint.nbytes) as progress:
        offline.read_digests(checkpoint, progress)
    return checkpoint


def _as_run(path: str) -> RunFolder | None:
    """Return the run at a path, or None if it has no steps or is a checkpoint itself."""
    root = location_of(path)
    with disk_errors("read", root):
        if not root.is_dir() or any(map(holds_state, root.names())):
            return None
    run = RunFolder(root)
    return run if run.numbers() or run.steps_set_aside() else None


def _steps_of(run: RunFolder) -> list[Step]:
    steps = [saved._asdict() | {"is_set_aside": False} for saved in run.history()]
    return steps + [saved._asdict() | {"is_set_aside": True} for saved in run.steps_set_aside()]


def _steps_without_manifest(run: RunFolder) -> list[Step]:
    """Return the folders that a run does not list as steps, and a restore skips as damaged."""
    steps = []
    for number in filter(run.lacks_manifest, run.numbers()):
        path = str(run.path(number))
        saved = SavedStep(number, path, os.path.getmtime(path), nbytes=0, metric=None)
        error = f"{path} holds weights but no {MANIFEST}, so a run cannot resume from it"
        steps.append(saved._asdict() | {"is_set_aside": False, "error": error})
    return steps


def _verify_steps(steps: list[Step], allow_pickle: bool, as_json: bool) -> None:
    for step in steps:
        try:
            if "error" in step:
                raise CheckpointError(step["error"])
            _verified(step["path"], allow_pickle)
        except StoreError as error:
            step["error"] = str(error)
            report(error)
    is_ok = not any("error" in step for step in steps)
    if as_json:
        print_json({"steps": steps, "ok": is_ok})
    else:
        _print_steps(steps, is_checked=True)
    raise typer.Exit(0 if is_ok else 1)


def _print_steps(steps: list[Step], is_checked: bool = False) -> None:
    rows = [_step_row(step, is_checked) for step in steps]
    print_table([">Step", ">Age", ">Size", ">Metric", "State"], rows)


def _step_row(step: Step, is_checked: bool) -> list[object]:
    age = duration(time.time() - step["saved_at"])
    metric = "" if step["metric"] is None else f"{step['metric']:.6g}"
    notes = []
    if is_checked:
        notes.append("DAMAGED" if "error" in step else "OK")
    if step["is_set_aside"]:
        notes.append(f"set aside in {step['path']}")
    return [step["step"], age, size(step["nbytes"]), metric, ", ".join(notes)]


def _summary(checkpoint: Checkpoint) -> dict[str, object]:
    files = [str(file) for file in checkpoint.files]
    return {
        "format": checkpoint.format,
        "version": checkpoint.version,
        "files": files,
        "nbytes": checkpoint.nbytes,
        "warnings": checkpoint.warnings,
    }


def _sentence(checkpoint: Checkpoint) -> str:
    text = (
        f"{checkpoint.format}: {count(len(checkpoint.tensors), 'tensor')}, "
        f"{size(checkpoint.nbytes)}, in {count(len(checkpoint.files), 'file')}."
    )
    if checkpoint.version is not None:
        text += f" Saved from version {checkpoint.version}."
    return text


def _row(entry: dict[str, Any]) -> list[object]:
    if "value" in entry:
        return [entry["name"], "object", f"{entry['value']!r:.50}", ""]
    tied = entry["tied_to"]
    room = size(entry["nbytes"]) if tied is None else f"tied to {tied}"
    return [entry["name"], entry["dtype"], list(entry["shape"]), room]
