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
from itertools import islice
from typing import Any, NamedTuple

import torch

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES
from meshstore._tensors.get.names import NameMapping, mapped_container, paths_named, recipe_for
from meshstore._tensors.get.reads import ReadCollector, outline
from meshstore._tensors.get.source import HeldVersion, Source
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.dtypes import can_cast
from meshstore._tensors.values.shares import has_repeats
from meshstore._tensors.values.tree import holds_tensor
from meshstore_core.planner.mapping import stored_names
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
    """What a version holds for the stateful object at one path of the destination."""

    def __init__(
        self,
        source: Source,
        held: HeldVersion,
        root: Path,
        at: Path,
        mapping: NameMapping | None,
        own_state: object,
    ) -> None:
        self._source, self._held, self._mapping, self._at = source, held, mapping, at
        self.contents = held.contents
        self.moved = self._moved(own_state) if mapping is not None and at else None
        self._base = self.moved or root + at
        self._spell: Callable[[str], str] = str

    def respell(self, spell: Callable[[str], str]) -> None:
        """Say how the object's own names, and their prefixes, are spelled in the store."""
        self._spell = spell

    def respelled(self, names: Iterable[Any]) -> dict[Path, Path]:
        """Return the stored path for each entry of the destination that `respell` changed."""
        spelled = {name: self._spell(name) for name in names if isinstance(name, str)}
        return {
            (*self._at, name): (*self._base, new) for name, new in spelled.items() if new != name
        }

    def find(self, path: Path) -> Path | None:
        """Return the stored entry for a path within the object, if there is one."""
        if (source := self._base + path) in self.contents.entries:
            return source
        found = paths_named(self._held, entry_name(source))
        return found[0] if len(found) == 1 else None

    def name_for(self, prefix: str) -> str:
        """Return the stored form of a prefix of the object's names."""
        return unwrapped_name(entry_name((*self._base, self._spell(prefix))))

    def mapped_name(self, name: str) -> str | None:
        """Return the stored name that the mapping gives for a name, if it only renames it."""
        recipe = recipe_for(self._mapping, (*self._at, name))
        if isinstance(recipe, tuple):
            return entry_name(recipe)
        return recipe if isinstance(recipe, str) else None

    def sources(self, name: str) -> list[Path]:
        """Return the stored entries that one of the object's entries is read from."""
        if (recipe := recipe_for(self._mapping, (*self._at, name))) is None:
            source = self.find((self._spell(name) if isinstance(name, str) else name,))
            return [source] if source else []
        return [at for each in stored_names(recipe) for at in paths_named(self._held, each)]

    def is_renamed(self, name: str, sources: list[Path]) -> bool:
        """Whether the entry is one stored entry as it is, rather than a recipe such as a slice."""
        recipe = recipe_for(self._mapping, (*self._at, name))
        return len(sources) == 1 and isinstance(recipe, str | tuple | None)

    def _moved(self, own_state: object) -> Path | None:
        """Return where the mapping finds the object: by its own name, or by its first entries'."""
        if (found := mapped_container(self._held, self._mapping, self._at)) is not None:
            return found
        for name in islice(own_state, 2) if isinstance(own_state, dict) else ():
            found = mapped_container(self._held, self._mapping, (*self._at, name))
            if found and found[-1] == name:
                return found[:-1]
        return None

    def kind(self, source: Path) -> int:
        return self.contents.entries[source].info.kind

    def children(self, source: Path) -> list[Path]:
        return [at for at in self.contents.children.get(source, ()) if at[-1] != METADATA]

    def outline(self, source: Path) -> torch.Tensor | None:
        """Return a meta tensor of a stored tensor's shape and dtype, or None for other entries."""
        entry = self.contents.entries[source]
        return outline(entry) if entry.info.is_tensor else None

    async def value(self, source: Path) -> Any:
        """Read a small entry at once, ahead of the get's own reads."""
        collector = ReadCollector(self._source, Streams(()))
        result = collector.new_value(self._held, source)
        await collector.run()
        return result()

    def shaped(self, source: Path, own: Any, is_in_place: bool = True) -> Any:
        """Build a destination with the structure at `source`, from `own`'s tensors that fit.

        Without `is_in_place` it has new tensors like those, and nothing in `own` counts as missing.
        """
        kind = self.kind(source)
        if isinstance(own, torch.Tensor):
            if not _fits(own, stored := self.outline(source)):
                return Take(source)
            return own if is_in_place else temporary(own, stored, own.device)
        if not holds_tensor(own):
            return own
        if kind in (Kind.LIST, Kind.TUPLE) and isinstance(own, list | tuple):
            pairs = zip(
                self.children(source), [*own, *[None] * len(self.children(source))], strict=False
            )
            items = [self.shaped(*pair, is_in_place) for pair in pairs]
            return items if kind == Kind.LIST else tuple(items)
        if kind not in (Kind.DICT, Kind.ORDERED_DICT) or not isinstance(own, Mapping):
            return Take(source)
        keys = own.keys()  # iterating a TensorDict itself gives its rows
        names = {unwrapped_name(str(name)): name for name in keys}
        has_int_keys = all(type(name) is int for name in keys)
        state: Any = OrderedDict() if isinstance(own, OrderedDict) else {}
        for child in self.children(source):
            name = child[-1] if child[-1] in keys else names.get(unwrapped_name(str(child[-1])))
            if name is not None:
                state[name] = self.shaped(child, own[name], is_in_place)
            else:
                is_int = has_int_keys and str(child[-1]).isdecimal()
                state[int(child[-1]) if is_int else child[-1]] = Take(child)
        for name, value in own.items():
            # Keep a named tensor that is not stored, so that it is reported as missing. Numbered
            # entries are dropped, as their count may vary.
            is_kept = type(value) is dict and not value
            if name not in state and (
                is_kept or (is_in_place and holds_tensor(value) and not has_int_keys)
            ):
                state[name] = value
        if hasattr(own, "_metadata"):
            state._metadata = own._metadata
        return state


def temporary(
    own: torch.Tensor, stored: torch.Tensor | None, device: torch.device | None = None
) -> torch.Tensor:
    """Allocate a tensor to read into in place of `own`.

    It has the stored dtype where a cast is possible, so that nothing is rounded. A plain tensor is
    on the CPU unless `device` is given.
    """
    dtype = stored.dtype if stored is not None and can_cast(stored.dtype, own.dtype) else None
    is_plain = type(own) in PLAIN_TYPES
    return torch.empty_like(own, dtype=dtype, device=device or ("cpu" if is_plain else None))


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

    `what` names the object in messages, and `target` is the object.
    """

    # If False, a state that has no tensors is replaced whole by what is stored.
    is_matched_by_name = False

    def __init__(self, what: str, target: Any) -> None:
        self.what = what
        self.target = target
        self.state: Any = self._state_dict()
        self.maybe_missing: set[Path] = set()  # not stored, but a load hook may supply them
        self.also_used: list[Path] = []  # stored entries that it takes, but not as reads

    async def destination(self, stored: StoredSubtree) -> Any:
        """Return the state dict that the get is to fill."""
        if (source := stored.find(())) is None:
            return self.state
        # A scheduler's tensors are its optimizer's learning rates, some of them under several
        # names, so they must not be written in place.
        is_in_place = not isinstance(self.target, torch.optim.lr_scheduler.LRScheduler)
        return stored.shaped(source, self.state, is_in_place)

    def load(self, state: Any, unread: list[Path], check: LateCheck | None = None) -> None:
        """Load the filled state. `unread` are the entries in it for which nothing was stored."""
        self.target.load_state_dict(state)

    def result(self, state: Any) -> Any:
        """Return what the get returns if this object is its whole destination."""
        return state

    def _state_dict(self) -> Any:
        return self.target.state_dict()
