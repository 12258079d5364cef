"""Matches a container, such as a state dict, with the entries of a version.

Each leaf of the destination looks for its stored entry in this order:

1. what `mapping=` says;
2. the entry with the same path;
3. the one entry with the same dotted name, once the names that torch's wrappers add are left out.
   This also lets the key `2` find the `"2"` that DCP saved.

A tensor is filled in place. Any other leaf is a placeholder, and is replaced by what is stored. So
is a container that has nothing to fill in place, such as a new optimizer's empty `state`. A live
object stands in the tree as its state dict, and is handed that once it is filled.

Whatever is left over on either side is a mismatch, and `strict` says what comes of it.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError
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
from .._transports.staging import Streams
from .._values.shares import unwrap
from .._values.tree import (
    Node,
    flatten,
    flatten_state,
    holds_tensor,
    is_stateful,
    replace_leaves,
    walk,
)
from .modules import LiveModule
from .names import (
    Mismatch,
    NameMapping,
    check_mapping,
    find_entry,
    mapped_container,
    paths_named,
    recipe_for,
    unknown_names,
)
from .reads import ReadCollector, Result, check_writable, memory_key
from .snapshot import HeldVersion
from .stateful import Live, LiveOptimizer, StoredSubtree, Take, Verdict

Strictness = bool | Literal["destination"]


def shares_to_fill(unwrappers: list[Unwrapper], key: str, path: Path, tensor: Any) -> list[Local]:
    """Each played rank's shares of one of the destination's tensors."""
    shares = unwrap(unwrappers[0], key, path, tensor)
    for unwrapper in unwrappers[1:]:
        shares += unwrap(unwrapper, key, path, tensor)
    for share in shares:
        if not share.tensor.is_contiguous():
            check_writable(share.tensor, key, path)
    return shares


class Destination:
    """A container or a live object to fill. Call `unwrap`, `prepare` and `bind`, in that order."""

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
        self._lives = {path: _live(label(key, path), each, modules) for path, each in found.items()}
        self._handed_out = list(_temporaries(self._own))
        self._moved: dict[Path, Path] = {}  # live objects that the mapping finds elsewhere
        self.tensors = [found for _, kind, found in self._own if kind is None]
        self.tensors += self._live_tensors()
        self.has_only_tensors = False  # to fill, as the last `bind` found
        self._nodes = self._own
        self._unread: list[Path] = []
        self._loaded: dict[Path, list[Node]] = {}  # live objects' states that are among the nodes
        self._shares: dict[Path, list[Local]] = {}
        self._warnings: list[Warning] = []

    @property
    def value(self) -> object:
        return self._own[0].value

    def outline(self) -> tuple[object, ...] | None:
        """All that matching depends on, apart from the tensors. None if it has other leaves."""
        others = [node for node in self._own if node.kind is not None]
        if (
            self._mapping is not None
            or self._handed_out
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
        """Tensors on every device that the get is known to write to."""
        yield from (share.tensor for shares in self._shares.values() for share in shares)
        yield from (
            each for each in self._live_tensors() if type(each) in PLAIN_TYPES or is_dtensor(each)
        )

    async def prepare(self, filling: ReadCollector, held: HeldVersion, root: Path) -> None:
        """Have each live object say how it wants what this version holds for it."""
        if not self._lives:
            return
        self._nodes, self._loaded, added = [], {}, []
        for node in self._own:
            live = self._lives.get(node.path)
            if live is None:
                self._nodes.append(node)
                continue
            stored = StoredSubtree(
                filling.snapshot, held, root, node.path, self._mapping, live.state
            )
            if stored.is_one_value:
                self._nodes.append(node)
                continue
            state = await live.destination(stored)
            if stored.moved:
                self._moved[node.path] = stored.moved
            self._warnings += live.warnings
            live.warnings = []
            self._loaded[node.path] = nodes = flatten_state(self._key, state)
            added += (nodes := [Node(node.path + path, *rest) for path, *rest in nodes])
            self._nodes += nodes
        with plain_torch():
            self._unwrap(added)
        filling.streams.include(Streams(self.on_devices()))

    def bind(self, filling: ReadCollector, held: HeldVersion, root: Path) -> Result:
        match = _Match(self._key, filling, held, root, self._nodes, self._shares, self._moved)
        match.run(self._mapping, self._strict, self._lives)
        self.has_only_tensors = not (match.taken or self._lives)
        doubtful = {at + path for at, live in self._lives.items() for path in live.doubtful}
        self._unread, match.missing = match.missing, [p for p in match.missing if p not in doubtful]
        self._judge(match)
        for node, _ in match.taken:
            if _owner(node.path, self._lives) is None and _hides_destinations(node.value):
                what, kind = label(self._key, node.path), type(node.value).__name__
                advice = (
                    "Hold what is to be filled in dicts, lists and tuples, and use get_state_dict"
                )
                self._warnings.append(
                    UserWarning(f"{what}: this {kind} is replaced, not filled. {advice}.")
                )
        return lambda: self._finish(match)

    def take_warnings(self) -> list[Warning]:
        taken, self._warnings = self._warnings, []
        return taken

    def _judge(self, match: "_Match") -> None:
        self._warnings += match.judge(self._strict, self._mapping, list(self._lives))

    def _verdict(self, match: "_Match", at: Path) -> Verdict:
        def apply(missing: Iterable[Path], unused: list[Path]) -> None:
            paths = [at + path for path in missing if at + path in self._unread]
            if paths or unused:
                match.add_left_overs(paths, unused)
                self._judge(match)

        return Verdict(bool(self._strict), apply)

    def _live_tensors(self) -> list[torch.Tensor]:
        states = [live.state for live in self._lives.values()]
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
                    lost = "is part of a parameter that FSDP2 has gathered, and will drop"
                    advice = "Pass the module, or call its reshard() first."
                    self._warnings.append(UserWarning(f"{label(key, path)} {lost}. {advice}"))

    def _finish(self, match: "_Match") -> object:
        leaves: dict[Path, object] = {}
        inside: dict[Path, dict[Path, object]] = {at: {} for at in self._loaded}
        unread: dict[Path, list[Path]] = {at: [] for at in self._loaded}
        seen: set[int] = set()
        for node, result in match.taken:
            path, new = node.path, result()
            if (at := _owner(path, self._lives)) is None:
                leaves[path] = _adopted(node.value, new, seen, match.has_int_keys(path))
            elif at in self._loaded:
                new = _adopted(node.value, new, seen, match.has_int_keys(path))
                inside[at][path[len(at) :]] = new
            elif isinstance(new, Mapping) or type(new) is type(self._lives[at].state):
                self._lives[at].load(_adopted(self._lives[at].state, new, seen), [])
            else:
                leaves[path] = new
                self._warnings.append(UserWarning(_pickled_object(label(self._key, path), new)))
        for path in self._unread:
            if (at := _owner(path, self._loaded)) is not None:
                unread[at].append(path[len(at) :])
        for at, nodes in self._loaded.items():
            state = replace_leaves(nodes, inside[at])
            self._lives[at].load(state, unread[at], self._verdict(match, at))
            if not at:
                return self._lives[at].result(state)
        for container, name, tensor in self._handed_out:
            container[name] = tensor
        return replace_leaves(self._own, leaves) if leaves else self.value


class _Match:
    """One destination against one version."""

    def __init__(
        self,
        key: str,
        filling: ReadCollector,
        held: HeldVersion,
        root: Path,
        nodes: list[Node],
        shares: dict[Path, list[Local]],
        moved: dict[Path, Path],
    ) -> None:
        self.missing: list[Path] = []  # in the destination
        self.taken: list[tuple[Node, Result]] = []  # placeholders, and what replaces them
        self._key, self._filling, self._held, self._root = key, filling, held, root
        self._nodes, self._shares, self._moved = nodes, shares, moved
        self._entries = held.contents.entries
        self._recipes: dict[Path, Recipe] = {}
        self._used: set[Path] = set()  # in the store
        self._by_path: dict[Path, Node] = {}

    def run(self, mapping: NameMapping | None, strict: Strictness, lives: dict[Path, Live]) -> None:
        if mapping is not None:
            leaves = (n for n in self._nodes if _is_leaf(*n[:2]) and type(n.value) is not Take)
            found = {node.path: recipe_for(mapping, node.path) for node in leaves if node.path}
            self._recipes = {path: each for path, each in found.items() if each is not None}
            for path, kind, value in self._nodes:
                is_empty = path and kind not in (None, Kind.OBJECT) and not _names(value)
                if is_empty and (source := mapped_container(self._held, mapping, path)):
                    self._moved = self._moved | {path: source}
        recipes, used = self._recipes, self._used
        into, held, shares = self._filling.into, self._held, self._shares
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
            elif path or () in lives:
                fixed = self._fixed_containers(lives) if fixed is None else fixed
                is_live = _owner(path, lives) is not None
                if path not in fixed and self._takes_all(node, strict is True, is_live):
                    self._take(node)
                    replaced = path
        self.missing = [path for path in self.missing if not self._is_filled_by_tie(path)]

    def judge(
        self, strict: Strictness, mapping: NameMapping | None, lives: list[Path]
    ) -> list[Warning]:
        """Raise or warn about what is left over."""
        contents = self._held.contents
        leaves = [node.path for node in self._nodes if _is_leaf(*node[:2])] if mapping else []
        if (unknown := unknown_names(mapping, [*leaves, *lives, *self._moved])) and strict:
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

    def add_left_overs(self, missing: list[Path], unused: list[Path]) -> None:
        self.missing = self.missing + missing
        self._used.difference_update(unused)

    def has_int_keys(self, path: Path) -> bool:
        """An optimizer's `state` has the keys that its `param_groups` list, whatever DCP saved."""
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
        if self._moved and (at := _owner(path, self._moved)) is not None:
            found = paths_named(self._held, entry_name(source := self._moved[at] + path[len(at) :]))
            return source if source in self._entries else found[0] if len(found) == 1 else None
        return source if (source := self._root + path) in self._entries else self._respelled(path)

    def _respelled(self, path: Path) -> Path | None:
        found = paths_named(self._held, entry_name(self._root + path))
        is_free = len(found) == 1 and self._node(found[0][len(self._root) :]) is None
        return found[0] if is_free else None

    def _fill_by_recipe(self, path: Path, recipe: Recipe) -> None:
        names = stored_names(recipe)
        if names and not any(paths_named(self._held, name) for name in names):
            return self.missing.append(path)
        sources = {name: find_entry([(self._held, name)], self._key)[1] for name in names}
        for share in self._shares[path]:
            self._filling.into_by_recipe(self._held, recipe, sources, share, path)
        self._used.update(sources.values())

    def _take(self, node: Node) -> None:
        recipe = self._recipes.get(node.path)
        if type(node.value) is Take:
            source: Path | None = node.value.source
        elif recipe is None:
            source = self._source(node.path)
        elif not isinstance(recipe, str | tuple):
            raise InvalidTypeError(
                f"{label(self._key, node.path)} is no tensor in the destination, so its mapping "
                f"must be a name, not {recipe!r:.80}"
            )
        else:
            is_there = paths_named(self._held, recipe)
            source = find_entry([(self._held, recipe)], self._key)[1] if is_there else None
        if source is None:
            return self.missing.append(node.path)
        self.taken.append((node, self._filling.new_value(self._held, source)))
        self._used.update(self._held.contents.below(source))

    def _fixed_containers(self, lives: dict[Path, Live]) -> set[Path]:
        """Those that hold something to keep: a tensor, a live object, or a name that is mapped."""
        kept = (n.path for n in self._nodes if n.kind is None or type(n.value) is Take)
        fixed = {path for path, live in lives.items() if live.is_matched_by_name}
        for path in (*kept, *lives, *self._recipes):
            while path and (path := path[:-1]) not in fixed:
                fixed.add(path)
        return fixed

    def _takes_all(self, node: Node, is_strict: bool, is_live: bool) -> bool:
        """Whether a container with no tensor is a placeholder, rather than a list of them."""
        if (source := self._source(node.path)) is None:
            return False
        contents, own = self._held.contents, node.value
        if is_live or not (names := _names(own)):
            return True
        if not is_strict:
            return False
        stored = {str(path[-1]) for path in contents.children.get(source, ())} - {METADATA}
        return stored != set(map(str, names)) and all(
            self._entries[path].alike.kind < 0 for path in contents.below(source)
        )

    def _is_filled_by_tie(self, path: Path) -> bool:
        """Hugging Face checkpoints leave out a head that is tied to the embedding."""
        return path in self._shares and all(map(self._filling.fills, self._shares[path]))

    def _outlines(self, stored: list[Path]) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """The shapes of the leaves that are matched by name, on each side. An object's is (-1,)."""
        shapes = {path: shares[0].layout.shape for path, shares in self._shares.items() if shares}
        own = (n.path for n in self._nodes if _is_leaf(*n[:2]) and type(n.value) is not Take)
        wanted = {entry_name(path): shapes.get(path, (-1,)) for path in own}
        offered = {}
        for path in stored:
            name, alike = entry_name(path), self._entries[path].alike
            if path not in self._used or unwrapped_name(name) in wanted or name in wanted:
                offered[name] = alike.group.layout.shape if alike.kind >= 0 else (-1,)
        return wanted, offered

    def _ties(self) -> list[list[str]]:
        names: dict[object, list[str]] = {}
        for path, shares in self._shares.items():
            if shares and type(tensor := shares[0].tensor) in PLAIN_TYPES and tensor.numel():
                names.setdefault(memory_key(tensor), []).append(entry_name(path))
        return list(names.values())

    def _stored_names(self, path: Path) -> list[str]:
        names = stored_names(self._recipes.get(path)) or [path]
        return [name if isinstance(name, str) else entry_name(name) for name in names]


def _live(what: str, target: Any, modules: list[torch.nn.Module]) -> Live:
    if isinstance(target, torch.optim.Optimizer):
        return LiveOptimizer(what, target, modules)
    return (LiveModule if isinstance(target, torch.nn.Module) else Live)(what, target)


def _temporaries(nodes: list[Node]) -> Iterator[tuple[Any, str | int, torch.Tensor]]:
    """Tensors that their mapping makes anew each time, as a lazy `TensorDict` does."""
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
    """Whether it holds what the caller surely wanted filled in place."""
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
    """The one of some roots that a path is in."""
    return next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in roots), None)


def _adopted(own: Any, new: Any, seen: set[int], has_int_keys: bool = False) -> Any:
    """A stored value in the containers of its placeholder, and with the placeholder's int keys."""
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
        f"{label(key)}: the destination has no {names[:8]}. A mapping goes from the destination's "
        "names to the stored ones."
    )


def _pickled_object(what: str, stored: object) -> str:
    return (
        f"{what} was stored as a pickled {type(stored).__name__}, so the destination's own object "
        "was not filled: the entry now holds the stored one instead. Put its state_dict() to have "
        "it filled."
    )
