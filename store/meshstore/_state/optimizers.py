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
        self._modules, self._tensors = modules, tensors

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
        found, unnamed = [], 0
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
                found.append(names)
        return found

    def to_store(self, optimizer: Optimizer) -> list[str] | None:
        """Return one name for each parameter, or None if there are none that tell them apart."""
        first = [names[0] for names in self.of(optimizer)]
        if all(name.bare.startswith("#") for name in first):
            return None
        is_ambiguous = len({name.bare for name in first}) < len(first)
        chosen = [name.qualified if is_ambiguous else name.bare for name in first]
        return chosen if len(set(chosen)) == len(chosen) else None


def group_key(position: int, members: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((position, members)).encode())


def _settings(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local(optimizer: Any) -> Any:
    """Return the optimizer that holds this rank's state, which ZeRO keeps in an inner one."""
    inner = _innermost(optimizer)
    return inner.optim if hasattr(inner, "consolidate_state_dict") else optimizer


def _innermost(optimizer: Any) -> Any:
    """Return the optimizer that does the steps of a wrapper, such as Accelerate's."""
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    return optimizer


def own_state(optimizer: Optimizer) -> Any:
    """Return an optimizer's state dict. For ZeRO it is this rank's part, with no collective."""
    local = _local(optimizer)
    if local is not optimizer:  # a scheduler changes the outer groups, and a step passes that on
        for outer, inner in zip(optimizer.param_groups, local.param_groups, strict=True):
            inner.update(_settings(outer))
    return local.state_dict()


def is_standard(optimizer: Optimizer, state: Any) -> bool:
    """Whether `own_state` gave torch's usual form, in which parameters are numbered in order."""
    if not (isinstance(state, dict) and "state" in state and "param_groups" in state):
        return False
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    expected = range(len(_parameters(_local(optimizer))))
    return numbers == list(expected) and all(number in expected for number in state["state"])


def named_state(optimizer: Optimizer, names: ParameterNames) -> dict[str, Any] | None:
    """Return an optimizer's state dict by its parameters' names, or None if it has no such form."""
    if not hasattr(optimizer, "param_groups") or (chosen := names.to_store(optimizer)) is None:
        return None
    own = own_state(optimizer)
    if not is_standard(optimizer, own):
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
    members = [name for group in named["param_groups"] for name in group["params"]]
    own = set(map(id, _parameters(_local(optimizer))))
    pairs = zip(members, _parameters(optimizer), strict=True)
    return [name for name, p in pairs if id(p) in own and name not in named["state"]]


def is_of_sharded_optimizer(state_dict: Any) -> bool:
    """Whether an optimizer of DTensors that has not stepped could have made this state dict.

    Such a state dict has only numbers in place of parameters, so the optimizer is looked for.
    """
    if type(state_dict) is not dict or state_dict.keys() != {"state", "param_groups"}:
        return False
    if state_dict["state"] != {} or not torch.distributed.is_initialized():
        return False
    sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    for value in gc.get_objects():
        if issubclass(type(value), Optimizer) and not vars(value).get("state", True):
            is_alike = [len(group["params"]) for group in value.param_groups] == sizes
            if is_alike and any(map(is_dtensor, _parameters(value))):
                return True
    return False


class _StoredGroup(NamedTuple):
    path: Path
    position: int | None  # in the optimizer that saved it
    values: Group


class OptimizerLoader(StatefulLoader):
    """Loads an optimizer. The state that a new one lacks is created, sharded like its parameters.

    `is_scheduled` says that an object in the same destination holds this optimizer.
    """

    is_matched_by_name = True

    def __init__(self, what: str, target: Any, names: ParameterNames, is_scheduled: bool) -> None:
        super().__init__(what, target)
        self._names, self._is_scheduled = names, is_scheduled
        self._keys: dict[int, Any] = {}  # what each parameter is stored under, by its id
        self._settings: list[Group] | None = None  # for each group; None if nothing is stored
        self._used: list[Path] = []  # the stored groups that those came from

    def _state_dict(self) -> Any:
        return own_state(self.target)

    async def destination(self, stored: StoredSubtree) -> Any:
        root, groups_path = stored.find(()), stored.find(("param_groups",))
        self._settings = None
        if root is None or groups_path is None:
            is_plain = is_standard(self.target, self.state)
            return self.state if is_plain else await super().destination(stored)
        groups = await _stored_groups(stored, groups_path)
        states = {str(path[-1]): path for path in stored.children((*root, "state"))}
        members = [key for group in groups for key in group.values["params"]]
        is_named = bool(members) and all(isinstance(key, str) for key in members)
        absent = self._match_names(groups, states) if is_named else self._match_numbers(groups)
        self.also_used = [leaf for group in self._used for leaf in stored.contents.below(group)]

        state: dict[Any, Any] = dict.fromkeys(absent, Take(None))
        own = set(map(id, _parameters(_local(self.target))))
        for parameter in _parameters(self.target):
            key = self._keys.get(id(parameter))
            if key is None or (source := states.pop(str(key), None)) is None:
                continue
            if id(parameter) not in own:  # another rank of a ZeRO optimizer takes it
                self.also_used += stored.contents.below(source)
            elif tensors := self._state_of(parameter, stored, source):
                state[key] = stored.shaped(source, tensors)
            else:
                state[key] = Take(source)
        if not is_named:  # state that belongs to no parameter is passed on, as torch does
            state |= {source[-1]: Take(source) for source in states.values()}
        others = [
            path for path in stored.children(root) if path[-1] not in ("state", "param_groups")
        ]
        destination: dict[Any, Any] = {path[-1]: Take(path) for path in others}
        if state:  # an empty dict would be replaced by all that is stored
            destination["state"] = state
        return destination

    def load(self, state: Any, unread: list[Path], check: LateCheck | None = None) -> None:
        if self._settings is None:
            return super().load(state, unread, check)
        local, groups = _local(self.target), []
        loaded = {k: v for k, v in state.get("state", {}).items() if type(v) is not Take}
        for group, settings in zip(local.param_groups, self._settings, strict=True):
            keys = []
            for parameter in group["params"]:
                keys.append(self._keys.get(id(parameter), f"#kept {id(parameter)}"))
                if id(parameter) not in self._keys and parameter in local.state:
                    loaded[keys[-1]] = local.state[parameter]
            groups.append({**settings, "params": keys})
        local.load_state_dict({**state, "state": loaded, "param_groups": groups})
        if local is not self.target:
            for outer, inner in zip(self.target.param_groups, local.param_groups, strict=True):
                outer.update(_settings(inner))

    def result(self, state: Any) -> Any:
        return own_state(self.target)

    def _match_numbers(self, groups: list[_StoredGroup]) -> list[str]:
        """Pair parameters and groups by their order, as torch does."""
        local = _local(self.target)
        stored = [len(group.values["params"]) for group in groups]
        own = [len(group["params"]) for group in local.param_groups]
        if stored != own:
            raise InvalidValueError(
                f"{self.what}: the stored optimizer has groups of {stored} parameters, but this "
                f"one has {own}; build it over the same parameters"
            )
        keys = [key for group in groups for key in group.values["params"]]
        self._keys = dict(zip(map(id, _parameters(local)), keys, strict=True))
        self._settings = [group.values for group in groups]
        self._used = [group.path for group in groups]
        return []

    def _match_names(self, groups: list[_StoredGroup], states: Iterable[str]) -> list[str]:
        """Pair parameters and groups by name. Return the names of those that are not stored."""
        group_of = defaultdict(list)  # stages that each count layers from 0 share some names
        for saved in groups:
            for key in saved.values["params"]:
                group_of[key].append(saved)
        names = self._names.of(self.target)
        keys = _stored_keys(names, {unwrapped_name(key): key for key in (*group_of, *states)})
        found = [key for key in keys if key is not None]
        if (names and not found) or len(set(found)) < len(found):
            raise InvalidValueError(
                f"{self.what}: the state is stored by the names {listed(list(group_of), 4)}, "
                "which cannot be paired with this optimizer's parameters. Pass their modules in "
                "the same call, under the names that they were saved with."
            )
        parameters = _parameters(self.target)
        self._keys = {id(p): key for p, key in zip(parameters, keys, strict=True) if key}
        self._settings, self._used = [], []
        for position, group in enumerate(self.target.param_groups):
            own_keys = [self._keys[id(p)] for p in group["params"] if id(p) in self._keys]
            holding = {saved.path: saved for key in own_keys for saved in group_of.get(key, ())}
            exact = [s for s in holding.values() if set(s.values["params"]) == set(own_keys)]
            matched = exact or list(holding.values())
            # A put lists only the first pipeline stage's members, and checks the others' settings.
            is_of_later_stage = bool(own_keys) and not matched
            if is_of_later_stage or not group["params"]:
                matched = [saved for saved in groups if saved.position == position][:1]
            self._check_group(position, matched)
            self._settings.append(_settings(matched[0].values if matched else group))
            self._used += [saved.path for saved in matched]
        self._used += [saved.path for saved in groups if not saved.values["params"]]
        if group_of.keys().isdisjoint(found):
            return []
        return [own[0].bare for own, key in zip(names, keys, strict=True) if key is None]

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
                    f"{self.what}: {listed(saved.values['params'], 4)} were saved in group "
                    f"{saved.position}, and are now in group {position}. A scheduler keeps its "
                    "rates by the groups' order, so make the groups in the order that they had."
                )

    def _state_of(
        self, parameter: torch.Tensor, stored: StoredSubtree, source: Path
    ) -> dict[str, Any]:
        """Return the tensors to fill in place for one parameter's state, stored at `source`."""
        outlines = {at: stored.outline(at) for at in stored.children(source)}
        wanted = {at: each for at, each in outlines.items() if each is not None and each.ndim}
        own = _local(self.target).state.get(parameter, {})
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
        optimizer = _innermost(_local(self.target))
        groups = optimizer.param_groups
        group = next(each for each in groups if any(p is parameter for p in each["params"]))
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
            candidates = (stored[spell(name)] for name in aliases if spell(name) in stored)
            keys.append(next(candidates, None))
        trials.append(keys)
    return min(trials, key=lambda keys: keys.count(None))
