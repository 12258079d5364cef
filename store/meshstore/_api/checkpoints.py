"""Between the store and checkpoint directories."""

import os
from collections.abc import Callable
from typing import Literal

import torch

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread

from .._arguments import DEFAULT_STORE, check_count, check_key, check_version
from .._checkpoint.casting import check_dtype
from .._checkpoint.files import ReplacedError
from .._checkpoint.loading import load_checkpoint
from .._checkpoint.opening import open_checkpoint
from .._checkpoint.saving import save_version
from .._checkpoint.selecting import EntryName
from .._dtensor.modes import profiler_range
from .._get.snapshot import Snapshot
from .._values.naming import NamingErrors
from .following import pin

LOAD_ATTEMPTS = 5


async def save(
    key: str,
    path: str | os.PathLike[str] | Location,
    *,
    version: int | None = None,
    entry: EntryName | None = None,
    dtype: torch.dtype | str | None = None,
    allow_pickle: bool = False,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Write one version of a key as a checkpoint, in safetensors.

    One process calls this, and writers go on putting meanwhile. The volumes write the files.
    Whatever happens, the path holds the old checkpoint or the new one, whole.

    Args:
        key: The key to save.
        path: A directory, or an `s3://`, `gs://` or `az://` URL. It must be new, empty, a
            checkpoint of meshstore's, or a model's folder with a `config.json` and no weights. Your
            own files in it stay.
        version: By default the newest.
        entry: Save only this entry, such as "model", as if it were the whole value.
        dtype: Cast floating tensors to this: bfloat16, float16, float32 or float64. Scalars, and
            quantized weights with their scales, stay as they are.
        allow_pickle: Keep values that only a pickle can hold. A load then needs it too.
        store_name: The store that holds the key.
        progress: Called on another thread with each further number of bytes written, and with a
            negative number if a file starts over.

    Returns:
        The number of the version that was saved.

    Raises:
        NotFoundError: There is no such key, version or entry.
        CheckpointError: The path holds something else, or a value needs `allow_pickle`.
        DiskError: The storage refused, or could not be reached.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> await ts.put_state_dict({"model": model.state_dict(), "step": 100}, "training")
        1
        >>> await ts.save("training", "run/step-100")  # or "s3://bucket/run/step-100"
        1
        >>> await ts.save("training", "export", entry="model", dtype=torch.bfloat16)
        1
    """
    return await _save(key, path, version, entry, dtype, allow_pickle, store_name, progress, False)


async def save_step(
    key: str,
    path: Location,
    *,
    version: int | None = None,
    allow_pickle: bool = False,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """`save` for a `Checkpointer`, which takes a step's folder even if the user has files in it."""
    return await _save(key, path, version, None, None, allow_pickle, store_name, progress, True)


async def _save(
    key: str,
    path: object,
    version: int | None,
    entry: EntryName | None,
    dtype: object,
    allow_pickle: bool,
    store_name: str,
    progress: Callable[[int], object] | None,
    is_claimed: bool,
) -> int:
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::save"):
        target, cast_to = Location.of(path), check_dtype(dtype)
        async with (
            pin(key, version=version, store_name=store_name) as number,
            Snapshot(store_name, [key], number) as snapshot,
        ):
            [[held]] = snapshot.candidates
            await save_version(
                snapshot,
                held,
                target,
                progress or _ignore,
                allow_pickle=allow_pickle,
                entry=entry,
                dtype=cast_to,
                is_claimed=is_claimed,
            )
        return number


async def load(
    path: str | os.PathLike[str] | Location,
    key: str,
    *,
    entry: EntryName | None = None,
    allow_pickle: bool = False,
    version: int | Literal["saved"] | None = None,
    keep: int = 1,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Put a checkpoint into the store as one version of a key.

    One process calls this, and each volume reads its own share. Nothing becomes visible unless all
    of it checks out, and if a save replaces the checkpoint meanwhile, the version is the old one or
    the new one.

    A folder is read as the tool that wrote it would read it. A `UserWarning` names anything else
    in it that looks like part of a checkpoint, such as an adapter beside its model.

    Args:
        path: What `save` wrote, a Hugging Face, DCP or Megatron folder, or one safetensors or
            `torch.save` file; on a disk, or at an `s3://`, `gs://` or `az://` URL.
        key: The key to put it under.
        entry: Load only this entry, such as "model", as if it were the whole checkpoint.
        allow_pickle: Read values that only a full pickle can load. That can run any code, so pass
            it only for files that you trust.
        version: The version's number; by default the next. "saved" gives the number that it had
            when it was saved.
        keep: How many versions of the key to keep.
        store_name: The store to put it in.
        progress: Called on another thread with each further number of bytes stored, and with a
            negative number if the load starts over.

    Returns:
        The number of the new version.

    Raises:
        CheckpointError: A file is damaged or missing, or holds something that is not supported.
            The message names the file, and says which.
        NotFoundError: The checkpoint has no such entry.
        DiskError: The storage refused, or could not be reached.

    Example:
        >>> torch.save({"model": {"weight": torch.ones(2)}, "step": 100}, "training.pt")
        >>> await ts.load("training.pt", "policy", entry="model")
        1
        >>> await ts.get_state_dict("policy")
        {'weight': tensor([1., 1.])}
    """
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::load"):
        is_saved = isinstance(version, str) and version == "saved"
        number, keep = None if is_saved else check_version(version), check_count("keep", keep)
        source, report, reported = Location.of(path), progress or _ignore, 0

        def count(nbytes: int) -> None:
            nonlocal reported
            reported += nbytes
            report(nbytes)

        async def attempt() -> int:
            checkpoint = await in_thread(open_checkpoint, source, allow_pickle, entry)
            if is_saved and checkpoint.version is None:
                raise CheckpointError(f"{source} does not say which version it was saved from")
            wanted = checkpoint.version if is_saved else number
            return await load_checkpoint(
                checkpoint, store_name, key, wanted, keep, allow_pickle, count
            )

        for _ in range(LOAD_ATTEMPTS - 1):
            try:
                return await attempt()
            except ReplacedError:
                count(-reported)
        return await attempt()


def _ignore(nbytes: int) -> None:
    pass
