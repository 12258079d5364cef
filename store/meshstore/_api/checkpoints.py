"""`save` and `load`, which move a version between the store and files, and `load_pretrained`."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal

import torch

from meshstore._arguments import DEFAULT_STORE, check_count, check_key, check_version
from meshstore._state.exporting import plan_export
from meshstore._state.pretrained import fill_from_folder
from meshstore._tensors.checkpoint_files.batching import Tally
from meshstore._tensors.checkpoint_files.casting import check_dtype
from meshstore._tensors.checkpoint_files.files import ReplacedError
from meshstore._tensors.checkpoint_files.loading import load_checkpoint
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.saving import save_version
from meshstore._tensors.checkpoint_files.selecting import EntryName
from meshstore._tensors.dtensor.modes import profiler_range
from meshstore._tensors.get.snapshot import Snapshot
from meshstore._tensors.values.naming import NamingErrors
from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location, location_of
from meshstore_core.workers import in_thread

from .following import pin

LOAD_ATTEMPTS = 5  # a load starts over if a save replaces the checkpoint while it is being read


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
    """Write one version of a key to a checkpoint folder, as whole tensors in safetensors files.

    **One process calls it**, once every rank has put. The version is pinned meanwhile, so the
    writers may go on putting. The volumes write the files, and the caller writes any that they
    cannot, or that a standing store's `--allow` does not cover. The save is atomic: even after a
    crash, the path holds either the old checkpoint or the new one, complete.

    If the value is a transformers or PEFT model, the folder is one that `from_pretrained` loads as
    the same model, with its `config.json` or `adapter_config.json`. With `entry` or `dtype`, its
    tensors have the names that `save_pretrained` writes, and `load_pretrained` reads them back.
    With neither they keep the model's own names, and the few models that transformers would then
    misread get no config.

    To checkpoint a training loop, use `meshstore.sync.Checkpointer`, which puts, saves in the
    background and removes old steps.

    Args:
        key: The key to save.
        path: A directory, or an `s3://`, `gs://` or `az://` URL. It must be new, empty, a meshstore
            checkpoint, or a model's folder with a `config.json` and neither weights nor subfolders.
            Your own files in it are kept.
        version: The version to save; by default the newest complete one.
        entry: Save only this entry or subtree, such as `"model"`, as if it were the whole value. It
            is a dotted name, or a path as a tuple.
        dtype: Cast floating tensors to bfloat16, float16, float32 or float64. Scalars,
            quantized weights with their scales, and what a model keeps in float32 on purpose stay
            as they are.
        allow_pickle: Also save values that only a pickle can hold. Loading then needs it too.
            Ordinary training state does not need it.
        store_name: The store that holds the key.
        progress: Called on another thread with the number of bytes written since its last call. The
            number is negative if a file has to be written again.

    Returns:
        The number of the version that was saved.

    Raises:
        NotFoundError: There is no such key, version or entry.
        CheckpointError: The path holds something else, a value needs `allow_pickle` or is too
            large for `dtype`, or the weights do not fit the `config.json` that is there.
        DiskError: The storage refused a write, or could not be reached.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> await ts.put_state_dict({"model": model.state_dict(), "step": 100}, "training")
        1
        >>> await ts.save("training", "run/step-100")  # or "s3://bucket/run/step-100"
        1
        >>> await ts.save("training", "export", entry="model", dtype=torch.bfloat16)
        1
    """
    key = check_key(key)
    with NamingErrors([key]), profiler_range("meshstore::save"):
        target = location_of(path)
        cast_to = check_dtype(dtype)
        plan = partial(plan_export, target=target, dtype=cast_to, has_entry=entry is not None)
        async with _pinned(key, version, store_name) as snapshot:
            return await save_version(
                snapshot, target, progress, allow_pickle=allow_pickle, entry=entry, plan=plan
            )


async def save_step(
    key: str,
    path: Location,
    *,
    version: int | None = None,
    allow_pickle: bool = False,
    store_name: str = DEFAULT_STORE,
    progress: Callable[[int], object] | None = None,
) -> int:
    """`save` for a `Checkpointer`, which uses a step's folder even if the user has files in it."""
    with NamingErrors([key]), profiler_range("meshstore::save"):
        async with _pinned(key, version, store_name) as snapshot:
            return await save_version(
                snapshot, path, progress, allow_pickle=allow_pickle, is_claimed=True
            )


@asynccontextmanager
async def _pinned(key: str, version: int | None, store_name: str) -> AsyncIterator[Snapshot]:
    async with (
        pin(key, version=version, store_name=store_name) as number,
        Snapshot(store_name, [key], number) as snapshot,
    ):
        yield snapshot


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
    """Read a checkpoint into the store, as one version of a key.

    **One process calls it**, and each volume reads its share of the files. The caller reads for a
    volume that cannot, or whose `--allow` does not cover them. Any mesh can then read the key with
    `get_state_dict`, whatever mesh wrote the checkpoint. The version appears only after all of it
    has been read and checked. If a save replaces the checkpoint meanwhile, you get the old one or
    the new one, never a mix.

    A folder is read as the tool that wrote it would read it. A `UserWarning` names anything else in
    it that looks like part of a checkpoint, such as an adapter beside its model.

    Args:
        path: A folder that `save` wrote; a Hugging Face, DCP or Megatron folder; or one safetensors
            or `torch.save` file. It may be on a disk, or at an `s3://`, `gs://` or `az://` URL.
        key: The key to put it under.
        entry: Load only this entry or subtree, such as `"model"`, as if it were the whole
            checkpoint. It is a dotted name, or a path as a tuple.
        allow_pickle: Also read values that only a full unpickler can load. That can run any code,
            so pass it only for files that you trust.
        version: The new version's number; by default the key's next. With `"saved"`, it is the
            number that the version had when `save` wrote it.
        keep: How many of the key's newest versions to keep.
        store_name: The store to put it in.
        progress: Called on another thread with the number of bytes stored since its last call. The
            number is negative if the load starts over.

    Returns:
        The number of the new version.

    Raises:
        CheckpointNotFoundError: The checkpoint, or one of its files, is missing.
        CheckpointError: A file is damaged, or holds something that is not supported or needs
            `allow_pickle`. The message names the file and the cause.
        NotFoundError: The checkpoint has no such entry.
        StoreFullError: The checkpoint does not fit in the store.
        DiskError: The storage refused a read, or could not be reached.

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
        number = None if is_saved else check_version(version)
        keep = check_count("keep", keep)
        source = location_of(path)
        tally = Tally(progress)

        async def attempt() -> int:
            checkpoint = await in_thread(open_checkpoint, source, allow_pickle, entry)
            if is_saved and checkpoint.version is None:
                raise CheckpointError(
                    f'{source} does not say which version it was saved from, so version="saved" '
                    "cannot be used; pass a number, or leave version out"
                )
            wanted = checkpoint.version if is_saved else number
            return await load_checkpoint(
                checkpoint, store_name, key, wanted, keep, allow_pickle, tally
            )

        for _ in range(LOAD_ATTEMPTS - 1):
            try:
                return await attempt()
            except ReplacedError:
                tally.undo()
        return await attempt()


async def load_pretrained(
    model: torch.nn.Module, folder: str | os.PathLike[str] | Location
) -> None:
    """Fill a transformers model from a Hugging Face folder, as `from_pretrained` would.

    **Every rank calls it**, and reads only its own shards from the files. It needs no store and no
    collective. The model may be sharded by FSDP2 or tensor parallelism, and may still be on the
    meta device. Its tensors then go to their mesh's device, or else to torch's default device.

    Names and fused weights are converted by transformers' own table. Buffers that no folder holds,
    such as rotary frequencies, are computed. Weights are cast to the model's dtype, and those that
    transformers transposes are read whole, one layer's at a time. If the config ties a head that
    differs in the folder, the head gets a parameter of its own; give a sharded one that beforehand.

    Args:
        model: A transformers model, built from the folder's config. It may be a pipeline stage
            whose layers have kept their numbers.
        folder: A directory, such as `huggingface_hub.snapshot_download` returns, or an `s3://`,
            `gs://` or `az://` URL.

    Raises:
        MismatchError: The folder leaves part of the model unfilled, or has other shapes.
        CheckpointError: A file is missing or damaged.

    Example:
        >>> from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config
        >>> tiny = GPT2Config(n_layer=1, n_head=1, n_embd=4)
        >>> AutoModelForCausalLM.from_config(tiny).save_pretrained("tiny")
        >>> with torch.device("meta"):
        ...     model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("tiny"))
        >>> await ts.load_pretrained(model, "tiny")  # after any fully_shard
        >>> model.device
        device(type='cpu')
    """
    with profiler_range("meshstore::load_pretrained"):
        await fill_from_folder(model, location_of(folder))
