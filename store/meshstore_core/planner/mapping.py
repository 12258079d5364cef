"""The recipes of `mapping=`, which build a destination's entry from other stored entries.

A recipe is never computed as a tensor. `resolve` turns it into a function that takes the region
that one rank needs, and lists the stored regions that fill it. So each rank reads only its own
bytes, straight into place.

For example, let `q` have 4 rows and `k` have 2. A rank that holds rows 3:6 of `Concat(["q", "k"])`
gets two ingredients: rows 3:4 of `q` for its local row 0, and rows 0:2 of `k` for its local rows
1:3.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union

from ..errors import InvalidTypeError, InvalidValueError
from ..regions import Region, Runs, Shape, run_length

Name = str | tuple[str | int, ...]
Recipe = Union[Name, "Concat", "Stack", "Slice", "Pad"]


@dataclass(frozen=True)
class Concat:
    """In a `mapping`, makes an entry by joining stored tensors, as `torch.cat` does.

    Each rank reads only its own shard of the result, straight into the destination.

    Attributes:
        parts: A list of what to join. Each is a stored name, a path as a tuple, or another
            `Concat`, `Stack`, `Slice` or `Pad`.
        dim: The dim to join along.
        shards: With `shards=n`, the result has the first n-th of every part, then the second, and
            so on. That is how inference engines fuse q, k and v: `Shard(dim)` over n ranks then
            gives each rank its own q, k and v, end to end. It must divide the size of every part.

    Example:
        >>> q, k = torch.tensor([1, 2]), torch.tensor([3, 4])
        >>> _ = await ts.put_state_dict({"q": q, "k": k}, "policy")
        >>> engine = {"qk": torch.zeros(4, dtype=torch.int64)}
        >>> await ts.get_state_dict("policy", engine, mapping={"qk": ts.Concat(["q", "k"])})
        {'qk': tensor([1, 2, 3, 4])}
        >>> fused_for_two_ranks = {"qk": ts.Concat(["q", "k"], shards=2)}
        >>> await ts.get_state_dict("policy", engine, mapping=fused_for_two_ranks)
        {'qk': tensor([1, 3, 2, 4])}
    """

    parts: Sequence[Recipe]
    dim: int = 0
    shards: int = 1


@dataclass(frozen=True)
class Stack:
    """In a `mapping`, makes an entry by stacking stored tensors, as `torch.stack` does.

    Use it where the reader keeps all its experts in one tensor.

    Attributes:
        parts: A list of what to stack, all of one shape. Each is a stored name, a path as a tuple,
            or another `Concat`, `Stack`, `Slice` or `Pad`.
        dim: Where to insert the new dim.

    Example:
        >>> _ = await ts.put_state_dict({"e0": torch.zeros(2), "e1": torch.ones(2)}, "policy")
        >>> engine = {"experts": torch.empty(2, 2)}
        >>> mapping = {"experts": ts.Stack(["e0", "e1"])}
        >>> _ = await ts.get_state_dict("policy", engine, mapping=mapping)
        >>> engine["experts"]
        tensor([[0., 0.],
                [1., 1.]])
    """

    parts: Sequence[Recipe]
    dim: int = 0


@dataclass(frozen=True)
class Slice:
    """In a `mapping`, makes an entry from a range of a stored tensor.

    Use it to split a fused weight. Unlike a Python slice, a range that is negative or goes past the
    end makes the get fail.

    Attributes:
        source: A stored name, a path as a tuple, or another `Concat`, `Stack`, `Slice` or `Pad`.
        dim: The dim to cut along.
        start: The first index.
        stop: The index after the last.

    Example:
        >>> _ = await ts.put_state_dict({"qk": torch.arange(4.0)}, "policy")
        >>> model = {"q": torch.empty(2), "k": torch.empty(2)}
        >>> mapping = {"q": ts.Slice("qk", 0, 0, 2), "k": ts.Slice("qk", 0, 2, 4)}
        >>> await ts.get_state_dict("policy", model, mapping=mapping)
        {'q': tensor([0., 1.]), 'k': tensor([2., 3.])}
    """

    source: Recipe
    dim: int
    start: int
    stop: int


@dataclass(frozen=True)
class Pad:
    """In a `mapping`, makes an entry from a stored tensor followed by zeros.

    Inference engines pad a vocabulary in this way.

    Attributes:
        source: A stored name, a path as a tuple, or another `Concat`, `Stack`, `Slice` or `Pad`.
        dim: The dim to pad.
        size: The size of that dim after padding. It must be at least the source's.

    Example:
        >>> _ = await ts.put_state_dict({"bias": torch.ones(3)}, "policy")
        >>> engine = {"bias": torch.empty(4)}
        >>> await ts.get_state_dict("policy", engine, mapping={"bias": ts.Pad("bias", 0, 4)})
        {'bias': tensor([1., 1., 1., 0.])}
    """

    source: Recipe
    dim: int
    size: int


class Cut(NamedTuple):
    """A `narrow` of the destination's local tensor or, if `length` is None, a `select`."""

    dim: int
    start: int
    length: int | None


class Ingredient(NamedTuple):
    """A region of a stored entry, and the cuts that give its place in the destination."""

    name: Name | None  # None for zeros
    region: Region
    cuts: tuple[Cut, ...]


class Resolved(NamedTuple):
    """A checked recipe: its shape, and a function that lists the ingredients of a region of it."""

    shape: Shape
    ingredients: Callable[[Region, tuple[Cut, ...]], Iterator[Ingredient]]


def resolve(recipe: object, shape_of: Callable[[Name], Shape]) -> Resolved:
    """Check a recipe against the stored shapes, and work out how to read it."""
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
            f"a mapping must give a stored name, or a Concat, Stack, Slice or Pad; got {recipe!r}"
        )
    if not isinstance(recipe.parts, list | tuple) or not recipe.parts:
        raise InvalidTypeError(
            f"{type(recipe).__name__} takes a non-empty list of parts, got {recipe.parts!r}"
        )
    parts = [resolve(part, shape_of) for part in recipe.parts]
    if isinstance(recipe, Stack):
        return _stack(parts, _dim(recipe.dim, len(parts[0].shape) + 1))
    dim = _dim(recipe.dim, len(parts[0].shape))
    if len({(len(p.shape), _without(p.shape, dim)) for p in parts}) > 1:
        raise InvalidValueError(
            f"cannot concatenate shapes {[p.shape for p in parts]} along dim {dim}; they must "
            "agree in every other dim"
        )
    return _concat(parts if recipe.shards == 1 else _interleave(parts, dim, recipe.shards), dim)


def stored_names(recipe: object) -> list[Name]:
    """The stored names that a recipe uses. It skips malformed parts, which `resolve` reports."""
    if isinstance(recipe, Slice | Pad):
        return stored_names(recipe.source)
    if isinstance(recipe, Concat | Stack) and isinstance(recipe.parts, list | tuple):
        return [name for part in recipe.parts for name in stored_names(part)]
    return [recipe] if isinstance(recipe, str | tuple) else []


def _pad(source: Resolved, dim: int, size: int) -> Resolved:
    if type(size) is not int or size < source.shape[dim]:
        raise InvalidValueError(
            f"cannot pad dim {dim} of shape {source.shape} to {size!r}; the size must be an int "
            f"of at least {source.shape[dim]}"
        )
    shape = (*source.shape[:dim], size - source.shape[dim], *source.shape[dim + 1 :])
    zeros = Resolved(shape, lambda *where: iter([Ingredient(None, *where)]))
    return _concat([source, zeros], dim)


def _slice(source: Resolved, dim: int, start: int, stop: int) -> Resolved:
    if not (type(start) is type(stop) is int and 0 <= start <= stop <= source.shape[dim]):
        raise InvalidValueError(
            f"the Slice {start!r}:{stop!r} is outside dim {dim} of shape {source.shape}; it needs "
            f"ints with 0 <= start <= stop <= {source.shape[dim]}"
        )

    def ingredients(region: Region, cuts: tuple[Cut, ...]) -> Iterator[Ingredient]:
        shifted = tuple((first + start, last + start) for first, last in region[dim])
        return source.ingredients((*region[:dim], shifted, *region[dim + 1 :]), cuts)

    shape = (*source.shape[:dim], stop - start, *source.shape[dim + 1 :])
    return Resolved(shape, ingredients)


def _interleave(parts: list[Resolved], dim: int, shards: int) -> list[Resolved]:
    """Cut each part into `shards` slices, and order them shard by shard."""
    sizes = [part.shape[dim] for part in parts]
    if type(shards) is not int or shards < 1 or any(size % shards for size in sizes):
        raise InvalidValueError(
            f"shards={shards!r} must divide the size of each part, but those are {sizes}; for an "
            "uneven split, list a Slice for each piece in the Concat"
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
        shapes = sorted({part.shape for part in parts})
        raise InvalidValueError(f"cannot stack shapes {shapes}; all parts must have the same shape")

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
        raise InvalidValueError(f"dim={dim!r} is out of range for a tensor of {dims} dims")
    return dim % dims
