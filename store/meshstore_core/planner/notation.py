"""Reads and writes layouts as text, such as "2x4:R,S1"."""

import re

from ..errors import InvalidValueError
from ..regions import Layout, Shape
from .placements import Placement, Split, placed_layout
from .slices import checked_shape

_MESH_TEXT = re.compile(r"\d{1,18}(x\d{1,18})*")
_SHARD_TEXT = re.compile(r"s(-?\d{1,18})(?:/(\d{1,18}))?")
_PARTIAL_TEXT = re.compile(r"p(?:\((\w+)\))?")


def parse_layout(shape: Shape, text: str) -> Layout:
    """Read "MESH:PLACEMENTS", such as "8:S0" or "2x4:R,S1". Case and spaces do not matter.

    A placement is R (Replicate), S1 (Shard(1)), S0/2 (_StridedShard(0, split_factor=2)),
    P (Partial sum) or P(max).
    """
    mesh, colon, placements = "".join(text.lower().split()).partition(":")
    if not (colon and _MESH_TEXT.fullmatch(mesh)):
        raise InvalidValueError(
            f"cannot read {text!r}; write the mesh's shape, a colon and a placement for each "
            "of its dims, as in '8:S0' or '2x4:R,S1'"
        )
    mesh_shape = checked_shape([int(size) for size in mesh.split("x")], "the mesh's shape", least=1)
    return placed_layout(shape, mesh_shape, [_parse(word) for word in placements.split(",")])


def _parse(word: str) -> Placement:
    if word == "r":
        return None
    if shard := _SHARD_TEXT.fullmatch(word):
        return Split(int(shard[1]), int(shard[2] or 1))
    if partial := _PARTIAL_TEXT.fullmatch(word):
        return partial[1] or "sum"
    raise InvalidValueError(
        f"cannot read the placement {word!r}; write R, S0 (shard dim 0), S0/2 (strided, with "
        "split factor 2), P or P(max)"
    )


def layout_text(layout: Layout) -> str:
    """Write a layout as `parse_layout` reads it, or as "whole" or "slices" if it has no mesh."""
    if layout.box is not None:
        return "slices"
    if not layout.mesh_shape:
        return "whole"
    words = ["R"] * len(layout.mesh_shape)
    for dim, op in layout.partial:
        words[dim] = "P" if op == "sum" else f"P({op})"
    for index, (dim, tensor_dim, factor) in enumerate(layout.steps):
        # Follow torch: if a later mesh dim cuts first, that shows as a split factor on this one.
        for earlier in layout.steps[:index]:
            if earlier.tensor_dim == tensor_dim and earlier.mesh_dim > dim:
                factor *= layout.mesh_shape[earlier.mesh_dim]
        words[dim] = f"S{tensor_dim}" if factor == 1 else f"S{tensor_dim}/{factor}"
    return f"{'x'.join(map(str, layout.mesh_shape))}:{','.join(words)}"
