"""Any object with `state_dict` and `load_state_dict`, as a destination.

An object's own state dict often has another structure than the stored one: a new optimizer has no
state at all. So a `StatefulLoader` works in two steps:

1. `destination` builds a state dict with the stored structure. It uses the object's own tensors
   where they fit, so that no second copy of them is needed.
2. Once the get has filled that like any other state dict, `load` passes it to the object's
   `load_state_dict`, as `dcp.load` does.

`modules.py` and `optimizers.py` have the loaders for those two.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, has_repeats
from meshstore._tensors.get.names import NameMapping, mapped_container, paths_named, recipe_for
from meshstore._tensors.get.reads import ReadCollector, meta_tensor
from meshstore._tensors.get.source import HeldVersion, Source
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.dtypes import can_cast
from meshstore._tensors.values.tree import holds_tensor
from meshstore_core.planner.mapping import Recipe, stored_names
from meshstore_core.schema import METADATA, Kind, Path, entry_name, unwrapped_name


class Take(NamedTuple):
    """A placeholder for one given stored entry, whatever its own name or the mapping say."""

    source: Path | None  # None for one that is known to be missing


class LateCheck(NamedTuple):
    """A check of names that is made after `load_state_dict`, because load hooks decide it.

    `apply` takes the names that the load left missing and the stored entries that it left unused.
    It raises or warns according to the get's `strict`.
    """

    is_strict: bool
    apply: Callable[[Iterable[Path], list[Path]], None]


class StoredSubtree:
    """What a version holds for the stateful object at one path of the destination.

    Attributes:
        spell: Turns the object's own names, and their prefixes, into the stored ones. A loader sets
            it if they differ.
    """

    def __init__(
        self,
        source: Source,
        version: HeldVersion,
        root: Path,
        path: Path,
        mapping: NameMapping | None,
        own_state: object,
    ) -> None:
        self.contents = version.contents
        self.spell: Callable[[str], str] = str
        self._source = source
        self._version = version
        self._mapping = mapping
        self._path = path
        self._mapped_base = self._find_by_mapping(own_state)
        self._base = self._mapped_base or root + path

    def moved_paths(self, state: object) -> dict[Path, Path]:
        """Return the stored paths of the object and its entries, where those are not their own."""
        moved = {}
        if self._mapped_base:
            moved[self._path] = self._mapped_base
        if isinstance(state, dict):
            for name in state:
                if isinstance(name, str) and self.spell(name) != name:
                    moved[*self._path, name] = (*self._base, self.spell(name))
        return moved

    def find(self, path: Path) -> Path | None:
        """Return the stored entry for a path within the object, if there is one."""
        source = self._base + path
        if source in self.contents.entries:
            return source
        namesakes = paths_named(self._version, entry_name(source))
        return namesakes[0] if len(namesakes) == 1 else None

    def name_for(self, prefix: str) -> str:
        """Return the stored form of a prefix of the object's names."""
        return unwrapped_name(entry_name((*self._base, self.spell(prefix))))

    def recipe(self, name: str) -> Recipe | None:
        """Return what the mapping gives for one of the object's entries."""
        return recipe_for(self._mapping, (*self._path, name))

    def mapped_entry(self, dotted_name: str) -> Path | None:
        """Return the one stored entry that the mapping gives for a name outside the object."""
        return mapped_container(self._version, self._mapping, (dotted_name,))

    def sources(self, name: str) -> list[Path]:
        """Return the stored entries that one of the object's entries is read from."""
        recipe = self.recipe(name)
        if recipe is None:
            source = self.find((self.spell(name) if isinstance(name, str) else name,))
            return [source] if source else []
        paths = []
        for stored_name in stored_names(recipe):
            paths += paths_named(self._version, stored_name)
        return paths

    def kind(self, source: Path) -> int:
        return self.contents.entries[source].info.kind

    def children(self, source: Path) -> list[Path]:
        return [path for path in self.contents.children.get(source, ()) if path[-1] != METADATA]

    def meta_tensor(self, source: Path) -> torch.Tensor | None:
        """Return a meta tensor of a stored tensor's shape and dtype, or None for other entries."""
        entry = self.contents.entries[source]
        return meta_tensor(entry) if entry.info.is_tensor else None

    async def value(self, source: Path) -> Any:
        """Read a small entry at once, ahead of the get's own reads."""
        collector = ReadCollector(self._source, Streams(()))
        result = collector.new_value(self._version, source)
        await collector.run()
        return result()

    def shaped(self, source: Path, own: Any, is_in_place: bool = True) -> Any:
        """Build a destination with the structure at `source`, from `own`'s tensors that fit.

        Without `is_in_place` it has new tensors like those, and nothing in `own` counts as missing.
        """
        if isinstance(own, torch.Tensor):
            stored = self.meta_tensor(source)
            if not _fits(own, stored):
                return Take(source)
            return own if is_in_place else temporary(own, stored, own.device)
        if not holds_tensor(own):
            return own
        kind = self.kind(source)
        if kind in (Kind.DICT, Kind.ORDERED_DICT) and isinstance(own, Mapping):
            return self._shaped_dict(source, own, is_in_place)
        if kind in (Kind.LIST, Kind.TUPLE) and isinstance(own, list | tuple):
            items = []
            for child, own_item in zip(
                self.children(source), chain(own, repeat(None)), strict=False
            ):
                items.append(self.shaped(child, own_item, is_in_place))
            return items if kind == Kind.LIST else tuple(items)
        return Take(source)

    def _shaped_dict(self, source: Path, own: Mapping[Any, Any], is_in_place: bool) -> Any:
        keys = own.keys()  # iterating a TensorDict itself gives its rows
        by_plain_name = {unwrapped_name(str(name)): name for name in keys}
        has_int_keys = all(type(name) is int for name in keys)
        state: Any = OrderedDict() if isinstance(own, OrderedDict) else {}
        for child in self.children(source):
            name = child[-1]
            if name not in keys:
                name = by_plain_name.get(unwrapped_name(str(name)), name)
            if name in keys:
                state[name] = self.shaped(child, own[name], is_in_place)
            elif has_int_keys and str(name).isdecimal():  # DCP saves an int key as a str
                state[int(name)] = Take(child)
            else:
                state[name] = Take(child)
        for name, value in own.items():
            if name in state:
                continue
            # Keep a named tensor that is not stored, so that it is reported as missing. Numbered
            # entries are dropped, as their count may vary. DCP saves no trace of an empty dict.
            is_missing = is_in_place and not has_int_keys and holds_tensor(value)
            if is_missing or (type(value) is dict and not value):
                state[name] = value
        if hasattr(own, "_metadata"):
            state._metadata = own._metadata
        return state

    def _find_by_mapping(self, own_state: object) -> Path | None:
        """Return where the mapping finds the object: by its own name, or by its first entries'."""
        if self._mapping is None or not self._path:
            return None
        source = mapped_container(self._version, self._mapping, self._path)
        if source is not None or not isinstance(own_state, dict):
            return source
        for name in islice(own_state, 2):
            source = mapped_container(self._version, self._mapping, (*self._path, name))
            if source and source[-1] == name:
                return source[:-1]
        return None


def temporary(
    own: torch.Tensor, stored: torch.Tensor | None, device: torch.device | str | None = None
) -> torch.Tensor:
    """Allocate a tensor to read into in place of `own`.

    It has the stored dtype where a cast is possible, so that nothing is rounded. A plain tensor is
    on the CPU unless `device` is given.
    """
    dtype = None
    if stored is not None and can_cast(stored.dtype, own.dtype):
        dtype = stored.dtype
    if device is None and type(own) in PLAIN_TYPES:
        device = "cpu"
    return torch.empty_like(own, dtype=dtype, device=device)


def _fits(own: torch.Tensor, stored: torch.Tensor | None) -> bool:
    """Whether `own` can be filled in place.

    A subclass such as a DTensor always counts, so that a mismatch is reported, and it is not
    silently replaced by a whole plain tensor.
    """
    if type(own) not in PLAIN_TYPES:
        return True
    if stored is None or own.is_meta or own.layout is not torch.strided or has_repeats(own):
        return False
    is_castable = own.dtype is stored.dtype or can_cast(stored.dtype, own.dtype)
    return own.shape == stored.shape and is_castable


class StatefulLoader:
    """Loads any object that has `state_dict` and `load_state_dict`.

    `what` names the object in messages, `target` is the object, and `state` is its state dict.
    """

    # If False, a state that has no tensors is replaced whole by what is stored.
    is_matched_by_name = False

    def __init__(self, what: str, target: Any, state: Any) -> None:
        self.what = what
        self.target = target
        self.state = state
        self.maybe_missing: set[Path] = set()  # not stored, but a load hook may supply them
        self.also_used: list[Path] = []  # stored entries that it takes, but not as reads

    async def destination(self, stored: StoredSubtree) -> Any:
        """Return the state dict that the get is to fill."""
        source = stored.find(())
        if source is None:
            return self.state
        # A scheduler's tensors are its optimizer's learning rates, some of them under several
        # names, so they must not be written in place.
        is_in_place = not isinstance(self.target, torch.optim.lr_scheduler.LRScheduler)
        return stored.shaped(source, self.state, is_in_place)

    def load(self, state: Any, unread: list[Path], check: LateCheck) -> None:
        """Load the filled state. `unread` are the entries in it for which nothing was stored."""
        self.target.load_state_dict(state)

    def result(self, state: Any) -> Any:
        """Return what the get returns if this object is its whole destination."""
        return state
