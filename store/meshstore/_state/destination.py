"""Matches a container, such as a state dict, with the entries of a stored version.

Each leaf of the destination looks for its stored entry in this order:

1. what `mapping=` says;
2. the entry with the same path;
3. the one entry with the same dotted name, ignoring what torch's module wrappers add to names. This
   also lets the key `2` find the `"2"` that DCP saved.

A tensor is filled in place. Any other leaf is a *placeholder*, and is replaced by the stored value.
So is a container that has nothing to fill in place, such as a new optimizer's empty `state`. A
*stateful object*, which has `state_dict` and `load_state_dict`, is matched as its state dict, and
loads that once it is filled (`stateful.py`).

For example, the destination `{"w": tensor, "step": 0, "optim":
optimizer}` has `tensor` filled, has `0` replaced by the stored step, and has
`optimizer.load_state_dict` called.

Whatever is left over on either side is a mismatch, and `strict` decides whether that raises or
warns. `Destination` is what the get calls. `_Match` does the pairing for one version.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError, MismatchError
from meshstore_core.planner.mapping import Recipe, stored_names
from meshstore_core.regions import Shape
from meshstore_core.schema import METADATA, Kind, Path, entry_name, label, unwrapped_name

from .._dtensor.modes import plain_torch
from .._dtensor.tensors import (
    PLAIN_TYPES,
    Local,
    Unwrapper,
    gathered_parameters,
    is_dtensor,
    storage_address,
)
from .._get.aliases import memory_key
from .._get.names import (
    Mismatch,
    NameMapping,
    check_mapping,
    find_entry,
    mapped_container,
    paths_named,
    recipe_for,
    unknown_names,
)
from .._get.reads import ReadCollector, Result
from .._get.source import HeldVersion
from .._transports.staging import Streams
from .._values.shares import shares_to_fill
from .._values.tree import (
    Node,
    flatten,
    flatten_state,
    holds_tensor,
    is_stateful,
    replace_leaves,
    walk,
)
from .modules import ModuleLoader
from .stateful import LateCheck, OptimizerLoader, StatefulLoader, StoredSubtree, Take

Strictness = bool | Literal["destination"]


class Destination:
    """A container or a stateful object that a get fills.

    Call `unwrap`, `prepare` and `bind`, in that order. A get that starts again on a newer version
    repeats the last two.
    """

    def __init__(
        self,
        key: str,
        value: object,
        *,
        is_state_dict: bool,
        strict: Strictness = True,
        mapping: NameMapping | None = None,
    ) -> None:
        check_mapping(key, mapping)
        self._key, self._strict, self._mapping = key, strict, mapping
        self._is_state_dict = is_state_dict
        if is_stateful(value):
            self._own = [Node((), Kind.OBJECT, value)]
        else:
            self._own = flatten(key, value, is_state_dict=is_state_dict, opens=is_stateful)
            if self._own[0].kind is Kind.OBJECT:
                raise InvalidTypeError(f"{label(key)}: a destination's keys must be str or int")
            if self._own[0].kind is None:
                raise InvalidTypeError(f"{label(key)}: the destination is a tensor; use ts.get")
        found = {
            path: each
            for path, kind, each in self._own
            if kind is Kind.OBJECT and is_stateful(each)
        }
        modules = [each for each in found.values() if isinstance(each, torch.nn.Module)]
        self._loaders = {
            path: _loader_for(label(key, path), each, modules) for path, each in found.items()
        }
        self._temporaries = list(_find_temporaries(self._own))
        self._moved: dict[Path, Path] = {}  # stateful objects that are mapped to another path
        self.tensors = [found for _, kind, found in self._own if kind is None]
        self.tensors += self._stateful_tensors()
        self.has_only_tensors = False  # whether the last `bind` found only tensors to fill
        self._nodes = self._own  # after `prepare`, with stateful objects replaced by their states
        self._unread: list[Path] = []  # the leaves for which nothing is stored
        self._loaded: dict[Path, list[Node]] = {}  # the nodes of each of those states
        self._shares: dict[Path, list[Local]] = {}
        self._warnings: list[Warning] = []

    @property
    def value(self) -> object:
        return self._own[0].value

    def outline(self) -> tuple[object, ...] | None:
        """Return all that matching depends on apart from the tensors, for `get.fingerprint`.

        None means that the get cannot be remembered, as it has a mapping or leaves other than
        tensors that stay in place.
        """
        others = [node for node in self._own if node.kind is not None]
        if (
            self._mapping is not None
            or self._temporaries
            or any(_is_leaf(*node[:2]) for node in others)
        ):
            return None
        return (
            self._key,
            self._strict,
            *[node.path for node in self._own],
            *[n.path for n in others],
        )

    def unwrap(self, unwrappers: list[Unwrapper]) -> None:
        self._unwrappers = unwrappers
        self._unwrap(self._own)

    def on_devices(self) -> Iterator[torch.Tensor]:
        """Yield tensors on every device that the get is known to write to."""
        yield from (share.tensor for shares in self._shares.values() for share in shares)
        yield from (
            each
            for each in self._stateful_tensors()
            if type(each) in PLAIN_TYPES or is_dtensor(each)
        )

    async def prepare(self, collector: ReadCollector, held: HeldVersion, root: Path) -> None:
        """Replace each stateful object by a state dict shaped like the one that is stored."""
        if not self._loaders:
            return
        self._nodes, self._loaded, added = [], {}, []
        for node in self._own:
            loader = self._loaders.get(node.path)
            if loader is None:
                self._nodes.append(node)
                continue
            stored = StoredSubtree(
                collector.source, held, root, node.path, self._mapping, loader.state
            )
            if stored.is_one_value:
                self._nodes.append(node)
                continue
            state = await loader.destination(stored)
            if stored.moved:
                self._moved[node.path] = stored.moved
            self._warnings += loader.warnings
            loader.warnings = []
            self._loaded[node.path] = nodes = flatten_state(self._key, state)
            added += (nodes := [Node(node.path + path, *rest) for path, *rest in nodes])
            self._nodes += nodes
        with plain_torch():
            self._unwrap(added)
        collector.streams.include(Streams(self.on_devices()))

    def bind(self, collector: ReadCollector, held: HeldVersion, root: Path) -> Result:
        """Match the entries, check the leftovers, and add the reads to the collector.

        Call the result after the reads have run. It completes the destination, and returns it.
        """
        match = _Match(self._key, collector, held, root, self._nodes, self._shares, self._moved)
        match.run(self._mapping, self._strict, self._loaders)
        self.has_only_tensors = not (match.taken or self._loaders)
        maybe_missing = {
            at + path for at, loader in self._loaders.items() for path in loader.maybe_missing
        }
        self._unread, match.missing = (
            match.missing,
            [p for p in match.missing if p not in maybe_missing],
        )
        self._check_leftovers(match)
        for node, _ in match.taken:
            if _owner(node.path, self._loaders) is None and _hides_destinations(node.value):
                what, kind = label(self._key, node.path), type(node.value).__name__
                advice = (
                    "Put what is to be filled in plain dicts, lists and tuples, and use "
                    "get_state_dict"
                )
                self._warnings.append(
                    UserWarning(f"{what}: this {kind} is replaced, not filled. {advice}.")
                )
        return lambda: self._finish(match)

    def take_warnings(self) -> list[Warning]:
        taken, self._warnings = self._warnings, []
        return taken

    def _check_leftovers(self, match: "_Match") -> None:
        try:
            found = match.check_leftovers(self._strict, self._mapping, list(self._loaders))
        except MismatchError as error:
            if not self._is_state_dict:
                error.args = (f"{error}\nOnly get_state_dict takes strict= and mapping=.",)
            raise
        self._warnings += found

    def _late_check(self, match: "_Match", at: Path) -> LateCheck:
        """Return the check for names that only the load hooks of the object at `at` can decide."""

        def apply(missing: Iterable[Path], unused: list[Path]) -> None:
            paths = [at + path for path in missing if at + path in self._unread]
            if paths or unused:
                match.add_leftovers(paths, unused)
                self._check_leftovers(match)

        return LateCheck(bool(self._strict), apply)

    def _stateful_tensors(self) -> list[torch.Tensor]:
        states = [loader.state for loader in self._loaders.values()]
        return [each for each in walk(states) if isinstance(each, torch.Tensor)] if states else []

    def _unwrap(self, nodes: list[Node]) -> None:
        key, unwrappers, shares = self._key, self._unwrappers, self._shares
        for path, kind, value in nodes:
            if kind is None:
                shares[path] = shares_to_fill(unwrappers, key, path, value)
        # FSDP2 would drop what is written to a gathered parameter, so its shard is filled too.
        if shards := {storage_address(whole): (whole, s) for whole, s in gathered_parameters()}:
            for path, kind, value in nodes:
                found = shards.get(storage_address(value)) if kind is None else None
                if found and found[0].shape == value.shape and found[0].stride() == value.stride():
                    shares[path] += shares_to_fill(unwrappers, key, path, found[1])
                elif found:
                    lost = (
                        "is part of a parameter that FSDP2 has gathered, so what is written to it "
                        "will be lost at the next reshard"
                    )
                    advice = "Pass the module, or call its reshard() first."
                    self._warnings.append(UserWarning(f"{label(key, path)} {lost}. {advice}"))

    def _finish(self, match: "_Match") -> object:
        """Put the stored values in place of the placeholders, and load the stateful objects."""
        leaves: dict[Path, object] = {}
        inside: dict[Path, dict[Path, object]] = {at: {} for at in self._loaded}
        unread: dict[Path, list[Path]] = {at: [] for at in self._loaded}
        seen: set[int] = set()
        for node, result in match.taken:
            path, new = node.path, result()
            if (at := _owner(path, self._loaders)) is None:
                leaves[path] = _adopted(node.value, new, seen, match.has_int_keys(path))
            elif at in self._loaded:
                new = _adopted(node.value, new, seen, match.has_int_keys(path))
                inside[at][path[len(at) :]] = new
            elif isinstance(new, Mapping) or type(new) is type(self._loaders[at].state):
                self._loaders[at].load(_adopted(self._loaders[at].state, new, seen), [])
            else:
                leaves[path] = new
                self._warnings.append(UserWarning(_pickled_object(label(self._key, path), new)))
        for path in self._unread:
            if (at := _owner(path, self._loaded)) is not None:
                unread[at].append(path[len(at) :])
        for at, nodes in self._loaded.items():
            state = replace_leaves(nodes, inside[at])
            self._loaders[at].load(state, unread[at], self._late_check(match, at))
            if not at:
                return self._loaders[at].result(state)
        for container, name, tensor in self._temporaries:
            container[name] = tensor
        return replace_leaves(self._own, leaves) if leaves else self.value


class _Match:
    """Pairs the entries of one destination with those of one version."""

    def __init__(
        self,
        key: str,
        collector: ReadCollector,
        held: HeldVersion,
        root: Path,
        nodes: list[Node],
        shares: dict[Path, list[Local]],
        moved: dict[Path, Path],
    ) -> None:
        self.missing: list[Path] = []  # the destination's leaves that found no stored entry
        self.taken: list[tuple[Node, Result]] = []  # placeholders, and what replaces them
        self._key, self._collector, self._held, self._root = key, collector, held, root
        self._nodes, self._shares, self._moved = nodes, shares, moved
        self._entries = held.contents.entries
        self._recipes: dict[Path, Recipe] = {}
        self._used: set[Path] = set()  # the stored entries that some leaf reads
        self._by_path: dict[Path, Node] = {}

    def run(
        self, mapping: NameMapping | None, strict: Strictness, loaders: dict[Path, StatefulLoader]
    ) -> None:
        """Go through the destination, parents first, and add a read for each leaf that matches."""
        if mapping is not None:
            leaves = (n for n in self._nodes if _is_leaf(*n[:2]) and type(n.value) is not Take)
            found = {node.path: recipe_for(mapping, node.path) for node in leaves if node.path}
            self._recipes = {path: each for path, each in found.items() if each is not None}
            for path, kind, value in self._nodes:
                is_empty = path and kind not in (None, Kind.OBJECT) and not _names(value)
                if is_empty and (source := mapped_container(self._held, mapping, path)):
                    self._moved = self._moved | {path: source}
        recipes, used = self._recipes, self._used
        into, held, shares = self._collector.into, self._held, self._shares
        fixed, replaced = None, None
        for node in self._nodes:
            path, kind, _ = node
            if replaced is not None and _is_in(path, replaced):
                continue
            if kind is None:
                if recipes and path in recipes:
                    self._fill_by_recipe(path, recipes[path])
                elif (source := self._source(path)) is not None:
                    for share in shares[path]:
                        into(held, source, share, path)
                    used.add(source)
                else:
                    self.missing.append(path)
            elif kind is Kind.OBJECT:
                if path[-1:] != (METADATA,):
                    self._take(node)
            elif path or () in loaders:
                fixed = self._fixed_containers(loaders) if fixed is None else fixed
                is_stateful_entry = _owner(path, loaders) is not None
                if path not in fixed and self._takes_all(node, strict is True, is_stateful_entry):
                    self._take(node)
                    replaced = path
        self.missing = [path for path in self.missing if not self._is_filled_by_tie(path)]

    def check_leftovers(
        self, strict: Strictness, mapping: NameMapping | None, loaders: list[Path]
    ) -> list[Warning]:
        """Raise for unmatched entries as `strict` demands, or return the warnings to give."""
        contents = self._held.contents
        leaves = [node.path for node in self._nodes if _is_leaf(*node[:2])] if mapping else []
        if (unknown := unknown_names(mapping, [*leaves, *loaders, *self._moved])) and strict:
            raise InvalidValueError(_unknown_names(self._key, unknown))
        found: list[Warning] = [UserWarning(_unknown_names(self._key, unknown))] if unknown else []
        is_strict = bool(strict) and strict != "destination"
        if not self.missing and not is_strict:
            return found
        stored = contents.leaves(self._root)
        unexpected = (
            [] if self._used.issuperset(stored) else [p for p in stored if p not in self._used]
        )
        is_named = isinstance(mapping, Mapping) and not self._recipes.keys().isdisjoint(
            self.missing
        )
        if not (self.missing or unexpected) or not (
            strict or unexpected or is_named or not self._used
        ):
            return found
        mismatch = Mismatch(
            self._key,
            missing=[name for path in self.missing for name in self._stored_names(path)],
            unexpected=[entry_name(path[len(self._root) :]) for path in unexpected],
            has_matches=bool(self._used),
        )
        if mapping is None and self.missing and unexpected:
            wanted, offered = self._outlines(stored)
            mismatch.explain(wanted, offered, self._ties())
        if strict:
            raise mismatch.error()
        return [*found, mismatch.warning()]

    def add_leftovers(self, missing: list[Path], unused: list[Path]) -> None:
        self.missing = self.missing + missing
        self._used.difference_update(unused)

    def has_int_keys(self, path: Path) -> bool:
        """Whether this is the `state` of an optimizer whose parameters are numbered.

        Its keys must then be ints, although DCP saves them as strings.
        """
        first = (
            self._node((*path[:-1], "param_groups", 0, "params"))
            if path[-1:] == ("state",)
            else None
        )
        return first is not None and isinstance(first.value, list) and first.value[:1] == [0]

    def _node(self, path: Path) -> Node | None:
        self._by_path = self._by_path or {node.path: node for node in self._nodes}
        return self._by_path.get(path)

    def _source(self, path: Path) -> Path | None:
        """Return the stored entry for a path of the destination that has no recipe, if any."""
        if self._moved and (at := _owner(path, self._moved)) is not None:
            found = paths_named(self._held, entry_name(source := self._moved[at] + path[len(at) :]))
            return source if source in self._entries else found[0] if len(found) == 1 else None
        return source if (source := self._root + path) in self._entries else self._respelled(path)

    def _respelled(self, path: Path) -> Path | None:
        """Find an entry by its dotted name, unless the destination has that entry's own path."""
        found = paths_named(self._held, entry_name(self._root + path))
        is_free = len(found) == 1 and self._node(found[0][len(self._root) :]) is None
        return found[0] if is_free else None

    def _fill_by_recipe(self, path: Path, recipe: Recipe) -> None:
        names = stored_names(recipe)
        if names and not any(paths_named(self._held, name) for name in names):
            return self.missing.append(path)
        sources = {name: find_entry([(self._held, name)], self._key)[1] for name in names}
        for share in self._shares[path]:
            self._collector.into_by_recipe(self._held, recipe, sources, share, path)
        self._used.update(sources.values())

    def _take(self, node: Node) -> None:
        """Plan to replace a placeholder by a new copy of its stored entry."""
        recipe = self._recipes.get(node.path)
        if type(node.value) is Take:
            source: Path | None = node.value.source
        elif recipe is None:
            source = self._source(node.path)
        elif not isinstance(recipe, str | tuple):
            raise InvalidTypeError(
                f"{label(self._key, node.path)} is not a tensor in the destination, so its mapping "
                f"must be a name, not {recipe!r:.80}"
            )
        else:
            is_there = paths_named(self._held, recipe)
            source = find_entry([(self._held, recipe)], self._key)[1] if is_there else None
        if source is None:
            return self.missing.append(node.path)
        self.taken.append((node, self._collector.new_value(self._held, source)))
        self._used.update(self._held.contents.below(source))

    def _fixed_containers(self, loaders: dict[Path, StatefulLoader]) -> set[Path]:
        """Return the containers that must not be replaced whole.

        They hold a tensor, a stateful object or a mapped name.
        """
        kept = (n.path for n in self._nodes if n.kind is None or type(n.value) is Take)
        fixed = {path for path, loader in loaders.items() if loader.is_matched_by_name}
        for path in (*kept, *loaders, *self._recipes):
            while path and (path := path[:-1]) not in fixed:
                fixed.add(path)
        return fixed

    def _takes_all(self, node: Node, is_strict: bool, is_stateful_entry: bool) -> bool:
        """Whether a container with no tensor is replaced whole, rather than leaf by leaf.

        It is if it is empty, or inside a stateful object. With `strict=True` it also is if the
        stored one has other keys and holds no tensor.
        """
        if (source := self._source(node.path)) is None:
            return False
        contents, own = self._held.contents, node.value
        if is_stateful_entry or not (names := _names(own)):
            return True
        if not is_strict:
            return False
        stored = {str(path[-1]) for path in contents.children.get(source, ())} - {METADATA}
        return stored != set(map(str, names)) and all(
            not self._entries[path].info.is_tensor for path in contents.below(source)
        )

    def _is_filled_by_tie(self, path: Path) -> bool:
        """Whether a tensor with no stored entry is tied to one that is filled.

        Hugging Face checkpoints, for example, leave out a head that is tied to the embedding.
        """
        return path in self._shares and all(map(self._collector.fills, self._shares[path]))

    def _outlines(self, stored: list[Path]) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Return the shapes of the leaves that go by name, on each side. An object's is (-1,)."""
        shapes = {path: shares[0].layout.shape for path, shares in self._shares.items() if shares}
        own = (n.path for n in self._nodes if _is_leaf(*n[:2]) and type(n.value) is not Take)
        wanted = {entry_name(path): shapes.get(path, (-1,)) for path in own}
        offered = {}
        for path in stored:
            name, info = entry_name(path), self._entries[path].info
            if path not in self._used or unwrapped_name(name) in wanted or name in wanted:
                offered[name] = info.group.layout.shape if info.is_tensor else (-1,)
        return wanted, offered

    def _ties(self) -> list[list[str]]:
        """Group the destination's names by the memory that their tensors have."""
        names: dict[object, list[str]] = {}
        for path, shares in self._shares.items():
            if shares and type(tensor := shares[0].tensor) in PLAIN_TYPES and tensor.numel():
                names.setdefault(memory_key(tensor), []).append(entry_name(path))
        return list(names.values())

    def _stored_names(self, path: Path) -> list[str]:
        names = stored_names(self._recipes.get(path)) or [path]
        return [name if isinstance(name, str) else entry_name(name) for name in names]


def _loader_for(what: str, target: Any, modules: list[torch.nn.Module]) -> StatefulLoader:
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerLoader(what, target, modules)
    return (ModuleLoader if isinstance(target, torch.nn.Module) else StatefulLoader)(what, target)


def _find_temporaries(nodes: list[Node]) -> Iterator[tuple[Any, str | int, torch.Tensor]]:
    """Yield the tensors that their container makes anew at each access.

    A lazy `TensorDict` does so. Filling them would change nothing, so they are assigned back.
    """
    unusual = {
        path: value
        for path, kind, value in nodes
        if kind is not None
        and kind is not Kind.OBJECT
        and not isinstance(value, dict | list | tuple)
    }
    for path, kind, tensor in nodes if unusual else ():
        container = unusual.get(path[:-1]) if kind is None else None
        if container is not None and storage_address(container[path[-1]]) != storage_address(
            tensor
        ):
            yield container, path[-1], tensor


def _hides_destinations(placeholder: object) -> bool:
    """Whether a placeholder holds something that the caller probably wanted filled in place."""
    if isinstance(placeholder, Mapping) and not isinstance(placeholder, dict):
        return holds_tensor(placeholder)
    inside = walk([placeholder, getattr(placeholder, "__dict__", None)])
    return any(is_stateful(e) or is_dtensor(e) or isinstance(e, torch.nn.Parameter) for e in inside)


def _names(container: Any) -> Collection[Any]:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _is_leaf(path: Path, kind: int | None) -> bool:
    return kind is None or (kind is Kind.OBJECT and path[-1:] != (METADATA,))


def _is_in(path: Path, root: Path) -> bool:
    return path[: len(root)] == root


def _owner(path: Path, roots: Mapping[Path, object]) -> Path | None:
    """Return the one of `roots` that contains the path, if any."""
    return next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in roots), None)


def _adopted(own: Any, new: Any, seen: set[int], has_int_keys: bool = False) -> Any:
    """Return the stored value `new`, moved into the containers of its placeholder `own`.

    The caller's dicts and lists keep their identity where possible, and int keys that were stored
    as strings become ints again. `seen` has the ids of containers that are already used, as the
    same one may stand in several places.
    """
    if type(own) is type(new) is list and any(isinstance(each, Mapping) for each in own):
        items = [*map(_adopted, own, new, [seen] * len(own)), *new[len(own) :]]
        target: Any = [] if id(own) in seen else own
        seen.add(id(own))
        target[:] = items
        return target
    if not isinstance(own, MutableMapping) or type(new) not in (dict, OrderedDict):
        return new
    spelled = {str(name): name for name in _names(own)}
    has_int_keys |= bool(spelled) and all(type(name) is int for name in spelled.values())
    if type(own) not in (dict, OrderedDict) and all(type(name) is str for name in _names(own)):
        return new
    entries = {}
    for name, value in new.items():
        if isinstance(name, str) and name not in own:
            is_int = has_int_keys and name.removeprefix("-").isdecimal()
            name = int(name) if is_int else spelled.get(name, name)
        entries[name] = _adopted(own[name], value, seen) if name in own else value
    is_plain = type(own) in (dict, OrderedDict) and all(type(name) in (str, int) for name in own)
    if not is_plain and entries.keys() == new.keys():
        return new
    # DCP saves no trace of an empty dict.
    entries |= {n: v for n, v in own.items() if n not in entries and type(v) is dict and not v}
    target = own if is_plain and id(own) not in seen else copy.copy(own)
    seen.add(id(own))
    target.clear()
    for name, value in entries.items():
        target[name] = value
    if hasattr(new, "_metadata") and isinstance(target, OrderedDict):
        target._metadata = new._metadata  # type: ignore[attr-defined]
    return target


def _unknown_names(key: str, names: list[Any]) -> str:
    return (
        f"{label(key)}: mapping= has the names {names[:8]}, but the destination has no such "
        "entries. A mapping goes from the destination's names to the stored ones."
    )


def _pickled_object(what: str, stored: object) -> str:
    return (
        f"{what} was stored as a pickled {type(stored).__name__}, so the destination's own object "
        "was not filled: the entry now holds the stored one instead. To have it filled, put the "
        "object's state_dict() in place of the object."
    )
