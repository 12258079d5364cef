"""A state, with the objects in it, as the destination of a get.

For example, `{"w": tensor, "step": 0, "optim": optimizer}` has `tensor` filled, has `0` replaced by
the stored step, and has `optimizer.load_state_dict` called. The steps are:

1. `entries.outline` finds the objects, and each gets a loader.
2. `prepare` has each loader build a state dict with the stored structure (`stateful.py`).
3. `bind` pairs all the entries with the stored ones (`matching.py`), and plans the reads.
4. After the reads, `_finish` puts plain values in place (`placeholders.py`), and loads the objects.

All that can be refused is refused before the reads, but for an object's own `load_state_dict`.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import (
    PLAIN_TYPES,
    Local,
    Unwrapper,
    is_dtensor,
    shares_to_fill,
    storage_address,
)
from meshstore._tensors.get.names import NameMapping, check_mapping
from meshstore._tensors.get.reads import ReadCollector, Result
from meshstore._tensors.get.source import HeldVersion
from meshstore._tensors.put.replicas import value_digest
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.tree import Node, flatten_at, owner, walk
from meshstore_core.errors import InvalidTypeError, InvalidValueError, MismatchError
from meshstore_core.schema import Kind, Path, entry_name, label

from .entries import outline
from .matching import Match, Strictness, Taken, holds_stored_tensor, is_leaf
from .modules import ModuleLoader
from .objects import stateful_of
from .optimizers import OptimizerLoader, is_of_sharded_optimizer
from .placeholders import Adopter, replace_leaves, unfillable_tensor
from .stateful import LateCheck, StatefulLoader, StoredSubtree, Take


class Destination:
    """A container or a stateful object that a get fills.

    Call `unwrap`, `prepare` and `bind`, in that order. A get that starts again on a newer version
    repeats the last two. `is_step` is for a `Checkpointer`'s state, whose lists and arrays are
    filled in place too.

    Attributes:
        state: The destination's containers and objects.
        optional: Paths below which an entry that is not stored keeps its value, despite `strict`.
        used: After `bind`, the stored entries that are read.
    """

    def __init__(
        self,
        key: str,
        value: object,
        *,
        is_state_dict: bool,
        strict: Strictness = True,
        mapping: NameMapping | None = None,
        is_step: bool = False,
    ) -> None:
        check_mapping(key, mapping)
        self._key = key
        self._strict = strict
        self._mapping = mapping
        self._is_state_dict = is_state_dict
        self._is_step = is_step
        self.state = outline(key, value, is_state_dict=is_state_dict, is_step=is_step)
        self._check_root()
        self.loaders = self._make_loaders()
        self._temporaries = list(_find_temporaries(self.state.nodes))
        self.tensors = [tensor for _, kind, tensor in self.state.nodes if kind is None]
        self.tensors += self._stateful_tensors()
        self.optional: set[Path] = set()
        self.used: set[Path] = set()
        self.has_only_tensors = False  # whether the last `bind` found only tensors to fill
        self._moved: dict[Path, Path] = {}  # entries that are stored under another path
        self._nodes = self.state.nodes  # after `prepare`, with objects replaced by their states
        self._loaded: dict[Path, list[Node]] = {}  # the nodes of each of those states
        self._unread: list[Path] = []  # the leaves for which nothing is stored
        self._shares: dict[Path, list[Local]] = {}
        self._warnings: list[Warning] = []

    @property
    def value(self) -> object:
        return self.state.nodes[0].value

    def repeat_key(self) -> tuple[object, ...] | None:
        """Return all that matching depends on apart from the tensors, for `get.fingerprint`.

        None means that the get cannot be remembered, as it has a mapping or leaves other than
        tensors that stay in place.
        """
        if self._mapping is not None or self._temporaries or self.state.marked:
            return None
        others = [node for node in self.state.nodes if node.kind is not None]
        if any(map(is_leaf, others)):
            return None
        paths = [node.path for node in self.state.nodes + others]
        return self._key, self._strict, *paths

    def unwrap(self, unwrappers: list[Unwrapper]) -> None:
        self._unwrappers = unwrappers
        self._unwrap(self.state.nodes)

    def on_devices(self) -> Iterator[torch.Tensor]:
        """Yield tensors on every device that the get is known to write to."""
        for shares in self._shares.values():
            for share in shares:
                yield share.tensor
        for tensor in self._stateful_tensors():
            if type(tensor) in PLAIN_TYPES or is_dtensor(tensor):
                yield tensor

    async def prepare(self, collector: ReadCollector, version: HeldVersion, root: Path) -> None:
        """Replace each stateful object by a state dict shaped like the one that is stored."""
        if not self.loaders:
            return
        self._nodes = []
        self._loaded = {}
        self._moved = {}
        for node in self.state.nodes:
            loader = self.loaders.get(node.path)
            if loader is None:
                self._nodes.append(node)
                continue
            stored = StoredSubtree(
                collector.source, version, root, node.path, self._mapping, loader.state
            )
            source = stored.find(())
            if source is not None and stored.kind(source) == Kind.OBJECT:
                self._nodes.append(Node(node.path, Kind.OBJECT, Take(source)))
                continue
            if source is None and self._is_step:  # it is reported as missing, even if it is empty
                self._nodes.append(node)
                continue
            state = await loader.destination(stored)
            self._moved |= stored.moved_paths(state)
            self._loaded[node.path] = flatten_at(self._key, node.path, state, is_step=self._is_step)
            self._nodes += self._loaded[node.path]
        with plain_torch():
            self._unwrap(chain.from_iterable(self._loaded.values()))
        collector.streams.include(Streams(self.on_devices()))

    def bind(self, collector: ReadCollector, version: HeldVersion, root: Path) -> Result:
        """Match the entries, check the leftovers, and add the reads to the collector.

        Call the result after the reads have run. It completes the destination, and returns it.
        """
        match = Match(
            self._key,
            collector,
            version,
            root,
            nodes=self._nodes,
            shares=self._shares,
            loaders=self.loaders,
            moved=self._moved,
            mapping=self._mapping,
            strict=self._strict,
        )
        match.run(self._is_step)
        self.has_only_tensors = not (match.taken or self.loaders)
        excused: set[Path] = set()
        for path, loader in self.loaders.items():
            match.used.update(loader.also_used)
            excused.update(path + inner for inner in loader.maybe_missing)
        self.used = match.used
        self._unread = match.missing
        missing = [path for path in match.missing if path not in excused]
        match.missing = [path for path in missing if owner(path, self.optional) is None]
        self._check_leftovers(match)
        if match.taken:
            self._check_new_optimizers(version, match)
            collector.before_writing(partial(self._check_placeholders, match.taken))
        return partial(self._finish, match)

    def take_warnings(self) -> list[Warning]:
        warnings = self._warnings
        self._warnings = []
        return warnings

    # Setting up

    def _check_root(self) -> None:
        _, kind, root = self.state.nodes[0]
        what = label(self._key)
        if kind is Kind.OBJECT and () not in self.state.objects:
            raise InvalidTypeError(f"{what}: a destination's keys must be str or int")
        if kind is None:
            raise InvalidTypeError(f"{what}: the destination is a tensor; use ts.get")
        if kind is Kind.OBJECT or not isinstance(root, Mapping) or isinstance(root, MutableMapping):
            return
        for path, kind, _ in self.state.nodes:
            is_filled = path in self.state.objects or path in self.state.marked
            if len(path) == 1 and kind is Kind.OBJECT and not is_filled:
                raise InvalidTypeError(
                    f"{what}: the destination is a read-only mapping, so its plain values cannot "
                    "be replaced. Pass a dict."
                )

    def _make_loaders(self) -> dict[Path, StatefulLoader]:
        loaders: dict[Path, StatefulLoader] = {}
        objects = self.state.objects
        names = self.state.parameter_names()
        for path, target in objects.items():
            what = label(self._key, path)
            if isinstance(target, torch.nn.Module):
                loaders[path] = ModuleLoader(what, target)
            elif isinstance(target, torch.optim.Optimizer):
                scheduled = [getattr(other, "optimizer", None) for other in objects.values()]
                is_scheduled = any(optimizer is target for optimizer in scheduled)
                loaders[path] = OptimizerLoader(what, target, names, is_scheduled)
            else:
                loaders[path] = StatefulLoader(what, target, target.state_dict())
        return loaders

    def _stateful_tensors(self) -> list[torch.Tensor]:
        states = [loader.state for loader in self.loaders.values()]
        return [value for value in walk(states) if isinstance(value, torch.Tensor)]

    def _unwrap(self, nodes: Iterable[Node]) -> None:
        for path, kind, tensor in nodes:
            if kind is None:
                self._shares[path] = shares_to_fill(self._unwrappers, self._key, path, tensor)

    # Checks

    def _check_leftovers(self, match: Match) -> None:
        try:
            self._warnings += match.check_leftovers()
        except MismatchError as error:
            if not self._is_state_dict:
                error.args = (f"{error}\nOnly get_state_dict takes strict= and mapping=.",)
            raise

    def _check_new_optimizers(self, version: HeldVersion, match: Match) -> None:
        """Refuse the empty state dict of a sharded optimizer, which would get whole tensors."""
        for node, source, _ in match.taken:
            if not holds_stored_tensor(version, source):
                continue
            for value in (match.values.get(node.path[:-1]), *walk(node.value)):
                if is_of_sharded_optimizer(value):
                    raise InvalidValueError(
                        f"{label(self._key, node.path)} is from the state dict of an optimizer "
                        "that has not stepped, which does not show how its state is to be sharded. "
                        "Pass the optimizer itself, or what DCP's get_state_dict returns."
                    )

    def _check_placeholders(self, taken: list[Taken]) -> None:
        """Raise unless each placeholder can take its value. Those have been read by now."""
        firsts: dict[object, Taken] = {}
        containers = {node.path: node.value for node in self.state.nodes}
        for placeholder in taken:
            path, _, own = placeholder.node
            inside = owner(path, self.loaders)
            if inside is not None:
                if inside not in self._loaded:
                    _state_from_pickle(self.loaders[inside], placeholder.result())
                continue
            tensor = unfillable_tensor(own, placeholder.result())
            if tensor is not None:
                raise InvalidValueError(
                    f"{label(self._key, path)} holds a {type(tensor).__name__} of shape "
                    f"{tuple(tensor.shape)} that the stored value cannot fill. Put None there to "
                    "get the stored value as it is."
                )
            # The value is written into the placeholder itself, or else into its container.
            if self._is_step:
                is_refilled = isinstance(own, dict | list | np.ndarray)
            else:
                is_refilled = isinstance(own, dict) and bool(own)
            place = id(own) if is_refilled else (id(containers.get(path[:-1])), path[-1:])
            first = firsts.setdefault(place, placeholder)
            if first is placeholder:
                continue
            if value_digest(first.result()) != value_digest(placeholder.result()):
                raise InvalidValueError(
                    f"{label(self._key, path)} and {entry_name(first.node.path)!r} are one object "
                    "in the destination, but their stored values differ. Give each its own."
                )

    # After the reads

    def _finish(self, match: Match) -> object:
        """Put the stored values in place of the placeholders, and load the stateful objects."""
        leaves: dict[Path, object] = {}
        own_values = Adopter(in_place=True, refills=self._is_step)
        state_values = Adopter(in_place=False, refills=self._is_step)
        for (path, _, own), _, result in match.taken:
            inside = owner(path, self.loaders)
            if inside is None or inside in self._loaded:
                adopter = own_values if inside is None else state_values
                leaves[path] = adopter.adopt(own, result(), match.has_int_keys(path))
            else:
                loader = self.loaders[inside]
                state = _state_from_pickle(loader, result())
                loader.target.load_state_dict(state_values.adopt(loader.state, state))
        for path, nodes in self._loaded.items():
            state = replace_leaves(nodes, leaves, {})
            leaves.pop(path, None)  # the object itself stays where it is
            unread = [inner[len(path) :] for inner in self._unread if inner[: len(path)] == path]
            loader = self.loaders[path]
            # Even its own state can change an object: torch casts an optimizer's as it loads.
            is_absent = state is loader.state and len(unread) == sum(map(is_leaf, nodes))
            if not is_absent:
                loader.load(state, unread, self._late_check(match, path))
            if not path:
                return loader.result(state)
        for container, name, tensor in self._temporaries:
            container[name] = tensor
        if not leaves:
            return self.value
        return replace_leaves(self.state.nodes, leaves, self.state.marked)

    def _late_check(self, match: Match, root: Path) -> LateCheck:
        """Return the check for names that only the load hooks of the object at `root` decide."""

        def apply(missing: Iterable[Path], unused: list[Path]) -> None:
            paths = [root + path for path in missing if root + path in self._unread]
            if paths or unused:
                match.missing += paths
                match.used.difference_update(unused)
                self._check_leftovers(match)

        return LateCheck(bool(self._strict), apply)


def _state_from_pickle(loader: StatefulLoader, stored: Any) -> Any:
    """Return the state for an object whose entry is one value: its state, or a whole object."""
    stateful = stateful_of(stored)
    if stateful is not None:
        return stateful.state_dict()
    if isinstance(loader.state, Mapping) and not isinstance(stored, Mapping):
        raise InvalidTypeError(
            f"{loader.what} holds a value of type {type(stored).__name__}, which cannot fill a "
            f"{type(loader.target).__name__}. Put None there to get the stored value as it is."
        )
    return stored


def _find_temporaries(nodes: list[Node]) -> Iterator[tuple[Any, str | int, torch.Tensor]]:
    """Yield the tensors that their container makes anew at each access.

    A lazy `TensorDict` does so. Filling them would change nothing, so they are assigned back.
    """
    unusual: dict[Path, Any] = {}  # the containers that are not built in
    for path, kind, value in nodes:
        if kind is None:
            container = unusual.get(path[:-1]) if unusual else None
            if container is None:
                continue
            if storage_address(container[path[-1]]) != storage_address(value):
                yield container, path[-1], value
        elif kind is not Kind.OBJECT and not isinstance(value, dict | list | tuple):
            unusual[path] = value
