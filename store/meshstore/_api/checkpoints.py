"""Between the store and checkpoint directories."""

import os
from collections.abc import Callable

from meshstore_core.workers import in_thread

from .._arguments import DEFAULT_STORE, check_count, check_key, check_version
from .._checkpoint.files import user_path
from .._checkpoint.loading import load_checkpoint
from .._checkpoint.opening import open_checkpoint
from .._checkpoint.saving import save_version
from .._client import bridge
from .._dtensor.modes import profiler_range
from .._get.snapshot import Snapshot
from .._values.naming import NamingErrors
from .following import pin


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
    """Put a checkpoint into the store as one version of a key. Returns its number.

    Reads what `save` writes, safetensors files and directories, DCP directories and `torch.save`
    files. Nothing becomes visible unless all of it checks out.
    """
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::load"):
        version, keep = check_version(version), check_count("keep", keep)
        checkpoint = await in_thread(open_checkpoint, user_path(path), allow_pickle)
        return await bridge.run(
            load_checkpoint(
                checkpoint, store_name, key, version, keep, allow_pickle, progress or _ignore
            )
        )


def _ignore(nbytes: int) -> None:
    pass
