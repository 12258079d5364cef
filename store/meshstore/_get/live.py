"""Live objects as destinations: modules, optimizers, and anything else that is `Stateful`.

The aim is the state that the object's own `load_state_dict` would reach from the stored value,
without a second copy of its tensors. So each object first makes a destination that has the stored
structure, out of its own tensors where those fit. That is filled like any state dict, and then
given to `load_state_dict`.
"""

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshstore_core.errors import InvalidValueError
from meshstore_core.planner.mapping import stored_names
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name, unwrapped_name

from .._dtensor.tensors import PLAIN_TYPES, is_dtensor, storage_address
from .._transports.staging import Streams
from .._values.dtypes import can_cast, stored_dtype
from .._values.tree import holds_tensor, module_state
from .aliases import has_repeats, memory_key
from .filling import Filling
from .names import NameMapping, paths_named, recipe_for
from .snapshot import Held, Snapshot


class Take(NamedTuple):
    """A placeholder for a certain stored entry, whatever its own name and the mapping say."""

    source: Path


class Stored:
    """What a version holds for the live object at one path of the destination."""

    def __init__(
        self, snapshot: Snapshot, held: Held, root: Path, at: Path, mapping: NameMapping | None
    ) -> None:
        self._snapshot, self._held, self._mapping, self._at = snapshot, held, mapping, at
        self._root = root
        self.contents = held.contents

    @property
    def is_one_value(self) -> bool:
        """Whether that is a pickle or a single tensor, and so has no entries to match."""
        source = self.find(())
        return source is not None and self.kind(source) >= Kind.OBJECT

    def find(self, path: Path) -> Path | None:
        """The stored entry of this name, below the object."""
        if (source := self._root + self._at + path) in self.contents.entries:
            return source
        found = paths_named(self._held, entry_name(source))
        return found[0] if len(found) == 1 else None

    def mapped(self, path: Path) -> list[Path] | None:
        """The stored entries that the mapping makes this one of, if it says anything of it."""
        if (recipe := recipe_for(self._mapping, self._at + path)) is None:
            return None
        return [at for name in stored_names(recipe) for at in paths_named(self._held, name)]

    def kind(self, source: Path) -> int:
        return self.contents.entries[source].alike.kind

    def children(self, source: Path) -> list[Path]:
        return [at for at in self.contents.children.get(source, ()) if at[-1] != METADATA]

    def outline(self, source: Path) -> torch.Tensor | None:
        """A stored tensor's shape and dtype, as a meta tensor."""
        if (alike := self.contents.entries[source].alike).kind < 0:
            return None
        return torch.empty(alike.group.layout.shape, dtype=stored_dtype(alike.group), device="meta")

    async def value(self, source: Path) -> Any:
        """Read a small entry now."""
        filling = Filling(self._snapshot, Streams(()))
        result, has_written = filling.new_value(self._held, source), self._snapshot.has_written
        filling.settle()
        await filling.run()
        self._snapshot.has_written = has_written
        return result()

    def shaped(self, source: Path, own: Any) -> Any:
        """A destination with the structure at `source`, and with `own`'s tensors where they fit."""
        kind = self.kind(source)
        if isinstance(own, torch.Tensor):
            return own if _fits(own, self.outline(source)) else Take(source)
        if not holds_tensor(own):
            return own
        if kind in (Kind.LIST, Kind.TUPLE) and isinstance(own, list | tuple):
            pairs = zip(
                self.children(source), [*own, *[None] * len(self.children(source))], strict=False
            )
            items = [self.shaped(*pair) for pair in pairs]
            return items if kind == Kind.LIST else tuple(items)
        if kind not in (Kind.DICT, Kind.ORDERED_DICT) or not isinstance(own, Mapping):
            return Take(source)
        names = {unwrapped_name(str(name)): name for name in own}
        has_int_keys = all(type(name) is int for name in own)
        state: Any = OrderedDict() if isinstance(own, OrderedDict) else {}
        for child in self.children(source):
            name = child[-1] if child[-1] in own else names.get(unwrapped_name(str(child[-1])))
            if name is not None:
                state[name] = self.shaped(child, own[name])
            else:
                is_int = has_int_keys and str(child[-1]).isdecimal()
                state[int(child[-1]) if is_int else child[-1]] = Take(child)
        for name, value in own.items():
            # A named tensor that is not stored is a mismatch. Numbered ones come and go.
            is_kept = type(value) is dict and not value
            if name not in state and (is_kept or (holds_tensor(value) and not has_int_keys)):
                state[name] = value
        if hasattr(own, "_metadata"):
            state._metadata = own._metadata
        return state


def _fits(own: torch.Tensor, stored: torch.Tensor | None) -> bool:
    """Whether to fill it in place. A sharded one is kept in any case, to be refused by name."""
    if type(own) not in PLAIN_TYPES:
        return True
    if stored is None or own.is_meta or own.layout is not torch.strided or has_repeats(own):
        return False
    is_castable = own.dtype is stored.dtype or can_cast(stored.dtype, own.dtype)
    return own.shape == stored.shape and is_castable


class Live:
    """Any object with `state_dict` and `load_state_dict`."""

    is_matched_by_name = False  # or else, with no tensors, it takes whatever is stored

    def __init__(self, what: str, target: Any) -> None:
        self.what = what
        self.target = target
        self.state: Any = self._state_dict()

    async def destination(self, stored: Stored) -> Any:
        source = stored.find(())
        return self.state if source is None else stored.shaped(source, self.state)

    def load(self, state: Any, unread: list[Path]) -> None:
        self.target.load_state_dict(state)

    def _state_dict(self) -> Any:
        return self.target.state_dict()


def live_object(what: str, target: Any) -> Live:
    if isinstance(target, nn.Module):
        return _Module(what, target)
    return (_Optimizer if isinstance(target, torch.optim.Optimizer) else Live)(what, target)


class _Optimizer(Live):
    """A new optimizer has no state, so the stored state is laid out as its parameters are."""

    async def destination(self, stored: Stored) -> Any:
        root, listed = stored.find(()), stored.find(("param_groups",))
        if root is None or listed is None:
            return await super().destination(stored)
        groups, own_groups = await stored.value(listed), self.target.param_groups
        sizes = [[len(group["params"]) for group in each] for each in (groups, own_groups)]
        if sizes[0] != sizes[1]:
            raise InvalidValueError(
                f"{self.what}: the stored optimizer has groups of {sizes[0]} parameters, but this "
                f"one has {sizes[1]}; build it over the same parameters"
            )
        parameters = {
            str(name): (name, parameter)
            for group, own in zip(groups, own_groups, strict=True)
            for name, parameter in zip(group["params"], own["params"], strict=True)
        }
        destination: dict[Any, Any] = {at[-1]: Take(at) for at in stored.children(root)}
        destination["state"] = states = {}
        for source in stored.children((*root, "state")):
            name, parameter = parameters.get(str(source[-1]), (source[-1], None))
            own = {} if parameter is None else self._state_of(parameter, stored, source)
            states[name] = stored.shaped(source, own) if own else Take(source)
        return destination

    def _state_of(self, parameter: torch.Tensor, stored: Stored, source: Path) -> dict[str, Any]:
        """Tensors to fill in place, for the state that is stored at `source`."""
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
        """Only a step shows how an optimizer lays out its state. A copy of it takes one."""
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


class _NoCopiesInto(TorchFunctionMode):
    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and storage_address(args[0]) in self._storages:
            return args[0]
        return func(*args, **kwargs or {})


class _Module(Live):
    """Its tensors are filled in place. `load_state_dict` follows only where it has more to do:
    for what a hook hands out as a copy, for extra state, and for load hooks."""

    is_matched_by_name = True

    def __init__(self, what: str, target: nn.Module) -> None:
        super().__init__(what, target)
        self._live: set[int] = set()  # the storages of its parameters and buffers
        self._copies: set[str] = set()  # the entries that are not in those
        self._must_load = True

    def _state_dict(self) -> Any:
        return module_state(self.target)

    async def destination(self, stored: Stored) -> Any:
        state = copy.copy(self.state)  # keeps `_metadata`
        hooked, foreign, has_post_hooks = self._survey()
        self._copies = {
            name
            for name, value in state.items()
            if not isinstance(value, torch.Tensor) or storage_address(value) not in self._live
        }
        if self._copies:
            self._check_loadable()
        self._must_load = has_post_hooks or bool(foreign)
        sources = {name: stored.find((name,)) for name in state if stored.mapped((name,)) is None}
        for name, source in sources.items():
            if source is not None and str(name).endswith("_extra_state"):
                state[name] = stored.shaped(source, state[name])
        if hooked:
            await self._let_hooks_decide(state, stored, sources, hooked, bool(foreign))
        if foreign:
            self._detach(state, foreign)
        return state

    def load(self, state: Any, unread: list[Path]) -> None:
        """A copy may be rounded, so one that was not read goes back only if a hook may need it."""
        stale = {str(path[0]) for path in unread if len(path) == 1}
        if not (self._must_load or self._copies - stale) or stale.issuperset(state):
            return
        state = copy.copy(state)
        for named in (self.target.named_parameters, self.target.named_buffers):
            for name in stale.intersection(name for name, _ in named(remove_duplicate=False)):
                del state[name]
        for name in stale.intersection(state):
            state[name] = self.state[name]
        behind_copies = set() if self._copies - stale else self._live - self._storages()
        with _NoCopiesInto(behind_copies):
            self.target.load_state_dict(state, strict=False)

    def _storages(self) -> set[int]:
        return {storage_address(each) for each in self.state.values() if _has_memory(each)}

    def _survey(self) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
        """The prefixes that load in a way of their own, those of them whose way is not torch's,
        and whether any hook that is not torch's runs after a load.

        Torch's own hooks only rename, resize and fill in defaults, so where every name and shape
        matches they have nothing to do.
        """
        hooked, foreign, has_post_hooks = [], [], False
        for name, module in self.target.named_modules(remove_duplicate=False):
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    self._live.add(storage_address(tensor))
            hooks = [getattr(h, "hook", h) for h in module._load_state_dict_pre_hooks.values()]
            for method in "_load_from_state_dict", "load_state_dict":
                if (found := getattr(type(module), method)) is not getattr(nn.Module, method):
                    hooks.append(found)
            if hooks:
                hooked.append(prefix := unwrapped_name(f"{name}." if name else ""))
                foreign += [prefix] * any(map(_is_foreign, hooks))
            if module._load_state_dict_post_hooks:
                has_post_hooks |= any(map(_is_foreign, module._load_state_dict_post_hooks.values()))
        return tuple(hooked), tuple(foreign), has_post_hooks

    async def _let_hooks_decide(
        self,
        state: Any,
        stored: Stored,
        sources: dict[str, Path | None],
        hooked: tuple[str, ...],
        has_foreign_hooks: bool,
    ) -> None:
        """Where names or shapes differ under a load hook, a dry run shows what it makes of them."""
        root = stored.find(())
        if root is None:
            return
        used = {*sources.values(), *(at for n in state for at in stored.mapped((n,)) or ())}
        offered = {
            entry_name(at[len(root) :]): at
            for at in stored.children(root)
            if at not in used and unwrapped_name(entry_name(at[len(root) :])).startswith(hooked)
        }
        absent = []
        for name, source in sources.items():
            if isinstance(own := state[name], torch.Tensor) and unwrapped_name(name).startswith(
                hooked
            ):
                outline = None if source is None else stored.outline(source)
                if source is None:
                    absent.append(name)
                elif nn.parameter.is_lazy(own) or (
                    outline is not None and outline.shape != own.shape
                ):
                    offered[name] = source
        if offered or absent or has_foreign_hooks:
            has_versions = (*root, METADATA) in stored.contents.entries
            state._metadata = await stored.value((*root, METADATA)) if has_versions else None
        if not (offered or absent):
            return
        trial = copy.copy(state)
        for name in [*absent, *(name for name in state if str(name).endswith("_extra_state"))]:
            del trial[name]
        for name, source in offered.items():
            outline = stored.outline(source)
            trial[name] = await stored.value(source) if outline is None else outline
        outcome = self._dry_run(trial) or (absent, list(offered))
        missing, unexpected = ({*map(unwrapped_name, each)} for each in outcome)
        for name in absent:
            if unwrapped_name(name) not in missing:
                del state[name]
                self._must_load = True
        for name, source in offered.items():
            if unwrapped_name(name) not in unexpected:
                state[name] = Take(source)
                self._must_load = True

    def _dry_run(self, state: Any) -> tuple[list[str], list[str]] | None:
        """The missing and the unexpected names, or None if the module refuses the state."""
        with contextlib.suppress(Exception), _NoCopiesInto(self._live | self._storages()):
            result = self.target.load_state_dict(state, strict=False)
            return result.missing_keys, result.unexpected_keys
        return None

    def _detach(self, state: Any, prefixes: tuple[str, ...]) -> None:
        """A hook may compute anything from what it is given, so it must not be the live tensors."""
        tensors = {name: each for name, each in state.items() if _has_memory(each)}
        temporaries = {}
        for name, own in tensors.items():
            if unwrapped_name(name).startswith(prefixes) and _tie(own) not in temporaries:
                device = "cpu" if type(own) in PLAIN_TYPES else None
                temporaries[_tie(own)] = torch.empty_like(own, device=device)
        for name, own in tensors.items():
            state[name] = temporaries.get(_tie(own), own)

    def _check_loadable(self) -> None:
        """A dry run of loading the module's own values back shows which of them it ignores."""
        with _NoCopiesInto(self._live):
            ignored = self.target.load_state_dict(self.state, strict=False).unexpected_keys
        if copies := [name for name in ignored if name in self._copies]:
            raise InvalidValueError(
                f"{self.what}: the module's state_dict() hands out {copies[:8]} as copies, and "
                "load_state_dict() does not take them back. Add a load hook that does, or pass "
                "its named_parameters() as a dict, with mapping=."
            )


def _is_foreign(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)  # a partial
    return not (getattr(hook, "__module__", None) or "").startswith("torch.")


def _has_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta


def _tie(tensor: torch.Tensor) -> object:
    return memory_key(tensor) if type(tensor) in PLAIN_TYPES else id(tensor)
