"""Optimizers, and any other object with `state_dict` and `load_state_dict`, as destinations.

An object's own state dict often has another structure than the stored one: a new optimizer has no
state at all. So a `StatefulLoader` works in two steps:

1. `destination` builds a state dict with the stored structure. It uses the object's own tensors
   where they fit, so that no second copy of them is needed.
2. Once the get has filled that like any other state dict, `load` passes it to the object's
   `load_state_dict`, as `dcp.load` does.

`modules.py` has the loader for an `nn.Module`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from meshstore_core.errors import InvalidValueError
from meshstore_core.planner.mapping import stored_names
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name, unwrapped_name

from .._dtensor.tensors import PLAIN_TYPES, is_dtensor
from .._get.names import NameMapping, mapped_container, paths_named, recipe_for
from .._get.reads import ReadCollector
from .._get.source import HeldVersion, Source
from .._transports.staging import Streams
from .._values.dtypes import can_cast, stored_dtype
from .._values.shares import has_repeats
from .._values.tree import holds_tensor


class Take(NamedTuple):
    """A placeholder for one given stored entry, whatever its own name or the mapping say."""

    source: Path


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

    @property
    def is_one_value(self) -> bool:
        """Whether it is stored as a pickle or a single tensor, and so has no entries to match."""
        source = self.find(())
        return source is not None and self.kind(source) >= Kind.OBJECT

    def find(self, path: Path) -> Path | None:
        """Return the stored entry for a path within the object, if there is one."""
        if (source := self._base + path) in self.contents.entries:
            return source
        found = paths_named(self._held, entry_name(source))
        return found[0] if len(found) == 1 else None

    def name_for(self, prefix: str) -> str:
        """Return the stored form of a prefix of the object's names."""
        return unwrapped_name(entry_name((*self._base, prefix)))

    def mapped_name(self, name: str) -> str | None:
        """Return the stored name that the mapping gives for a name, if it only renames it."""
        recipe = recipe_for(self._mapping, (*self._at, name))
        if isinstance(recipe, tuple):
            return entry_name(recipe)
        return recipe if isinstance(recipe, str) else None

    def sources(self, name: str) -> list[Path]:
        """Return the stored entries that one of the object's entries is read from."""
        if (recipe := recipe_for(self._mapping, (*self._at, name))) is None:
            return [source] if (source := self.find((name,))) else []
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
        if not (info := self.contents.entries[source].info).is_tensor:
            return None
        return torch.empty(info.group.layout.shape, dtype=stored_dtype(info.group), device="meta")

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
            if not _fits(own, outline := self.outline(source)):
                return Take(source)
            return own if is_in_place else temporary(own, outline, own.device)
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
        self.warnings: list[Warning] = []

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


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in group.items() if name not in ("params", "param_names")}


class OptimizerLoader(StatefulLoader):
    """Loads an optimizer. The state that a new one lacks is created, sharded like its parameters.

    The stored state may be by number, from `optimizer.state_dict()`, or by name, from DCP's
    `get_state_dict`. Names are looked up in `modules`, which are the modules in the same
    destination. If pipeline stages saved it with a `Checkpointer`, the stored `param_groups` is a
    dict with the groups of all stages.
    """

    is_matched_by_name = True

    def __init__(self, what: str, target: Any, modules: list[nn.Module]) -> None:
        super().__init__(what, target)
        self._modules = modules
        self._keys: list[list[Any]] | None = None  # what each parameter is stored under
        self._groups: list[dict[str, Any]] | None = None  # the stored groups, if found by name

    async def destination(self, stored: StoredSubtree) -> Any:
        root, listed = stored.find(()), stored.find(("param_groups",))
        if root is None or listed is None:
            return self.state
        states = {str(at[-1]): at for at in stored.children((*root, "state"))}
        found = await stored.value(listed)
        self._groups = self._own_groups(list(found.values()) if isinstance(found, dict) else found)
        if self._groups is None and isinstance(found, dict):
            raise InvalidValueError(
                f"{self.what}: no stored group has the names of the parameters in one of this "
                "optimizer's groups. Pass their module in the same destination, so that their "
                "names are known."
            )
        groups = [group["params"] for group in self._groups or found]
        self._keys = self._by_name(groups, states) or self._by_position(groups)
        destination: dict[Any, Any] = {at[-1]: Take(at) for at in stored.children(root)}
        destination["state"] = {}
        for keys, group in zip(self._keys, self.target.param_groups, strict=True):
            for key, parameter in zip(keys, group["params"], strict=True):
                if (source := states.get(str(key))) is not None:
                    own = self._state_of(parameter, stored, source)
                    destination["state"][key] = stored.shaped(source, own) if own else Take(source)
        # By position, state that belongs to no parameter is passed on, as torch does.
        if self._keys is groups:
            known = {str(key) for keys in groups for key in keys}
            destination["state"] |= {at[-1]: Take(at) for n, at in states.items() if n not in known}
        if not destination["state"]:
            del destination["state"]  # an empty dict would be replaced by all that is stored
        return destination

    def load(self, state: Any, unread: list[Path], check: LateCheck | None = None) -> None:
        if self._keys is not None:
            state.setdefault("state", {})
            state["param_groups"] = self._groups or state["param_groups"]
            for group, keys in zip(state["param_groups"], self._keys, strict=True):
                if group["params"] != keys:
                    group.pop("param_names", None)  # torch then keeps the optimizer's own
                group["params"] = keys
        self.target.load_state_dict(state)

    def _own_groups(self, stored: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """For each of the optimizer's groups, find the stored settings of its parameters.

        Returns None if some group has no parameter whose name is in a stored group.
        """
        names, picked = self._names(), []
        group_of = {
            unwrapped_name(name): at
            for at, group in enumerate(stored)
            for name in group["params"]
            if isinstance(name, str)
        }
        groups = self.target.param_groups
        for position, group in enumerate(groups):
            own = (name for each in group["params"] for name in names[id(each)])
            found = [stored[at] for at in sorted({group_of[n] for n in own if n in group_of})]
            if not found and (group["params"] or not group_of):
                return None
            empty = stored[position] if len(stored) == len(groups) else group
            settings = [_settings(each) for each in found or [empty]]
            if any(repr(each) != repr(settings[0]) for each in settings):
                raise InvalidValueError(
                    f"{self.what}: one of this optimizer's groups has parameters that were saved "
                    f"with different settings, {settings!r:.400}. Group them as they were when "
                    "they were saved."
                )
            picked.append({**settings[0], "params": [n for each in found for n in each["params"]]})
        return picked

    def _names(self) -> defaultdict[int, list[str]]:
        """Return the names that each parameter may be stored under, by the parameter's id."""
        names: defaultdict[int, list[str]] = defaultdict(list)
        groups = self.target.param_groups
        for name, parameter in chain(
            *(zip(g.get("param_names", ()), g["params"], strict=False) for g in groups),
            *(module.named_parameters(remove_duplicate=False) for module in self._modules),
        ):
            plain = unwrapped_name(name)
            names[id(parameter)] += plain, plain.removeprefix("module.")
        return names

    def _by_position(self, groups: list[list[Any]]) -> list[list[Any]]:
        stored, own = list(map(len, groups)), [len(g["params"]) for g in self.target.param_groups]
        if stored != own:
            raise InvalidValueError(
                f"{self.what}: the stored optimizer has groups of {stored} parameters, but this "
                f"one has {own}; build it over the same parameters"
            )
        return groups

    def _by_name(self, groups: list[list[Any]], states: dict[str, Path]) -> list[list[Any]] | None:
        """Return each parameter's stored key, by group, or None if they must go by position."""
        listed = [key for keys in groups for key in keys]
        own_groups = self.target.param_groups
        if not all(isinstance(key, str) for key in listed) or len(groups) != len(own_groups):
            return None
        stored = {unwrapped_name(key): key for key in (*listed, *states)}
        names = self._names()
        found = [
            [next((stored[n] for n in names[id(p)] if n in stored), None) for p in group["params"]]
            for group in own_groups
        ]
        keys = [key for each in found for key in each if key is not None]
        if keys and len(set(keys)) == len(keys):
            if len(keys) < sum(map(len, found)) and not set(keys).isdisjoint(listed):
                cause = (
                    "some of this optimizer's parameters have names that were not stored, and get "
                    "no state"
                )
                self.warnings.append(UserWarning(f"{self.what}: {cause}."))
            return [[key or (at, n) for n, key in enumerate(each)] for at, each in enumerate(found)]
        self.warnings.append(
            UserWarning(
                f"{self.what}: the state is stored by parameter names, but those cannot be paired "
                "with this optimizer's parameters, so it is matched by order. To match by name, "
                "pass the module in the same destination."
            )
        )
        return None

    def _state_of(
        self, parameter: torch.Tensor, stored: StoredSubtree, source: Path
    ) -> dict[str, Any]:
        """Return the tensors to fill in place for one parameter's state, stored at `source`."""
        outlines = {at: stored.outline(at) for at in stored.children(source)}
        wanted = {at: each for at, each in outlines.items() if each is not None and each.ndim}
        own = self.target.state.get(parameter, {})
        is_encoded = any((CODES, repr(at)) in stored.contents.entries for at in wanted)
        is_factored = any(each.shape != parameter.shape for each in wanted.values())
        if not own and (is_encoded or (is_factored and is_dtensor(parameter))):
            own = self._first_state(parameter)
        state = {}
        for at, outline in wanted.items():
            if isinstance(found := own.get(at[-1]), torch.Tensor):
                state[str(at[-1])] = found
            elif is_dtensor(parameter) and outline.shape == parameter.shape:
                state[str(at[-1])] = torch.zeros_like(parameter, dtype=outline.dtype)
        return state

    def _first_state(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Return the state that the optimizer would create for a parameter.

        Only a step reveals how state is sharded or quantized. So a shallow copy of the optimizer
        takes one, on a clone of the parameter with a zero gradient.
        """
        stand_in = parameter.detach().clone().requires_grad_()
        stand_in.grad = torch.zeros_like(stand_in)
        groups = self.target.param_groups
        group = next(each for each in groups if any(p is parameter for p in each["params"]))
        trial = object.__new__(type(self.target))
        vars(trial).update(
            vars(self.target),
            state=defaultdict(dict),
            param_groups=[{**group, "params": [stand_in]}],
            _optimizer_step_pre_hooks={},
            _optimizer_step_post_hooks={},
        )
        with torch.compiler.set_stance("force_eager"):
            type(trial).step(trial)
        state: dict[str, Any] = trial.state[stand_in]
        return state
