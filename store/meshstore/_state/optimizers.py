"""Optimizers, whose state is stored by the names of their parameters.

Torch numbers an optimizer's parameters, so its state dict is right only for an optimizer that lists
the same parameters in the same order. Names hold across pipeline stages, ZeRO partitions and a
changed order:

    {"state": {"0.weight": {"exp_avg": ...}}, "param_groups": [{"lr": 0.1, "params": ["0.weight"]}]}

That is also what DCP's `get_state_dict` returns. If two of its parameters have one name,
as an actor's and a critic's may, the names start with their module's path: "actor.0.weight".
A parameter that is in none of the state's modules is called "#0", "#1" and so on. If none is in
any, torch's numbers stay.

Pipeline stages have groups of their own under one name. There `param_groups` is a dict, keyed by
`group_key`, so that the stages' entries can be merged.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore._tensors.values.naming import listed
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import CODES, Path, entry_name, unwrapped_name

from .objects import ModuleNames
from .stateful import LateCheck, StatefulLoader, StoredSubtree, Take

Group = dict[str, Any]


class _Name(NamedTuple):
    bare: str
    qualified: str


class ParameterNames:
    """The names of the parameters in a state's modules, and of those that stand in it alone."""

    def __init__(self, modules: dict[Path, nn.Module], tensors: dict[Path, torch.Tensor]) -> None:
        self._modules = modules
        self._tensors = tensors

    @cached_property
    def _by_id(self) -> dict[int, list[_Name]]:
        names = defaultdict(list)
        for path, module in self._modules.items():
            plain = ModuleNames(module).plain
            for name, parameter in module.named_parameters(remove_duplicate=False):
                names[id(parameter)].append(_Name(plain(name), entry_name((*path, plain(name)))))
        for path, tensor in self._tensors.items():
            names[id(tensor)].append(_Name(str(path[-1]), entry_name(path)))
        return dict(names)

    def of(self, optimizer: Optimizer) -> list[list[_Name]]:
        """Return the names of each of an optimizer's parameters. A tied one has several."""
        all_names = []
        unnamed = 0
        for group in optimizer.param_groups:
            given = group.get("param_names", ())
            for index, parameter in enumerate(group["params"]):
                names = list(self._by_id.get(id(parameter), ()))
                if index < len(given):
                    name = unwrapped_name(given[index])
                    names.append(_Name(name, name))
                if not names:
                    names.append(_Name(f"#{unnamed}", f"#{unnamed}"))
                    unnamed += 1
                all_names.append(names)
        return all_names

    def to_store(self, optimizer: Optimizer) -> list[str] | None:
        """Return one name for each parameter, or None if there are none that tell them apart."""
        first = [names[0] for names in self.of(optimizer)]
        if all(name.bare.startswith("#") for name in first):
            return None
        bare = [name.bare for name in first]
        if _are_distinct(bare):
            return bare
        qualified = [name.qualified for name in first]
        return qualified if _are_distinct(qualified) else None


def _are_distinct(names: list[str]) -> bool:
    return len(set(names)) == len(names)


def group_key(position: int, members: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((position, members)).encode())


def lists_members(path: Path) -> bool:
    """Whether a path is that of a group's list of parameters, in an optimizer's state dict."""
    return path[-3::2] == ("param_groups", "params")


def _members(groups: Iterable[Group]) -> list[Any]:
    """Return the parameters of all groups, or what stands for them in a state dict."""
    return list(chain.from_iterable(group["params"] for group in groups))


def _sizes(groups: Iterable[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _settings(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return _members(optimizer.param_groups)


def _local(optimizer: Any) -> Any:
    """Return the optimizer that holds this rank's state, which ZeRO keeps in an inner one."""
    inner = _innermost(optimizer)
    return inner.optim if hasattr(inner, "consolidate_state_dict") else optimizer


def _innermost(optimizer: Any) -> Any:
    """Return the optimizer that does the steps of a wrapper, such as Accelerate's."""
    while isinstance(vars(optimizer).get("optimizer"), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _own_state(optimizer: Optimizer) -> Any:
    """Return an optimizer's state dict. For ZeRO it is this rank's part, with no collective."""
    local = _local(optimizer)
    if local is not optimizer:  # a scheduler changes the outer groups, and a step passes that on
        for outer, inner in zip(optimizer.param_groups, local.param_groups, strict=True):
            inner.update(_settings(outer))
    return local.state_dict()


def _is_standard(optimizer: Optimizer, state: Any) -> bool:
    """Whether `_own_state` gave torch's usual form, in which parameters are numbered in order."""
    if not (isinstance(state, dict) and "state" in state and "param_groups" in state):
        return False
    numbers = range(len(_parameters(_local(optimizer))))
    if _members(state["param_groups"]) != list(numbers):
        return False
    return all(number in numbers for number in state["state"])


def named_state(optimizer: Optimizer, names: ParameterNames) -> dict[str, Any] | None:
    """Return an optimizer's state dict by its parameters' names, or None if it has no such form."""
    if not hasattr(optimizer, "param_groups"):
        return None
    chosen = names.to_store(optimizer)
    if chosen is None:
        return None
    own = _own_state(optimizer)
    if not _is_standard(optimizer, own):
        return None
    name_of = dict(zip(map(id, _parameters(optimizer)), chosen, strict=True))
    numbered = _parameters(_local(optimizer))
    state = {name_of[id(numbered[number])]: value for number, value in own["state"].items()}
    groups = []
    for saved, group in zip(own["param_groups"], optimizer.param_groups, strict=True):
        members = [name_of[id(parameter)] for parameter in group["params"]]
        groups.append({**_settings(saved), "params": members})
    return {**own, "state": state, "param_groups": groups}


def names_without_state(optimizer: Optimizer, named: dict[str, Any]) -> list[str]:
    """Return the parameters in `named_state` that this rank steps, but has no state for."""
    own = set(map(id, _parameters(_local(optimizer))))
    names = []
    for name, parameter in zip(
        _members(named["param_groups"]), _parameters(optimizer), strict=True
    ):
        if id(parameter) in own and name not in named["state"]:
            names.append(name)
    return names


def is_of_sharded_optimizer(state_dict: Any) -> bool:
    """Whether an optimizer of DTensors that has not stepped could have made this state dict.

    Such a state dict has only numbers in place of parameters, and nothing leads from it to its
    optimizer. So that is looked for among all live objects, once for each resume that needs it.
    """
    if type(state_dict) is not dict or state_dict.keys() != {"state", "param_groups"}:
        return False
    if state_dict["state"] != {} or not torch.distributed.is_initialized():
        return False
    sizes = _sizes(state_dict["param_groups"])
    for value in gc.get_objects():
        if issubclass(type(value), Optimizer) and not vars(value).get("state", True):
            is_alike = _sizes(value.param_groups) == sizes
            if is_alike and any(map(is_dtensor, _parameters(value))):
                return True
    return False


class _StoredGroup(NamedTuple):
    path: Path
    position: int | None  # in the optimizer that saved it
    values: Group

    @property
    def members(self) -> list[Any]:
        members: list[Any] = self.values["params"]
        return members


class OptimizerLoader(StatefulLoader):
    """Loads an optimizer. The state that a new one lacks is created, sharded like its parameters.

    `is_scheduled` says that an object in the same destination holds this optimizer.
    """

    is_matched_by_name = True

    def __init__(self, what: str, target: Any, names: ParameterNames, is_scheduled: bool) -> None:
        super().__init__(what, target, _own_state(target))
        self._names = names
        self._is_scheduled = is_scheduled
        self._keys: dict[int, Any] = {}  # what each parameter is stored under, by its id
        self._settings: list[Group] | None = None  # for each group; None if nothing is stored

    async def destination(self, stored: StoredSubtree) -> Any:
        root = stored.find(())
        groups_path = stored.find(("param_groups",))
        self._settings = None
        if root is None or groups_path is None:
            if _is_standard(self.target, self.state):
                return self.state
            return await super().destination(stored)

        groups = await _stored_groups(stored, groups_path)
        sources = {str(path[-1]): path for path in stored.children((*root, "state"))}
        members = _members(group.values for group in groups)
        state: dict[Any, Any] = {}
        is_named = bool(members) and all(isinstance(key, str) for key in members)
        if is_named:
            absent = self._pair_parameters(members, sources)
            self._check_mapping(stored, {*members, *sources})
            state = dict.fromkeys(absent, Take(None))
            used_groups = self._pair_groups(groups)
        else:
            self._pair_by_order(groups)
            used_groups = groups
        self.also_used = []
        for group in used_groups:
            self.also_used += stored.contents.below(group.path)

        own = set(map(id, _parameters(_local(self.target))))
        for parameter in _parameters(self.target):
            key = self._keys.get(id(parameter))
            if key is None or str(key) not in sources:
                continue
            source = sources.pop(str(key))
            if id(parameter) in own:
                state[key] = self._state_of(parameter, stored, source)
            else:  # another rank of a ZeRO optimizer takes it
                self.also_used += stored.contents.below(source)
        if not is_named:  # state that belongs to no parameter is passed on, as torch does
            state |= {source[-1]: Take(source) for source in sources.values()}

        destination: dict[Any, Any] = {}
        for source in stored.children(root):
            if source[-1] not in ("state", "param_groups"):
                destination[source[-1]] = Take(source)
        if state:  # an empty dict would be replaced by all that is stored
            destination["state"] = state
        return destination

    def load(self, state: Any, unread: list[Path], check: LateCheck) -> None:
        local = _local(self.target)
        if self._settings is not None:
            state = self._with_groups(state, self._settings)
        local.load_state_dict(state)
        if local is not self.target:
            for outer, inner in zip(self.target.param_groups, local.param_groups, strict=True):
                outer.update(_settings(inner))

    def result(self, state: Any) -> Any:
        return _own_state(self.target)

    def _with_groups(self, state: dict[Any, Any], all_settings: list[Group]) -> dict[Any, Any]:
        """Return what was read with torch's numbers, on which a subclass's own load may rely.

        A parameter that is not stored keeps the state that it has.
        """
        local = _local(self.target)
        read = state.get("state", {})
        by_key = {key: value for key, value in read.items() if type(value) is not Take}
        by_number = {}
        for number, parameter in enumerate(_parameters(local)):
            key = self._keys.get(id(parameter))
            if key in by_key:
                by_number[number] = by_key.pop(key)
            elif key is None and parameter in local.state:
                by_number[number] = local.state[parameter]
        numbers = count()
        groups = []
        for size, settings in zip(_sizes(local.param_groups), all_settings, strict=True):
            groups.append({**settings, "params": list(islice(numbers, size))})
        return {**state, "state": by_key | by_number, "param_groups": groups}

    # Pairing this optimizer's parameters and groups with the stored ones

    def _pair_by_order(self, groups: list[_StoredGroup]) -> None:
        """Pair both by their order, as torch does."""
        local = _local(self.target)
        saved = [group.values for group in groups]
        if _sizes(saved) != _sizes(local.param_groups):
            raise InvalidValueError(
                f"{self.what}: the stored optimizer has groups of {_sizes(saved)} parameters, but "
                f"this one has {_sizes(local.param_groups)}; build it over the same parameters"
            )
        self._keys = dict(zip(map(id, _parameters(local)), _members(saved), strict=True))
        self._settings = saved

    def _pair_parameters(self, members: list[str], with_state: Iterable[str]) -> list[str]:
        """Find each parameter's stored name. Return the own names of those that are missing."""
        names = self._names.of(self.target)
        keys = _stored_keys(names, {unwrapped_name(key): key for key in (*members, *with_state)})
        paired = [key for key in keys if key is not None]
        if (names and not paired) or not _are_distinct(paired):
            raise InvalidValueError(
                f"{self.what}: the state is stored by the names {listed(members, 4)}, which cannot "
                "be paired with this optimizer's parameters. Pass their modules in the same call, "
                "under the names that they were saved with."
            )
        self._keys = {}
        absent = []
        for parameter, aliases, key in zip(_parameters(self.target), names, keys, strict=True):
            if key is None:
                absent.append(aliases[0].bare)
            else:
                self._keys[id(parameter)] = key
        # A put lists only the first pipeline stage's members, so a later stage's parameters that
        # have no state leave no trace.
        return [] if set(members).isdisjoint(paired) else absent

    def _check_mapping(self, stored: StoredSubtree, keys: set[str]) -> None:
        """Raise if a parameter would get one stored parameter's values, and another's state."""
        names = self._names.of(self.target)
        for parameter, aliases in zip(_parameters(self.target), names, strict=True):
            key = self._keys.get(id(parameter))
            source = stored.mapped_entry(aliases[0].qualified)
            if key is None or source is None:
                continue
            spellings = keys & {str(source[-1]), entry_name(source)}
            if spellings and key not in spellings:
                raise InvalidValueError(
                    f"{self.what}: mapping= fills {key!r} from {min(spellings)!r}, but does not "
                    "apply to an optimizer's state. Get the modules without the optimizer."
                )

    def _pair_groups(self, groups: list[_StoredGroup]) -> list[_StoredGroup]:
        """Give each group the settings of its parameters. Return the stored groups that served."""
        self._settings = []
        used = [saved for saved in groups if not saved.members]
        indices_of: dict[object, set[int]] = {}  # there may be a group for each parameter
        for index, saved in enumerate(groups):
            for member in saved.members:
                indices_of.setdefault(member, set()).add(index)
        for position, group in enumerate(self.target.param_groups):
            keys = {self._keys.get(id(parameter)) for parameter in group["params"]} - {None}
            indices = set[int]().union(*(indices_of.get(key, ()) for key in keys))
            holding = [groups[index] for index in sorted(indices)]
            # Stages that each count layers from 0 share some names, so an exact match comes first.
            matched = [saved for saved in holding if keys == set(saved.members)] or holding
            # A put lists only the first pipeline stage's members, and checks the others' settings.
            is_of_later_stage = bool(keys) and not matched
            if is_of_later_stage or not group["params"]:
                matched = [saved for saved in groups if saved.position == position][:1]
            self._check_group(position, matched)
            self._settings.append(_settings(matched[0].values if matched else group))
            used += matched
        return used

    def _check_group(self, position: int, matched: list[_StoredGroup]) -> None:
        """Raise unless one of this optimizer's groups can stand for these stored groups."""
        settings = [_settings(saved.values) for saved in matched]
        if len(set(map(repr, settings))) > 1:
            raise InvalidValueError(
                f"{self.what}: group {position} has parameters that were saved with different "
                f"settings, {settings!r:.400}. Group them as they were when they were saved."
            )
        for saved in matched:
            is_scheduled = self._is_scheduled or "initial_lr" in saved.values
            if is_scheduled and saved.position != position:
                raise InvalidValueError(
                    f"{self.what}: {listed(saved.members, 4)} were saved in group "
                    f"{saved.position}, and are now in group {position}. A scheduler keeps its "
                    "rates by the groups' order, so make the groups in the order that they had."
                )

    # One parameter's state

    def _state_of(self, parameter: torch.Tensor, stored: StoredSubtree, source: Path) -> Any:
        """Return the destination for one parameter's state, which is stored at `source`."""
        wanted = {}
        for path in stored.children(source):
            like = stored.meta_tensor(path)
            if like is not None and like.ndim:
                wanted[path] = like
        own = _local(self.target).state.get(parameter, {})
        is_encoded = any((CODES, repr(path)) in stored.contents.entries for path in wanted)
        is_factored = any(like.shape != parameter.shape for like in wanted.values())
        if not own and (is_encoded or (is_factored and is_dtensor(parameter))):
            own = self._first_state(parameter)
        in_place = {}
        for path, like in wanted.items():
            name = path[-1]
            if isinstance(own.get(name), torch.Tensor):
                in_place[str(name)] = own[name]
            elif is_dtensor(parameter) and like.shape == parameter.shape:
                in_place[str(name)] = torch.zeros_like(parameter, dtype=like.dtype)
        return stored.shaped(source, in_place) if in_place else Take(source)

    def _first_state(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Return the state that the optimizer would create for a parameter.

        Only a step reveals how state is sharded or quantized. So a shallow copy of the optimizer
        takes one, on a clone of the parameter with a zero gradient.
        """
        stand_in = parameter.detach().clone().requires_grad_()
        stand_in.grad = torch.zeros_like(stand_in)
        optimizer = _innermost(_local(self.target))
        groups = optimizer.param_groups
        group = next(group for group in groups if id(parameter) in map(id, group["params"]))
        trial = object.__new__(type(optimizer))
        vars(trial).update(
            vars(optimizer),
            state=defaultdict(dict),
            param_groups=[{**group, "params": [stand_in]}],
            _optimizer_step_pre_hooks={},
            _optimizer_step_post_hooks={},
        )
        with torch.compiler.set_stance("force_eager"):
            type(trial).step(trial)
        state: dict[str, Any] = trial.state[stand_in]
        return state


async def _stored_groups(stored: StoredSubtree, path: Path) -> list[_StoredGroup]:
    value = await stored.value(path)
    if not isinstance(value, dict):
        return [_StoredGroup((*path, index), index, group) for index, group in enumerate(value)]
    groups = []
    for key, group in value.items():
        positions = (n for n in range(len(value)) if group_key(n, group["params"]) == key)
        groups.append(_StoredGroup((*path, key), next(positions, None), group))
    return groups


def _stored_keys(names: list[list[_Name]], stored: dict[str, str]) -> list[str | None]:
    """Return each parameter's stored key, in the spelling of names that finds the most."""
    spellings: tuple[Callable[[_Name], str], ...] = (
        lambda name: name.qualified,
        lambda name: name.bare,
        lambda name: name.bare.removeprefix("module."),  # from `param_names` under DDP
    )
    trials = []
    for spell in spellings:
        keys = []
        for aliases in names:
            candidates = (stored[name] for name in map(spell, aliases) if name in stored)
            keys.append(next(candidates, None))
        trials.append(keys)
    return min(trials, key=lambda keys: keys.count(None))
