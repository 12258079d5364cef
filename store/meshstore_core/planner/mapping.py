"""Destination entries that are made of other stored entries, as plain regions of those."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union

from ..errors import InvalidTypeError, InvalidValueError
from ..regions import Region, Runs, Shape, run_length

Name = str | tuple[str | int, ...]
Recipe = Union[Name, "Concat", "Stack", "Slice", "Pad"]


@dataclass(frozen=True)
class Concat:
    """As `torch.cat`. With `shards=n`, the first n-th of each part, then the second, and so on.

    That is how inference engines fuse q, k and v: `Shard(dim)` over n ranks then gives each rank
    its own q, k and v, end to end.
    """

    parts: Sequence[Recipe]
    dim: int = 0
    shards: int = 1


@dataclass(frozen=True)
class Stack:
    """As `torch.stack`."""

    parts: Sequence[Recipe]
    dim: int = 0


@dataclass(frozen=True)
class Slice:
    """`source` from `start` up to `stop` along `dim`. Out of range is an error."""

    source: Recipe
    dim: int
    start: int
    stop: int


@dataclass(frozen=True)
class Pad:
    """`source`, then zeros, up to `size` along `dim`. Engines pad a vocabulary in this way."""

    source: Recipe
    dim: int
    size: int


class Cut(NamedTuple):
    """Narrows a destination's local tensor. With no length, selects and drops the dim."""

    dim: int
    start: int
    length: int | None


class Ingredient(NamedTuple):
    """A region of a stored entry, and the cuts that give its place in the destination."""

    name: Name | None  # None for zeros
    region: Region
    cuts: tuple[Cut, ...]


class Resolved(NamedTuple):
    shape: Shape
    ingredients: Callable[[Region, tuple[Cut, ...]], Iterator[Ingredient]]


def resolve(recipe: object, shape_of: Callable[[Name], Shape]) -> Resolved:
    """Check a recipe against the stored shapes."""
    if isinstance(recipe, str | tuple):
        name: Name = recipe
        return Resolved(shape_of(name), lambda *where: iter([Ingredient(name, *where)]))
    if isinstance(recipe, Slice):
        source = resolve(recipe.source, shape_of)
        return _slice(source, _dim(recipe.dim, len(source.shape)), recipe.start, recipe.stop)
    if isinstance(recipe, Pad):
        source = resolve(recipe.source, shape_of)
        return _pad(source, _dim(recipe.dim, len(source.shape)), recipe.size)
    if not isinstance(recipe, Concat | Stack):
        raise InvalidTypeError(
            f"a mapping gives a name, Concat, Stack, Slice or Pad, not {recipe!r}"
        )
    if not isinstance(recipe.parts, list | tuple) or not recipe.parts:
        raise InvalidTypeError(f"{type(recipe).__name__} takes a list of parts: {recipe.parts!r}")
    parts = [resolve(part, shape_of) for part in recipe.parts]
    if isinstance(recipe, Stack):
        return _stack(parts, _dim(recipe.dim, len(parts[0].shape) + 1))
    dim = _dim(recipe.dim, len(parts[0].shape))
    if len({(len(p.shape), _without(p.shape, dim)) for p in parts}) > 1:
        raise InvalidValueError(f"cannot concatenate {[p.shape for p in parts]} along dim {dim}")
    return _concat(parts if recipe.shards == 1 else _interleave(parts, dim, recipe.shards), dim)


def stored_names(recipe: object) -> list[Name]:
    """The stored names in a recipe. `resolve` says what is wrong with a malformed one."""
    if isinstance(recipe, Slice | Pad):
        return stored_names(recipe.source)
    if isinstance(recipe, Concat | Stack) and isinstance(recipe.parts, list | tuple):
        return [name for part in recipe.parts for name in stored_names(part)]
    return [recipe] if isinstance(recipe, str | tuple) else []


def _pad(source: Resolved, dim: int, size: int) -> Resolved:
    if type(size) is not int or size < source.shape[dim]:
        raise InvalidValueError(f"cannot pad dim {dim} of shape {source.shape} to {size!r}")
    shape = (*source.shape[:dim], size - source.shape[dim], *source.shape[dim + 1 :])
    zeros = Resolved(shape, lambda *where: iter([Ingredient(None, *where)]))
    return _concat([source, zeros], dim)


def _slice(source: Resolved, dim: int, start: int, stop: int) -> Resolved:
    if not (type(start) is type(stop) is int and 0 <= start <= stop <= source.shape[dim]):
        raise InvalidValueError(f"{start!r}:{stop!r} is outside dim {dim} of shape {source.shape}")

    def ingredients(region: Region, cuts: tuple[Cut, ...]) -> Iterator[Ingredient]:
        shifted = tuple((first + start, last + start) for first, last in region[dim])
        return source.ingredients((*region[:dim], shifted, *region[dim + 1 :]), cuts)

    shape = (*source.shape[:dim], stop - start, *source.shape[dim + 1 :])
    return Resolved(shape, ingredients)


def _interleave(parts: list[Resolved], dim: int, shards: int) -> list[Resolved]:
    sizes = [part.shape[dim] for part in parts]
    if type(shards) is not int or shards < 1 or any(size % shards for size in sizes):
        raise InvalidValueError(
            f"shards={shards!r} must divide each of the sizes {sizes}; for other splits, "
            "Concat the Slices yourself"
        )
    return [
        _slice(part, dim, shard * size // shards, (shard + 1) * size // shards)
        for shard in range(shards)
        for part, size in zip(parts, sizes, strict=True)
    ]


def _concat(parts: list[Resolved], dim: int) -> Resolved:
    def ingredients(region: Region, cuts: tuple[Cut, ...]) -> Iterator[Ingredient]:
        offset = local = 0
        for part in parts:
            if runs := _clip(region[dim], offset, offset + part.shape[dim]):
                cut = Cut(dim, local, run_length(runs))
                yield from part.ingredients((*region[:dim], runs, *region[dim + 1 :]), (*cuts, cut))
                local += run_length(runs)
            offset += part.shape[dim]

    first = parts[0].shape
    shape = (*first[:dim], sum(part.shape[dim] for part in parts), *first[dim + 1 :])
    return Resolved(shape, ingredients)


def _stack(parts: list[Resolved], dim: int) -> Resolved:
    first = parts[0].shape
    if any(part.shape != first for part in parts):
        raise InvalidValueError(f"cannot stack shapes {sorted({part.shape for part in parts})}")

    def ingredients(region: Region, cuts: tuple[Cut, ...]) -> Iterator[Ingredient]:
        wanted = (index for run in region[dim] for index in range(*run))
        for local, index in enumerate(wanted):
            rest = (*region[:dim], *region[dim + 1 :])
            yield from parts[index].ingredients(rest, (*cuts, Cut(dim, local, None)))

    shape = (*first[:dim], len(parts), *first[dim:])
    return Resolved(shape, ingredients)


def _clip(runs: Runs, start: int, stop: int) -> Runs:
    """The runs within `[start, stop)`, counted from `start`."""
    clipped = ((max(first, start) - start, min(last, stop) - start) for first, last in runs)
    return tuple(run for run in clipped if run[0] < run[1])


def _without(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def _dim(dim: object, dims: int) -> int:
    if type(dim) is not int or not -dims <= dim < dims:
        raise InvalidValueError(f"dim={dim!r} is out of range for {dims} dims")
    return dim % dims
