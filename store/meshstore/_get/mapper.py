"""Applies a get's `mapping=` to one version."""

from collections.abc import Callable, Mapping
from typing import Any

from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.planner.mapping import Concat, Name, Recipe, Slice, Stack, resolve
from meshstore_core.regions import Shape
from meshstore_core.schema import Path, entry_name, label

from .._dtensor.tensors import Local
from .entries import find_entry, paths_named
from .filling import Filling, check_tensor
from .snapshot import Held, Read

NameMapping = Mapping[Any, Recipe] | Callable[[str], Recipe | None]


class Mapper:
    def __init__(self, key: str, mapping: NameMapping) -> None:
        if not isinstance(mapping, Mapping) and not callable(mapping):
            raise InvalidTypeError(
                f"{label(key)}: mapping must be a dict or a function, got {mapping!r:.80}"
            )
        self._key = key
        self._mapping = mapping

    def check_names(self, destination: list[Path]) -> None:
        if isinstance(self._mapping, Mapping):
            known = {*destination, *map(entry_name, destination)}
            if unknown := [name for name in self._mapping if name not in known]:
                raise InvalidValueError(
                    f"{label(self._key)}: the destination has no {unknown[:8]}. A mapping goes "
                    "from the destination's names to the stored ones."
                )

    def recipe(self, path: Path) -> Recipe | None:
        if isinstance(self._mapping, Mapping):
            return self._mapping.get(path, self._mapping.get(entry_name(path)))
        return self._mapping(entry_name(path))

    def stored_names(self, path: Path) -> list[str]:
        names = _names(self.recipe(path)) or [path]
        return [name if isinstance(name, str) else entry_name(name) for name in names]

    def renamed(self, held: Held, path: Path, recipe: Recipe) -> Path | None:
        if not isinstance(recipe, str | tuple):
            raise InvalidTypeError(
                f"{label(self._key, path)} is no tensor in the destination, so its mapping must "
                f"be a name, not {recipe!r:.80}"
            )
        return self._path(held, recipe) if paths_named(held, recipe) else None

    def fill(
        self, held: Held, path: Path, recipe: Recipe, shares: list[Local], filling: Filling
    ) -> list[Path]:
        """Plan the reads of one destination. Returns its sources: none if the store has none."""
        names = _names(recipe)
        if names and not any(paths_named(held, name) for name in names):
            return []
        dtype = shares[0].tensor.dtype
        paths = {name: self._path(held, name) for name in names}
        entries = {name: check_tensor(held, paths[name], None, dtype) for name in names}

        def shape_of(name: Name) -> Shape:
            return entries[name].alike.group.layout.shape

        try:
            resolved = resolve(recipe, shape_of)
        except StoreError as error:
            raise type(error)(f"{label(self._key, path)}: {error}") from None
        if resolved.shape != shares[0].layout.shape:
            raise InvalidValueError(
                f"{label(self._key, path)}: its mapping makes shape {resolved.shape}, but the "
                f"destination's global shape is {shares[0].layout.shape}"
            )
        for local in shares:
            if (region := filling.region_of(local)) is not None:
                reads = []
                for name, wanted, cuts in resolved.ingredients(region, ()):
                    view = local.tensor.detach()
                    for dim, start, size in cuts:
                        view = view.narrow(dim, start, size) if size else view.select(dim, start)
                    reads.append(Read(held, entries[name], wanted, view))
                filling.add(local.tensor, reads)
        return list(paths.values())

    def _path(self, held: Held, name: Name) -> Path:
        return find_entry([(held, name)], self._key)[1]


def _names(recipe: object) -> list[Name]:
    """The stored names in a recipe. `resolve` says what is wrong with a malformed one."""
    if isinstance(recipe, Slice):
        return _names(recipe.source)
    if isinstance(recipe, Concat | Stack) and isinstance(recipe.parts, list | tuple):
        return [name for part in recipe.parts for name in _names(part)]
    return [recipe] if isinstance(recipe, str | tuple) else []
