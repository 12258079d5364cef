"""`meshstore plan`: shows a resharding as a table and a picture."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from meshstore._tensors.checkpoint_files.files import disk_errors
from meshstore._tensors.checkpoint_files.model import ITEMSIZES
from meshstore_core.planner.notation import parse_layout
from meshstore_core.planner.reshard import holdings, plan_reshard
from meshstore_core.planner.slices import checked_shape
from meshstore_core.regions import numel

from . import picture
from .output import Json, checking_flags, console, print_json, print_line, size

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}


def plan(
    shape: Annotated[str, typer.Option(help='The shape of the tensor, such as "4096,1024".')],
    source: Annotated[
        str, typer.Option("--from", help='The layout of the writers, such as "8:S0".')
    ],
    target: Annotated[
        str, typer.Option("--to", help='The layout of the readers, such as "2x4:R,S1".')
    ],
    dtype: Annotated[
        str, typer.Option(help="The tensor's dtype, which is used to count bytes.")
    ] = "bfloat16",
    svg: Annotated[
        Path | None, typer.Option(help="Also write the picture to this SVG file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show which rank reads what from which in a resharding.

    It needs no store. A layout is a mesh's shape, a colon, and one placement for each dim of the
    mesh. A placement is R for Replicate(), S1 for Shard(1), S0/2 for a strided shard of dim 0 with
    split factor 2, or P for Partial().

    Example: meshstore plan --shape 4096,1024 --from 8:S0 --to 2x4:R,S1
    """
    dtype = dtype.lower().removeprefix("torch.")
    dtype = _SHORT_DTYPES.get(dtype, dtype)
    if dtype not in ITEMSIZES:
        raise typer.BadParameter(
            f"{dtype!r} is not a known dtype; name one such as float16", param_hint="--dtype"
        )
    with checking_flags():
        sizes = checked_shape(_parse_shape(shape), "--shape")
        layout = parse_layout(sizes, source)
        sources, targets = holdings(layout), holdings(parse_layout(sizes, target), as_target=True)
    planned = plan_reshard(sizes, sources, targets)
    itemsize = ITEMSIZES[dtype]
    copied, remote = planned.numel * itemsize, planned.remote_numel * itemsize
    # Each target needs each of its elements once, and of a Partial source once for each term.
    minimum = sum(numel(target.region) for target in targets) * layout.terms * itemsize
    drawn = picture.draw(planned, sources, f"from {source}", f"to {target}")
    if svg is not None:
        with disk_errors("write", svg):
            svg.expanduser().write_text(picture.as_svg(drawn), encoding="utf-8")
    if as_json:
        totals = {"copied_bytes": copied, "minimum_bytes": minimum, "remote_bytes": remote}
        return print_json(msgspec.to_builtins(planned) | totals)
    screen = console()
    screen.print(str(planned), soft_wrap=True)
    screen.print()
    screen.print(picture.as_text(drawn, min(screen.width, 80)))
    print_line(f"Copies {size(copied)} of {dtype}; the minimum is {size(minimum)}.")
    print_line(f"Of that, {size(remote)} moves between ranks.")


def _parse_shape(text: str) -> list[int]:
    words = text.lower().strip("()[] ").replace("x", " ").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise typer.BadParameter(
            'write the sizes with commas between them, such as "4096,1024"', param_hint="--shape"
        )
    return [int(word) for word in words]
