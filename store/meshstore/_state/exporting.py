"""Plans a save or a conversion so that, for a Hugging Face model, the folder is that model.

`from_pretrained` trusts `config.json`. It ties what the config ties, fills any missing name at
random, and computes in the config's dtype. So the config is written with the weights, and made true
of them. It comes from the first of these that exists:

1. The facts that were stored with the model: see `huggingface.py`.
2. The source folder's `config.json`.
3. The `config.json` that the user put into the target.

The last two say nothing of ties or float32, so transformers is asked, if it is installed.

With `entry=` or `dtype=`, the result is for other tools, and takes their names on disk. Without
either, it must also load back as it was put, so it keeps its names.

torch and transformers are imported only where they are needed, as the command line uses this.
"""

import json
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from meshstore._tensors.checkpoint_files import offline
from meshstore._tensors.checkpoint_files.casting import (
    castable,
    check_dtype,
    kept_in_float32,
    main_dtype,
)
from meshstore._tensors.checkpoint_files.file_names import ADAPTERS
from meshstore._tensors.checkpoint_files.files import first_few, optional_json
from meshstore._tensors.checkpoint_files.model import Checkpoint, CheckpointEntry, SavedTensor
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.rewriting import Rewrite
from meshstore._tensors.checkpoint_files.selecting import EntryName
from meshstore_core.errors import CheckpointError
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name, unwrapped_name
from meshstore_core.storage import Location, location_of
from meshstore_core.workers import in_thread

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_Facts = dict[str, Any]
_Tensors = dict[str, SavedTensor]


async def export(
    source: object,
    folder: object,
    entry: EntryName | None = "model",
    dtype: object = None,
    *,
    allow_pickle: bool = False,
) -> None:
    """Write one entry of a checkpoint as a model's folder. It needs no store."""
    checkpoint, rewrite = await in_thread(
        open_for_export, source, folder, entry, check_dtype(dtype), allow_pickle
    )
    await offline.convert(checkpoint, folder, lambda nbytes: None, rewrite)


def open_for_export(
    source: object, folder: object, entry: EntryName | None, dtype: str | None, allow_pickle: bool
) -> tuple[Checkpoint, Rewrite]:
    """Open a checkpoint, and plan what `offline.convert` is to write of it."""
    target = location_of(folder)
    checkpoint = open_checkpoint(source, allow_pickle, entry)
    is_whole_folder = entry is None and location_of(source).is_dir()
    beside = checkpoint.files[0].parent if is_whole_folder else None
    return checkpoint, plan_export(checkpoint.items, target, dtype, entry is not None, beside)


def plan_export(
    items: list[CheckpointEntry],
    target: Location,
    dtype: str | None,
    has_entry: bool,
    source_folder: Location | None = None,
) -> Rewrite:
    """Decide what to write into `target` for these entries."""
    rewrite = Rewrite(items)
    is_export = has_entry or dtype is not None
    rewrite.is_export = is_export
    tensors = {_name(item.path): item.value for item in items if _is_visible_tensor(item)}
    facts = _stored_facts(items) if tensors else {}
    if facts.get("names") == "disk" and "adapter" not in facts:
        facts = _ask_transformers(facts, tensors, target, is_from_disk=True)
    elif not facts and tensors and _is_flat(items):
        facts = _facts_from_files(tensors, source_folder, target)
    elif "config" in facts and is_export:
        from .blueprints import check_whole

        check_whole(facts["config"], tensors)
    if "adapter" in facts and (is_export or facts.get("names") == "disk"):
        _plan_adapter(rewrite, tensors, facts, dtype, target)
    elif "config" in facts and (is_export or facts.get("conversion") != "required"):
        _plan_model(rewrite, tensors, facts, dtype, target)
    elif "config" in facts and optional_json(target / CONFIG):
        raise CheckpointError(
            f"{target} has a {CONFIG}, but transformers would misread this model under its own "
            "names. To export it, pass dtype=. To save it as it is, choose another folder."
        )
    elif is_export:
        kept = kept_in_float32(_sizes(tensors), dtype or "", [], is_one_model=False)
        # Nothing tells which ties a reader knows of, so a state dict gets every name written.
        _copy_tensors(rewrite, dtype, kept, {} if _is_flat(items) else None)
    return rewrite


# Where the facts come from


def _stored_facts(items: list[CheckpointEntry]) -> _Facts:
    metadata = next((item.value for item in items if item.path == (METADATA,)), None)
    if metadata is None or '"meshstore"' not in json.dumps(metadata):
        return {}
    from meshstore._tensors.checkpoint_files.plain_values import from_json

    return dict(from_json(metadata).get("", {}).get("meshstore") or {})


def _facts_from_files(tensors: _Tensors, source: Location | None, target: Location) -> _Facts:
    if source is not None and all(name.startswith(("base_model.", "prompt_")) for name in tensors):
        adapter_config = optional_json(source / ADAPTER_CONFIG)
        if adapter_config:
            return {"adapter": {"config": adapter_config, "is_resized": False}, "names": "disk"}
    for folder in filter(None, [source, target]):
        config = optional_json(folder / CONFIG)
        if "model_type" in config:
            config.pop("transformers_weights", None)
            generation_config = optional_json(folder / GENERATION_CONFIG)
            facts = {"config": config, "generation_config": generation_config}
            return _ask_transformers(facts, tensors, folder, is_from_disk=folder is source)
    return {}


def _ask_transformers(
    facts: _Facts, tensors: _Tensors, folder: Location, is_from_disk: bool
) -> _Facts:
    """Complete the facts for tensors that are to keep their names, and check that they fit."""
    from .blueprints import facts_for_tensors

    learned = facts_for_tensors(facts["config"], tensors, folder, is_from_disk)
    return facts | learned | {"conversion": None}


# What is written


def _plan_model(
    rewrite: Rewrite, tensors: _Tensors, facts: _Facts, dtype: str | None, target: Location
) -> None:
    _check_no_file(target / ADAPTER_CONFIG, "a whole model")
    patterns = facts.get("float32", {}).get(dtype, [])
    kept = kept_in_float32(_sizes(tensors), dtype or "", patterns, is_one_model=True)
    ties = {name: to for name, to in facts.get("ties", {}).items() if {name, to} <= tensors.keys()}
    # Whether separate tensors have equal values is known only once they are written. Until then
    # the config may yet lose its ties, so every name is written.
    in_doubt = [(name, to) for name, to in ties.items() if tensors[name] is not tensors[to]]
    if in_doubt:
        ties = {}
    if facts.get("conversion") and rewrite.is_export:
        own_names = _convert_names(rewrite, tensors, facts, ties)
        kept = {name for name, sources in own_names.items() if not kept.isdisjoint(sources)}
        renamed = {sources[0]: name for name, sources in own_names.items()}
        in_doubt = [(renamed[name], renamed[to]) for name, to in in_doubt]
    written = _copy_tensors(rewrite, dtype, kept, ties)

    files = {CONFIG: _with_dtype(facts["config"], dtype or main_dtype(_sizes(written)))}
    generation_config = facts.get("generation_config")
    if generation_config:
        # One that was only derived from the config must not replace one that a person wrote.
        existing = optional_json(target / GENERATION_CONFIG)
        is_replaceable = not existing or _is_derived(existing, optional_json(target / CONFIG))
        if is_replaceable or not _is_derived(generation_config, facts["config"]):
            files[GENERATION_CONFIG] = generation_config
    pairs = [(written[name], written[to]) for name, to in in_doubt]
    rewrite.side_files = partial(_side_files, files, pairs)


def _convert_names(
    rewrite: Rewrite, tensors: _Tensors, facts: _Facts, ties: dict[str, str]
) -> dict[str, list[str]]:
    """Give the entries their names on disk, and return the own names that each was made from."""
    from .blueprints import build_model
    from .conversions import to_disk

    unchanged = {name: [name] for name in tensors}
    model = build_model(facts["config"], facts["config"]["architectures"][0])
    if model is None and facts["conversion"] == "required":
        raise CheckpointError(
            f"a {facts['config']['architectures'][0]} has another layout on disk, which only "
            "transformers knows. Install a release of transformers that has that model."
        )
    if model is None:
        return unchanged
    untied = {name: tensor for name, tensor in tensors.items() if name not in ties}
    converted = to_disk(model, untied)
    if {name: result.tensor for name, result in converted.items()} == untied:
        return unchanged
    for name, result in converted.items():
        if not isinstance(result.recipe, str):
            rewrite.compute(result.tensor, result.computation, name)
    _replace_entries(rewrite, {name: result.tensor for name, result in converted.items()}, facts)
    return {name: list(result.computation.sources) for name, result in converted.items()}


def _plan_adapter(
    rewrite: Rewrite, tensors: _Tensors, facts: _Facts, dtype: str | None, target: Location
) -> None:
    _check_no_file(target / CONFIG, "an adapter")
    adapter = dict(facts["adapter"])
    if facts.get("names") != "disk":
        names = adapter.pop("names")
        if names is None:
            raise CheckpointError(
                "only the live model can tell what PEFT saves of this adapter. Restore the model, "
                'publish it with peft="adapter", and save that key.'
            )
        missing = names.keys() - tensors.keys()
        if missing:
            raise CheckpointError(f"the adapter is not whole: it lacks {first_few(missing)}")
        tensors = {on_disk: tensors[own] for own, on_disk in names.items()}
        _replace_entries(rewrite, tensors, {"adapter": adapter})
    kept = kept_in_float32(_sizes(tensors), dtype or "", [], is_one_model=False)
    _copy_tensors(rewrite, dtype, kept, {})
    rewrite.side_files = partial(_side_files, {ADAPTER_CONFIG: adapter["config"]}, [])
    rewrite.only_file = ADAPTERS[0]


def _check_no_file(file: Location, what: str) -> None:
    if optional_json(file):
        raise CheckpointError(
            f"{file} would make from_pretrained misread a folder that holds {what}. Save to "
            "another folder."
        )


def _replace_entries(rewrite: Rewrite, tensors: _Tensors, facts: _Facts) -> None:
    """Write these tensors, which have their names on disk, in place of the model's own."""
    from meshstore._tensors.checkpoint_files.plain_values import to_json

    metadata = to_json({"": {"meshstore": facts | {"names": "disk"}}}, "the model's facts", False)
    rewrite.items = [CheckpointEntry((), Kind.ORDERED_DICT, None)]
    rewrite.items += [CheckpointEntry((name,), None, tensor) for name, tensor in tensors.items()]
    rewrite.items.append(CheckpointEntry((METADATA,), Kind.OBJECT, metadata))


def _copy_tensors(
    rewrite: Rewrite, dtype: str | None, kept: set[str], ties: dict[str, str] | None
) -> _Tensors:
    """Cast the tensors, separate the names that share one, and return the result by name.

    Names go on sharing a tensor only if `ties` connects them, or if it is None.
    """
    named = [(_name(item.path), item.value) for item in rewrite.items if _is_visible_tensor(item)]
    to_cast = castable(named) - {tensor for name, tensor in named if name in kept}
    tensors: _Tensors = {}
    copies: dict[SavedTensor, dict[str, SavedTensor]] = {}
    items = []
    stale_codes = set()
    for item in rewrite.items:
        if _is_visible_tensor(item):
            name = _name(item.path)
            source = item.value
            new_dtype = dtype if dtype and source in to_cast else source.dtype
            by_tie = copies.setdefault(source, {})
            tie = "" if ties is None else _end_of_ties(name, ties)
            if tie not in by_tie:
                needs_copy = by_tie or new_dtype != source.dtype
                by_tie[tie] = rewrite.copy(source, name, new_dtype) if needs_copy else source
            if new_dtype != source.dtype:
                stale_codes.add((CODES, repr(item.path)))
            tensors[name] = by_tie[tie]
            item = item._replace(value=by_tie[tie])
        items.append(item)
    # A quantized wrapper's codes would restore its values from before the cast, so drop them.
    rewrite.items = [item for item in items if item.path[:2] not in stale_codes]
    return tensors


def _end_of_ties(name: str, ties: dict[str, str]) -> str:
    for _ in ties:  # a tie may lead to another
        name = ties.get(name, name)
    return name


# The config


def _with_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Return a config with this dtype, also in the configs of its parts and under the old name."""
    if dtype is None:
        return config
    updated = {"dtype": dtype, **config}
    for name, value in config.items():
        if name in ("dtype", "torch_dtype"):
            updated[name] = dtype
        elif isinstance(value, dict) and "model_type" in value:
            updated[name] = _with_dtype(value, dtype)
    return updated


def _is_derived(generation_config: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether it only repeats the config. transformers' own mark of that survives any edit."""
    text_config = config.get("text_config") or {}
    for name, value in generation_config.items():
        if name.startswith(("_", "transformers_version", "use_cache", "output_")):
            continue
        if value not in (config.get(name), text_config.get(name)):
            return False
    return bool(generation_config.get("_from_model_config"))


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config that does not tie the head, where that changes nothing else.

    In T5 and its relatives the setting also scales the decoder's output. It stays there, and
    transformers leaves tensors apart that differ on disk.
    """
    if config.get("scale_decoder_outputs", config.get("is_encoder_decoder")):
        return config
    updated = config | {"tie_word_embeddings": False}
    if "tie_word_embeddings" in config.get("text_config", {}):
        updated["text_config"] = _untied(config["text_config"])
    return updated


def _side_files(
    files: dict[str, dict[str, Any]],
    tied_pairs: list[tuple[SavedTensor, SavedTensor]],
    digests: Mapping[SavedTensor, str],
) -> dict[str, bytes]:
    if any(digests[first] != digests[second] for first, second in tied_pairs):
        files = files | {CONFIG: _untied(files[CONFIG])}
    texts = {name: json.dumps(fields, indent=2, sort_keys=True) for name, fields in files.items()}
    return {name: f"{text}\n".encode() for name, text in texts.items()}


# Entries


def _name(path: Path) -> str:
    return unwrapped_name(entry_name(path))


def _is_visible_tensor(item: CheckpointEntry) -> bool:
    return item.kind is None and item.path[:1] != (CODES,)


def _is_flat(items: list[CheckpointEntry]) -> bool:
    """Whether the value looks like one module's state dict: all its tensors lie in one dict."""
    return all(len(item.path) == 1 for item in items if _is_visible_tensor(item))


def _sizes(tensors: _Tensors) -> dict[str, tuple[str, int]]:
    return {name: (tensor.dtype, prod(tensor.shape)) for name, tensor in tensors.items()}
