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
from typing import Any

import numpy as np
import torch

from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import (
    PLAIN_TYPES,
    Local,
    Unwrapper,
    gathered_parameters,
    is_dtensor,
    storage_address,
)
from meshstore._tensors.get.names import NameMapping, check_mapping
from meshstore._tensors.get.reads import ReadCollector, Result
from meshstore._tensors.get.source import HeldVersion
from meshstore._tensors.put.replicas import value_digest
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.shares import shares_to_fill
from meshstore._tensors.values.tree import Node, flatten_at, owner, walk
from meshstore_core.errors import InvalidTypeError, InvalidValueError, MismatchError
from meshstore_core.schema import Kind, Path, entry_name, label

from .entries import outline
from .matching import Match, Strictness, Taken, is_leaf
from .modules import ModuleLoader
from .objects import stateful_of
from .optimizers import OptimizerLoader, is_of_sharded_optimizer
from .placeholders import Adopter, can_fill, replace_leaves, tensor_pairs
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
        self._key, self._strict, self._mapping = key, strict, mapping
        self._is_state_dict, self._is_step = is_state_dict, is_step
        self.state = outline(key, value, is_state_dict=is_state_dict, is_step=is_step)
        self._own = self.state.nodes
        self._check_root()
        self.loaders = self._make_loaders()
        self._temporaries = list(_find_temporaries(self._own))
        self.tensors = [tensor for _, kind, tensor in self._own if kind is None]
        self.tensors += self._stateful_tensors()
        self.optional: set[Path] = set()
        self.used: set[Path] = set()
        self.has_only_tensors = False  # whether the last `bind` found only tensors to fill
        self._moved: dict[Path, Path] = {}  # entries that are stored under another path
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
            or self.state.marked
            or any(is_leaf(*node[:2]) for node in others)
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
        if not self.loaders:
            return
        self._nodes, self._loaded, self._moved, added = [], {}, {}, []
        for node in self._own:
            loader = self.loaders.get(node.path)
            if loader is None:
                self._nodes.append(node)
                continue
            stored = StoredSubtree(
                collector.source, held, root, node.path, self._mapping, loader.state
            )
            source = stored.find(())
            if source is not None and stored.kind(source) == Kind.OBJECT:
                self._nodes.append(Node(node.path, Kind.OBJECT, Take(source)))
                continue
            if source is None and self._is_step:  # it is reported as missing, even if it is empty
                self._nodes.append(node)
                continue
            state = await loader.destination(stored)
            if stored.moved:
                self._moved[node.path] = stored.moved
            if isinstance(state, dict):
                self._moved |= stored.respelled(state)
            nodes = flatten_at(self._key, node.path, state, is_step=self._is_step)
            self._loaded[node.path] = nodes
            self._nodes += nodes
            added += nodes
        with plain_torch():
            self._unwrap(added)
        collector.streams.include(Streams(self.on_devices()))

    def bind(self, collector: ReadCollector, held: HeldVersion, root: Path) -> Result:
        """Match the entries, check the leftovers, and add the reads to the collector.

        Call the result after the reads have run. It completes the destination, and returns it.
        """
        match = Match(self._key, collector, held, root, self._nodes, self._shares, self._moved)
        match.run(self._mapping, self._strict, self.loaders, self._is_step)
        self.has_only_tensors = not (match.taken or self.loaders)
        excused: set[Path] = set()
        for path, loader in self.loaders.items():
            match.used.update(loader.also_used)
            excused.update(path + inner for inner in loader.maybe_missing)
        self.used, self._unread = match.used, match.missing
        missing = [path for path in match.missing if path not in excused]
        match.missing = [path for path in missing if owner(path, self.optional) is None]
        self._check_leftovers(match)
        if match.taken:
            self._check_new_optimizers(held, match.taken)
            collector.before_writing(partial(self._check_placeholders, match.taken))
        return lambda: self._finish(match)

    def take_warnings(self) -> list[Warning]:
        taken, self._warnings = self._warnings, []
        return taken

    # Setting up

    def _check_root(self) -> None:
        _, kind, root = self._own[0]
        what = label(self._key)
        if kind is Kind.OBJECT and () not in self.state.objects:
            raise InvalidTypeError(f"{what}: a destination's keys must be str or int")
        if kind is None:
            raise InvalidTypeError(f"{what}: the destination is a tensor; use ts.get")
        if kind is Kind.OBJECT or not isinstance(root, Mapping) or isinstance(root, MutableMapping):
            return
        for path, kind, _ in self._own:
            is_filled = path in self.state.objects or path in self.state.marked
            if len(path) == 1 and kind is Kind.OBJECT and not is_filled:
                raise InvalidTypeError(
                    f"{what}: the destination is a read-only mapping, so its plain values cannot "
                    "be replaced. Pass a dict."
                )

    def _make_loaders(self) -> dict[Path, StatefulLoader]:
        loaders: dict[Path, StatefulLoader] = {}
        objects, names = self.state.objects, self.state.parameter_names()
        for path, target in objects.items():
            what = label(self._key, path)
            if isinstance(target, torch.nn.Module):
                loaders[path] = ModuleLoader(what, target)
            elif isinstance(target, torch.optim.Optimizer):
                scheduled = [getattr(other, "optimizer", None) for other in objects.values()]
                is_scheduled = any(optimizer is target for optimizer in scheduled)
                loaders[path] = OptimizerLoader(what, target, names, is_scheduled)
            else:
                loaders[path] = StatefulLoader(what, target)
        return loaders

    def _stateful_tensors(self) -> list[torch.Tensor]:
        states = [loader.state for loader in self.loaders.values()]
        return [value for value in walk(states) if isinstance(value, torch.Tensor)]

    def _unwrap(self, nodes: list[Node]) -> None:
        key, unwrappers, shares = self._key, self._unwrappers, self._shares
        # FSDP2 would drop what is written to a gathered parameter, so its shard is filled too.
        gathered = {storage_address(pair[0]): pair for pair in gathered_parameters()}
        for path, kind, tensor in nodes:
            if kind is not None:
                continue
            shares[path] = shares_to_fill(unwrappers, key, path, tensor)
            if not gathered or storage_address(tensor) not in gathered:
                continue
            whole, shard = gathered[storage_address(tensor)]
            if (whole.shape, whole.stride()) != (tensor.shape, tensor.stride()):
                raise InvalidValueError(
                    f"{label(key, path)} is part of a parameter that FSDP2 has gathered, so what "
                    "is written to it would be lost at the next reshard. Pass the module, or call "
                    "its reshard() first."
                )
            shares[path] += shares_to_fill(unwrappers, key, path, shard)

    # Checks

    def _check_leftovers(self, match: Match) -> None:
        try:
            self._warnings += match.check_leftovers(self._strict, self._mapping, list(self.loaders))
        except MismatchError as error:
            if not self._is_state_dict:
                error.args = (f"{error}\nOnly get_state_dict takes strict= and mapping=.",)
            raise

    def _check_new_optimizers(self, held: HeldVersion, taken: list[Taken]) -> None:
        """Refuse the empty state dict of a sharded optimizer, which would get whole tensors."""
        entries, below = held.contents.entries, held.contents.below
        values = {node.path: node.value for node in self._nodes}
        for node, source, _ in taken:
            if not any(entries[path].info.is_tensor for path in below(source)):
                continue
            for value in (values.get(node.path[:-1]), *walk(node.value)):
                if is_of_sharded_optimizer(value):
                    raise InvalidValueError(
                        f"{label(self._key, node.path)} is from the state dict of an optimizer "
                        "that has not stepped, which does not show how its state is to be sharded. "
                        "Pass the optimizer itself, or what DCP's get_state_dict returns."
                    )

    def _check_placeholders(self, taken: list[Taken]) -> None:
        """Raise unless each placeholder can take its value. Those have been read by now."""
        firsts: dict[object, Taken] = {}
        containers = {node.path: node.value for node in self._own if node.kind is not Kind.OBJECT}
        for placeholder in taken:
            path, _, own = placeholder.node
            if (inside := owner(path, self.loaders)) is not None:
                if inside not in self._loaded:
                    _state_from_pickle(self.loaders[inside], placeholder.result())
                continue
            for tensor, new in tensor_pairs(own, placeholder.result()):
                if not can_fill(tensor, new):
                    raise InvalidValueError(
                        f"{label(self._key, path)} holds a {type(tensor).__name__} of shape "
                        f"{tuple(tensor.shape)} that the stored value cannot fill. Put None there "
                        "to get the stored value as it is."
                    )
            place: object = id(containers.get(path[:-1])), path[-1:]
            if (isinstance(own, dict | list | np.ndarray) and self._is_step) or (
                isinstance(own, dict) and own
            ):
                place = id(own)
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
            self.loaders[path].load(state, unread, self._late_check(match, path))
            if not path:
                return self.loaders[path].result(state)
        for container, name, tensor in self._temporaries:
            container[name] = tensor
        return replace_leaves(self._own, leaves, self.state.marked) if leaves else self.value

    def _late_check(self, match: Match, root: Path) -> LateCheck:
        """Return the check for names that only the load hooks of the object at `root` decide."""

        def apply(missing: Iterable[Path], unused: list[Path]) -> None:
            paths = [root + path for path in missing if root + path in self._unread]
            if paths or unused:
                match.add_leftovers(paths, unused)
                self._check_leftovers(match)

        return LateCheck(bool(self._strict), apply)


def _state_from_pickle(loader: StatefulLoader, stored: Any) -> Any:
    """Return the state for an object whose entry is one value: its state, or a whole object."""
    if (stateful := stateful_of(stored)) is not None:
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
