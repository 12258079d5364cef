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
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, storage_address
from meshstore._tensors.get.aliases import memory_key
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import METADATA, Path, entry_name, unwrapped_name

from . import huggingface
from .objects import ModuleNames, module_state, unwrapped
from .stateful import LateCheck, StatefulLoader, StoredSubtree, Take, temporary
from .unstored import fill_unstored

_EXTRA_STATE = "_extra_state"


class ModuleLoader(StatefulLoader):
    """Loads a module: in place where possible, and through `load_state_dict` where needed."""

    is_matched_by_name = True

    def __init__(self, what: str, target: nn.Module) -> None:
        super().__init__(what, target)
        self._hooked: dict[str, nn.Module] = {}  # submodules that have load hooks, by name prefix
        self._custom: dict[str, nn.Module] = {}  # those of them that have a custom hook
        self._own_storages: set[int] = set()  # the addresses of its parameters and buffers
        self._copies: set[str] = set()  # the names in its state dict that are in none of those
        self._offered: dict[str, Path] = {}  # stored entries that a custom hook may accept
        self._must_load = True
        self._spell: Callable[[str], str] = str  # from its own names to the stored ones

    def _state_dict(self) -> Any:
        return module_state(self.target)

    async def destination(self, stored: StoredSubtree) -> Any:
        self._find_hooks()
        state, self.maybe_missing = copy.copy(self.state), set()  # a copy keeps `_metadata`
        await self._choose_names(state, stored)
        extras = [name for name in state if str(name).endswith(_EXTRA_STATE)]
        self._copies = {
            name
            for name in state.keys() - extras
            if not isinstance(state[name], torch.Tensor)
            or storage_address(state[name]) not in self._own_storages
        }
        if self._copies:
            self._check_loadable()
        if not (self._hooked or self._copies or extras):
            return state
        sources = {name: stored.sources(name) for name in state}
        single = {
            name: found[0] for name, found in sources.items() if stored.is_renamed(name, found)
        }
        for name in single.keys() & extras:
            state[name] = stored.shaped(single[name], state[name], is_in_place=False)
            self._must_load = True
        if self._hooked:
            await self._consult_hooks(state, stored, sources, single)
        # A hook's input must not be the module's own tensor, nor be rounded to its dtype. And while
        # any name is still unchecked, nothing may be written in place.
        in_doubt = bool(self.maybe_missing or self._offered)
        temporaries: dict[object, torch.Tensor] = {}
        own = {
            name: each for name, each in self.state.items() if _has_memory(each) and name in sources
        }
        for name, tensor in own.items():
            needs_temporary = (
                in_doubt or name in self._copies or _under(name, self._custom) is not None
            )
            if needs_temporary and sources[name] and state.get(name) is tensor:
                outline = stored.outline(single[name]) if name in single else None
                temporaries.setdefault(_tie(tensor), temporary(tensor, outline))
        for name, tensor in own.items():
            if state.get(name) is tensor:
                state[name] = temporaries.get(_tie(tensor), tensor)
        return state

    def load(self, state: Any, unread: list[Path], check: LateCheck | None = None) -> None:
        fill_unstored(self.target)
        stale = {str(path[0]) for path in unread if len(path) == 1}
        is_needed = self._must_load or self._copies - stale
        if not is_needed or (stale.issuperset(state) and not (check and check.is_strict)):
            return check.apply(self.maybe_missing, []) if check and self.maybe_missing else None
        state = copy.copy(state)
        for named in (self.target.named_parameters, self.target.named_buffers):
            for name in stale.intersection(name for name, _ in named(remove_duplicate=False)):
                del state[name]
        # A hook may need a copy that was not read, so it gets the module's own. Such a copy may be
        # rounded, so if no copy was read, the tensors behind the copies are protected from writes.
        state.update({name: self.state[name] for name in stale.intersection(state)})
        behind = set() if self._copies - stale else self._own_storages - self._storages()
        is_in_doubt = check is not None and bool(self.maybe_missing or self._offered)
        backup = self._back_up() if is_in_doubt and check and check.is_strict else []
        idle = [] if check is None or check.is_strict else self._with_nothing_read(state, stale)
        with _NoCopiesInto(behind), _without_loading(idle):
            missing, unexpected = self._load_state_dict(state)
        if is_in_doubt and check:
            missing_now = [at for at in self.maybe_missing if unwrapped_name(str(at[0])) in missing]
            unused = [at for name, at in self._offered.items() if name in unexpected]
            try:
                check.apply(missing_now, unused)
            except InvalidValueError:
                with torch.no_grad():
                    for tensor, before in backup:
                        tensor.copy_(before)
                raise

    def result(self, state: Any) -> Any:
        return module_state(self.target) if self._must_load or self._copies else state

    # Before the reads

    async def _choose_names(self, state: Any, stored: StoredSubtree) -> None:
        """Find out how the store spells the module's names, and drop those that it must lack."""
        names, model = ModuleNames(self.target), unwrapped(self.target)
        self._spell = str
        if names.has_data_parallel:  # it may have been put with DDP's prefix or without
            with_prefix = sum(stored.find((name,)) is not None for name in state)
            without = sum(stored.find((names.plain(name),)) is not None for name in state)
            if without >= with_prefix:
                self._spell = names.plain
        stored.respell(self._spell)
        is_hugging_face = hasattr(model, "config") or hasattr(model, "peft_config")
        if not is_hugging_face or (metadata := stored.find((METADATA,))) is None:
            return
        if (renamed := huggingface.stored_names(model, await stored.value(metadata))) is not None:
            for name in [name for name in state if names.plain(name) not in renamed]:
                del state[name]
            stored.respell(lambda name: renamed.get(names.plain(name), names.plain(name)))

    def _find_hooks(self) -> None:
        """Record the module's storages and load hooks, and whether it needs `load_state_dict`."""
        self._must_load = _is_custom(type(self.target).load_state_dict)
        for name, module in self.target.named_modules(remove_duplicate=False):
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    self._own_storages.add(storage_address(tensor))
            if hooks := _pre_hooks(module):
                prefix = unwrapped_name(f"{name}." if name else "")
                self._hooked[prefix] = module
                if any(map(_is_custom, hooks)):
                    self._custom[prefix] = module
            post_hooks = module._load_state_dict_post_hooks.values()
            self._must_load |= bool(self._custom) or any(map(_is_custom, post_hooks))

    def _check_loadable(self) -> None:
        """Raise if `load_state_dict` would ignore some copies, as a dry run of it shows."""
        with _NoCopiesInto(self._own_storages):
            _, ignored = self._load_state_dict(self.state)
        if copies := sorted(name for name in self._copies if unwrapped_name(name) in ignored):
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
        single: dict[str, Path],
    ) -> None:
        """Adapt `state` to the stored names and shapes that the load hooks may accept."""
        hooked = [n for n, each in state.items() if isinstance(each, torch.Tensor)]
        hooked = [n for n in hooked if _under(n, self._hooked) is not None]
        absent = [name for name in hooked if not sources[name]]
        offered = self._left_over(stored, hooked, {at for each in sources.values() for at in each})
        for name in single.keys() & hooked:
            own, outline = state[name], stored.outline(single[name])
            if nn.parameter.is_lazy(own) or (outline is not None and outline.shape != own.shape):
                offered[name] = single[name]
        if offered or absent or self._custom:  # hooks depend on the module versions that were saved
            found = stored.find((METADATA,))
            state._metadata = None if found is None else self._versions(await stored.value(found))

        theirs = {n for n in (*absent, *offered) if _under(n, self._custom) is not None}
        self.maybe_missing = {(name,) for name in absent if name in theirs}
        self._offered = {unwrapped_name(n): at for n, at in offered.items() if n in theirs}
        accepted = theirs - set(absent)
        if len(theirs) < len(absent) + len(offered):
            trial = {n: v for n, v in state.items() if not str(n).endswith(_EXTRA_STATE)}
            for name in absent:
                trial.pop(name, None)
            for name in offered.keys() - theirs:
                outline = stored.outline(offered[name])
                trial[name] = await stored.value(offered[name]) if outline is None else outline
            refused = self._refused_by_torch(trial, state._metadata or {})
            if refused is not None:
                accepted |= {
                    n for n in {*absent, *offered} - theirs if unwrapped_name(n) not in refused
                }
        for name in accepted:
            if name in offered:
                state[name] = Take(offered[name])
            else:
                del state[name]
            self._must_load = True

    def _versions(self, stored: Any) -> Any:
        """Return a stored `_metadata` with an entry under each submodule's own name too."""
        versions = dict(stored or {})
        for name, _ in self.target.named_modules(remove_duplicate=False):
            stored_name = unwrapped_name(self._spell(f"{name}." if name else ""))[:-1]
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
            prefix, mapped = _under(name, self._hooked) or "", stored.mapped_name(name)
            if mapped and mapped.endswith(rest := unwrapped_name(name).removeprefix(prefix)):
                own_prefixes[unwrapped_name(mapped.removesuffix(rest))] = prefix
        found = {}
        for source in stored.contents.leaves(()):
            if source not in used:
                name = unwrapped_name(entry_name(source))
                if (theirs := _under(name, own_prefixes)) is not None:
                    found[own_prefixes[theirs] + name.removeprefix(theirs)] = source
        taken = {unwrapped_name(name) + "." for name in self.state}  # also inside extra state
        return {name: at for name, at in found.items() if _under(name + ".", taken) is None}

    def _refused_by_torch(self, state: dict[str, Any], versions: Any) -> set[str] | None:
        """Return the names that torch's hooks leave missing or unexpected, or None if they fail."""
        refused: list[str] = []
        errors: list[str] = []

        def load(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
            if any(map(_is_custom, _pre_hooks(module))):
                return
            version = dict(versions.get(prefix[:-1], {}))
            module._load_from_state_dict(state, prefix, version, True, refused, refused, errors)
            for name, child in module._modules.items():
                if child is not None:
                    below = f"{prefix}{name}."
                    load(child, {n: v for n, v in state.items() if n.startswith(below)}, below)

        with contextlib.suppress(Exception), _NoCopiesInto(self._own_storages | self._storages()):
            load(self.target, state, "")
            return None if errors else set(map(unwrapped_name, refused))
        return None

    # After the reads

    def _load_state_dict(self, state: Any) -> tuple[set[str], set[str]]:
        """Load, and return the missing and the unexpected names. An override may report neither."""
        load: Callable[..., Any] = self.target.load_state_dict
        try:
            inspect.signature(load).bind(state, strict=False)
        except TypeError:
            is_whole = state.keys() >= self.state.keys()
            outcome = (
                load(state) if is_whole else nn.Module.load_state_dict(self.target, state, False)
            )
        else:
            outcome = load(state, strict=False)
        missing, unexpected = (
            getattr(outcome, f"{each}_keys", ()) for each in ("missing", "unexpected")
        )
        return set(map(unwrapped_name, missing)), set(map(unwrapped_name, unexpected))

    def _with_nothing_read(self, state: Any, stale: set[str]) -> list[nn.Module]:
        """Return the submodules with custom hooks that a partial update does not touch."""
        read = {prefix for name in state.keys() - stale for prefix in _prefixes(name)}
        return [module for prefix, module in self._custom.items() if prefix not in read]

    def _back_up(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        tensors = filter(_has_memory, (*self.target.parameters(), *self.target.buffers()))
        with torch.no_grad():
            return [(each, temporary(each, None).copy_(each)) for each in tensors]

    def _storages(self) -> set[int]:
        return {storage_address(each) for each in self.state.values() if _has_memory(each)}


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
    hooks = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
    method = type(module)._load_from_state_dict
    return hooks if method is nn.Module._load_from_state_dict else [*hooks, method]


def _is_custom(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)  # a partial
    return not (getattr(hook, "__module__", None) or "").startswith("torch.")


def _prefixes(name: str) -> Iterator[str]:
    """Yield a name's prefixes, longest first: "a.b.", "a." and "" for "a.b.c"."""
    name = unwrapped_name(str(name))
    yield from (name[: at + 1] for at in reversed(range(len(name))) if name[at] == ".")
    yield ""


def _under(name: str, prefixes: Any) -> str | None:
    """Return the longest of `prefixes` that the name is below, if any."""
    return next((prefix for prefix in _prefixes(name) if prefix in prefixes), None)


def _has_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta


def _tie(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tied tensors."""
    return memory_key(tensor) if type(tensor) in PLAIN_TYPES else id(tensor)
