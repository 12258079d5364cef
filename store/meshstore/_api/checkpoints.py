"""Between the store and checkpoint directories."""

import os
from collections.abc import Callable

from meshstore_core.workers import in_thread

from .._arguments import DEFAULT_STORE, check_count, check_key, check_version
from .._checkpoint.files import ReplacedError, user_path
from .._checkpoint.loading import load_checkpoint
from .._checkpoint.opening import open_checkpoint
from .._checkpoint.saving import save_version
from .._client import bridge
from .._dtensor.modes import profiler_range
from .._get.snapshot import Snapshot
from .._values.naming import NamingErrors
from .following import pin

LOAD_ATTEMPTS = 5


async def save(
    key: str,
    path: str | os.PathLike[str],
    *,
    version: int | None = None,
    allow_pickle: bool = False,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Write the newest version of a key, or `version`, to a directory. Returns its number.

    One process calls this, and writers go on putting meanwhile. The directory holds the old
    checkpoint or the new one, whole, whatever happens. `progress` is called, on another thread,
    with each further number of bytes written.
    """
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::save"):
        target = user_path(path)
        async with (
            pin(key, version=version, store_name=store_name) as number,
            Snapshot(store_name, [key], number) as snapshot,
        ):
            [[held]] = snapshot.candidates
            await save_version(snapshot, held, target, allow_pickle, progress or _ignore)
        return number


async def load(
    path: str | os.PathLike[str],
    key: str,
    *,
    allow_pickle: bool = False,
    version: int | None = None,
    keep: int = 1,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Put a checkpoint into the store as one version of a key.

    One process calls this. Nothing becomes visible unless all of the checkpoint checks out, and
    if a save replaces it meanwhile, the version is the old checkpoint or the new one.

    A folder is read as the tool that wrote it would read it. A `UserWarning` names anything else
    in it that looks like part of a checkpoint, such as an adapter beside its model.

    Args:
        path: What `save` wrote, a Hugging Face, DCP or Megatron folder, or one safetensors or
            `torch.save` file.
        key: The key to put it under.
        allow_pickle: Read values that only a full pickle can load. That can run any code, so pass
            it only for files that you trust.
        version: The version's number; by default the next.
        keep: How many versions of the key to keep.
        store_name: The store to put it in.
        progress: Called on another thread with each further number of bytes stored, and with a
            negative number if the load starts over.

    Returns:
        The number of the new version.

    Raises:
        CheckpointError: A file is damaged or missing, or holds something that is not supported.
            The message names the file, and says which.

    Example:
        >>> await ts.load("runs/step-100", "training")
        >>> state = await ts.get_state_dict("training", state)
    """
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::load"):
        version, keep = check_version(version), check_count("keep", keep)
        source, report, reported = user_path(path), progress or _ignore, 0

        def count(nbytes: int) -> None:
            nonlocal reported
            reported += nbytes
            report(nbytes)

        async def attempt() -> int:
            checkpoint = await in_thread(open_checkpoint, source, allow_pickle)
            with checkpoint.reading():
                return await bridge.run(
                    load_checkpoint(checkpoint, store_name, key, version, keep, allow_pickle, count)
                )

        for _ in range(LOAD_ATTEMPTS - 1):
            try:
                return await attempt()
            except ReplacedError:
                count(-reported)
        return await attempt()


def _ignore(nbytes: int) -> None:
    pass
