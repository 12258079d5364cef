"""An `nn.Module` as the destination of a get.

Its tensors are filled in place, which is all that most modules need. `load_state_dict` is called
afterwards only if it has more to do: for extra state, for copies that a state dict hook hands out
in place of the real tensors, and for load hooks.

A load hook may accept other names and shapes than the module has. What torch's own hooks accept is
found before the get, by running them on meta tensors. A *custom* hook, which is any hook from
outside torch, may do anything with its input, so it runs only once, on the real values. The names
below it can therefore be checked only after the load. If that check fails, the module's tensors are
restored from a backup.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, storage_address
from meshstore._tensors.get.reads import memory_key
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import METADATA, Path, entry_name, unwrapped_name

from . import huggingface
from .objects import (
    ModuleNames,
    accepts,
    longest_prefix,
    module_state,
    prefix_of,
    prefixes_in,
    unwrapped,
)
from .stateful import LateCheck, StatefulLoader, StoredSubtree, Take, temporary
from .unstored import fill_unstored


class ModuleLoader(StatefulLoader):
    """Loads a module: in place where possible, and through `load_state_dict` where needed."""

    is_matched_by_name = True

    def __init__(self, what: str, target: nn.Module) -> None:
        super().__init__(what, target, module_state(target))
        self._hooked: dict[str, nn.Module] = {}  # submodules that have load hooks, by name prefix
        self._custom: dict[str, nn.Module] = {}  # those of them that have a custom hook
        self._own_storages: set[int] = set()  # the addresses of its parameters and buffers
        self._copies: set[str] = set()  # the names in its state dict that are in none of those
        self._offered: dict[str, Path] = {}  # stored entries that a custom hook may accept
        self._must_load = True

    async def destination(self, stored: StoredSubtree) -> Any:
        self._find_hooks()
        self.maybe_missing = set()
        state = copy.copy(self.state)  # a copy keeps `_metadata`
        await self._choose_names(state, stored)
        extras = [name for name in state if _is_extra_state(name)]
        self._copies = {name for name in state.keys() - extras if self._is_copy(state[name])}
        if self._copies:
            self._check_loadable()
        if not (self._hooked or self._copies or extras):
            return state

        sources = {name: stored.sources(name) for name in state}
        whole = {}  # the source of each name that is one stored entry, and not a slice or a join
        for name, paths in sources.items():
            if len(paths) == 1 and isinstance(stored.recipe(name), str | tuple | None):
                whole[name] = paths[0]
        for name in whole.keys() & extras:
            state[name] = stored.shaped(whole[name], state[name], is_in_place=False)
            self._must_load = True
        if self._hooked:
            await self._consult_hooks(state, stored, sources, whole)
        self._use_temporaries(state, stored, sources, whole)
        return state

    def load(self, state: Any, unread: list[Path], check: LateCheck) -> None:
        fill_unstored(self.target)
        stale = {str(path[0]) for path in unread if len(path) == 1}
        has_read_a_copy = bool(self._copies - stale)
        is_untouched = not check.is_strict and stale.issuperset(state)
        if is_untouched or not (self._must_load or has_read_a_copy):
            if self.maybe_missing:
                check.apply(self.maybe_missing, [])
            return

        state = self._without_stale_tensors(state, stale)
        # The copies that were not read may be rounded, so they must not overwrite their originals.
        protected = set() if has_read_a_copy else self._own_storages - self._state_storages()
        backup = self._back_up() if self._is_in_doubt and check.is_strict else []
        idle = [] if check.is_strict else self._with_nothing_read(state, stale)
        with _NoCopiesInto(protected), _without_loading(idle):
            missing, unexpected = self._load_state_dict(state)
        if not self._is_in_doubt:
            return
        unfilled = [path for path in self.maybe_missing if unwrapped_name(str(path[0])) in missing]
        unused = [source for name, source in self._offered.items() if name in unexpected]
        try:
            check.apply(unfilled, unused)
        except InvalidValueError:
            with torch.no_grad():
                for tensor, before in backup:
                    tensor.copy_(before)
            raise

    def result(self, state: Any) -> Any:
        return module_state(self.target) if self._must_load or self._copies else state

    @property
    def _is_in_doubt(self) -> bool:
        """Whether there are names that only a custom hook can accept or refuse."""
        return bool(self.maybe_missing or self._offered)

    # Before the reads

    async def _choose_names(self, state: Any, stored: StoredSubtree) -> None:
        """Find out how the store spells the module's names, and drop those that it must lack."""
        names = ModuleNames(self.target)
        if names.has_data_parallel:  # it may have been put with DDP's prefix or without
            with_prefix = sum(stored.find((name,)) is not None for name in state)
            without = sum(stored.find((names.plain(name),)) is not None for name in state)
            if without >= with_prefix:
                stored.spell = names.plain
        model = unwrapped(self.target)
        if not (hasattr(model, "config") or hasattr(model, "peft_config")):
            return
        metadata = stored.find((METADATA,))
        if metadata is None:
            return
        renamed = huggingface.stored_names(model, await stored.value(metadata))
        if renamed is None:
            return
        for name in list(state):
            if names.plain(name) not in renamed:
                del state[name]
        stored.spell = lambda name: renamed.get(names.plain(name), names.plain(name))

    def _find_hooks(self) -> None:
        """Record the module's storages and load hooks, and whether it needs `load_state_dict`."""
        self._must_load = _is_custom(type(self.target).load_state_dict)
        for name, module in self.target.named_modules(remove_duplicate=False):
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    self._own_storages.add(storage_address(tensor))
            hooks = _pre_hooks(module)
            if hooks:
                prefix = unwrapped_name(prefix_of(name))
                self._hooked[prefix] = module
                if any(map(_is_custom, hooks)):
                    self._custom[prefix] = module
            post_hooks = module._load_state_dict_post_hooks.values()
            self._must_load |= bool(self._custom) or any(map(_is_custom, post_hooks))

    def _is_copy(self, value: object) -> bool:
        """Whether filling this entry of the state dict would leave the module as it is."""
        if not isinstance(value, torch.Tensor):
            return True
        return storage_address(value) not in self._own_storages

    def _check_loadable(self) -> None:
        """Raise if `load_state_dict` would ignore some copies, as a dry run of it shows."""
        with _NoCopiesInto(self._own_storages):
            _, ignored = self._load_state_dict(self.state)
        copies = sorted(name for name in self._copies if unwrapped_name(name) in ignored)
        if copies:
            raise InvalidValueError(
                f"{self.what}: the module's state_dict() hands out {copies[:8]} as copies, and "
                "load_state_dict() does not take them back. Add a load hook that does, or pass "
                "dict(module.named_parameters()) as the destination, with a mapping= to the "
                "stored names."
            )

    async def _consult_hooks(
        self,
        state: Any,
        stored: StoredSubtree,
        sources: dict[str, list[Path]],
        whole: dict[str, Path],
    ) -> None:
        """Adapt `state` to the stored names and shapes that the load hooks may accept.

        A hook may supply a name that is *absent* from the store, and it may take a stored entry
        that is *offered* to it, which the module has no place for, or has in another shape.
        """
        hooked = []
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and _is_under(name, self._hooked):
                hooked.append(name)
        absent = {name for name in hooked if not sources[name]}
        offered = self._left_over(stored, hooked, set().union(*sources.values()))
        for name in whole.keys() & hooked:
            if _needs_resizing(state[name], stored.meta_tensor(whole[name])):
                offered[name] = whole[name]
        if offered or absent or self._custom:
            state._metadata = await self._saved_versions(stored)

        unusual = absent | offered.keys()
        for_custom = {name for name in unusual if _is_under(name, self._custom)}
        self.maybe_missing = {(name,) for name in absent & for_custom}
        self._offered = {unwrapped_name(name): offered[name] for name in for_custom - absent}
        accepted = for_custom - absent
        for_torch = unusual - for_custom
        if for_torch:
            # The trial leaves out extra state, as `set_extra_state` would really run.
            left_out = absent.union(filter(_is_extra_state, state))
            trial = {name: state[name] for name in state if name not in left_out}
            for name in for_torch - absent:
                trial[name] = stored.meta_tensor(offered[name])
                if trial[name] is None:
                    trial[name] = await stored.value(offered[name])
            accepted |= self._accepted_by_torch(for_torch, trial, state._metadata or {})
        for name in accepted:
            if name in offered:
                state[name] = Take(offered[name])
            else:
                del state[name]
            self._must_load = True

    async def _saved_versions(self, stored: StoredSubtree) -> Any:
        """Return the stored `_metadata`, on which hooks depend, under the submodules' own names."""
        source = stored.find((METADATA,))
        if source is None:
            return None
        versions = dict(await stored.value(source) or {})
        for name, _ in self.target.named_modules(remove_duplicate=False):
            stored_name = unwrapped_name(stored.spell(prefix_of(name)))[:-1]
            if stored_name in versions:
                versions.setdefault(name, versions[stored_name])
        return versions

    def _left_over(
        self, stored: StoredSubtree, names: list[str], used: set[Path]
    ) -> dict[str, Path]:
        """Return the unread stored entries below a hook, by their names in the module."""
        own_prefixes = {stored.name_for(prefix): prefix for prefix in self._hooked}
        # What the mapping does to a name shows under which prefix its submodule is stored.
        for name in names:
            prefix = longest_prefix(name, self._hooked) or ""
            rest = unwrapped_name(name).removeprefix(prefix)
            mapped = stored.recipe(name)
            if isinstance(mapped, tuple):
                mapped = entry_name(mapped)
            if isinstance(mapped, str) and mapped.endswith(rest):
                own_prefixes[unwrapped_name(mapped.removesuffix(rest))] = prefix
        taken = {unwrapped_name(name) + "." for name in self.state}  # also inside extra state
        left_over = {}
        for source in stored.contents.leaves(()):
            if source in used:
                continue
            stored_name = unwrapped_name(entry_name(source))
            stored_prefix = longest_prefix(stored_name, own_prefixes)
            if stored_prefix is None:
                continue
            name = own_prefixes[stored_prefix] + stored_name.removeprefix(stored_prefix)
            if not _is_under(name + ".", taken):
                left_over[name] = source
        return left_over

    def _accepted_by_torch(self, names: set[str], trial: dict[str, Any], versions: Any) -> set[str]:
        """Return those of the names that torch's hooks leave neither missing nor unexpected."""
        refused: list[str] = []
        errors: list[str] = []

        def load(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
            if any(map(_is_custom, _pre_hooks(module))):
                return
            version = dict(versions.get(prefix[:-1], {}))
            module._load_from_state_dict(state, prefix, version, True, refused, refused, errors)
            for child_name, child in module._modules.items():
                if child is not None:
                    below = f"{prefix}{child_name}."
                    inside = {name: state[name] for name in state if name.startswith(below)}
                    load(child, inside, below)

        try:
            with _NoCopiesInto(self._own_storages | self._state_storages()):
                load(self.target, trial, "")
        except Exception:  # a hook may raise anything for names that it does not know
            return set()
        if errors:
            return set()
        plain_refused = set(map(unwrapped_name, refused))
        return {name for name in names if unwrapped_name(name) not in plain_refused}

    def _use_temporaries(
        self,
        state: Any,
        stored: StoredSubtree,
        sources: dict[str, list[Path]],
        whole: dict[str, Path],
    ) -> None:
        """Replace the tensors that must not be filled in place, and those that are tied to them.

        A hook's input must not be the module's own tensor, nor be rounded to its dtype. And while
        any name is still in doubt, nothing may be written in place.
        """
        in_place = {}
        for name, tensor in self.state.items():
            if _has_memory(tensor) and state.get(name) is tensor:
                in_place[name] = tensor
        temporaries: dict[object, torch.Tensor] = {}
        for name, tensor in in_place.items():
            is_needed = self._is_in_doubt or name in self._copies or _is_under(name, self._custom)
            if is_needed and sources[name] and _tie(tensor) not in temporaries:
                like = stored.meta_tensor(whole[name]) if name in whole else None
                temporaries[_tie(tensor)] = temporary(tensor, like)
        for name, tensor in in_place.items():
            state[name] = temporaries.get(_tie(tensor), tensor)

    # After the reads

    def _without_stale_tensors(self, state: Any, stale: set[str]) -> Any:
        """Return a copy of `state` without the parameters and buffers that were not read.

        A hook may need any other entry that was not read, so it gets the module's own.
        """
        state = copy.copy(state)
        parameters = dict(self.target.named_parameters(remove_duplicate=False))
        buffers = dict(self.target.named_buffers(remove_duplicate=False))
        for name in stale.intersection(state):
            if name in parameters or name in buffers:
                del state[name]
            else:
                state[name] = self.state[name]
        return state

    def _load_state_dict(self, state: Any) -> tuple[set[str], set[str]]:
        """Load, and return the missing and the unexpected names. An override may report neither."""
        if accepts(self.target.load_state_dict, state, strict=False):
            outcome = self.target.load_state_dict(state, strict=False)
        elif state.keys() >= self.state.keys():
            outcome = self.target.load_state_dict(state)
        else:
            outcome = nn.Module.load_state_dict(self.target, state, strict=False)
        missing = getattr(outcome, "missing_keys", ())
        unexpected = getattr(outcome, "unexpected_keys", ())
        return set(map(unwrapped_name, missing)), set(map(unwrapped_name, unexpected))

    def _with_nothing_read(self, state: Any, stale: set[str]) -> list[nn.Module]:
        """Return the submodules with custom hooks that a partial update does not touch."""
        touched: set[str] = set()
        for name in state.keys() - stale:
            touched.update(prefixes_in(name))
        return [module for prefix, module in self._custom.items() if prefix not in touched]

    def _back_up(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        tensors = filter(_has_memory, (*self.target.parameters(), *self.target.buffers()))
        with torch.no_grad():
            return [(tensor, temporary(tensor, None).copy_(tensor)) for tensor in tensors]

    def _state_storages(self) -> set[int]:
        return set(map(storage_address, filter(_has_memory, self.state.values())))


class _NoCopiesInto(TorchFunctionMode):
    """A torch mode under which `copy_` into any of some storages does nothing."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and storage_address(args[0]) in self._storages:
            return args[0]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _without_loading(modules: list[nn.Module]) -> Iterator[None]:
    """Make `load_state_dict` skip these modules' own entries and hooks."""
    for module in modules:
        vars(module)["_load_from_state_dict"] = lambda *_: None
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("_load_from_state_dict", None)


def _pre_hooks(module: nn.Module) -> list[Any]:
    """Return a module's load hooks, including an overridden `_load_from_state_dict`."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    method = type(module)._load_from_state_dict
    if method is not nn.Module._load_from_state_dict:
        hooks.append(method)
    return hooks


def _is_custom(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)  # a partial
    return not (getattr(hook, "__module__", None) or "").startswith("torch.")


def _is_under(name: str, prefixes: Any) -> bool:
    return longest_prefix(name, prefixes) is not None


def _is_extra_state(name: object) -> bool:
    return str(name).endswith("_extra_state")


def _needs_resizing(own: torch.Tensor, stored: torch.Tensor | None) -> bool:
    return nn.parameter.is_lazy(own) or (stored is not None and stored.shape != own.shape)


def _has_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta


def _tie(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tied tensors."""
    return memory_key(tensor) if type(tensor) in PLAIN_TYPES else id(tensor)
