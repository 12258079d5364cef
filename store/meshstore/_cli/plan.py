"""`meshstore plan`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from meshstore_core.planner.notation import parse_layout
from meshstore_core.planner.reshard import holdings, plan_reshard
from meshstore_core.planner.slices import checked_shape
from meshstore_core.regions import numel

from .._checkpoint.dtypes import ITEMSIZES
from .._checkpoint.files import disk_errors
from . import picture
from .output import Json, checking_flags, console, print_json, say, size

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}


def plan(
    shape: Annotated[str, typer.Option(help='The tensor\'s, as "4096,1024".')],
    source: Annotated[str, typer.Option("--from", help='Mesh and placements, as "8:S0".')],
    target: Annotated[str, typer.Option("--to", help='As "2x4:R,S1"; also P and S0/2.')],
    dtype: Annotated[str, typer.Option(help="To count bytes by.")] = "bfloat16",
    svg: Annotated[Path | None, typer.Option(help="Also write the picture to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Show who reads what from whom in a resharding. Needs no store."""
    dtype = dtype.lower().removeprefix("torch.")
    dtype = _SHORT_DTYPES.get(dtype, dtype)
    if dtype not in ITEMSIZES:
        raise typer.BadParameter(f"name one such as float16, not {dtype!r}", param_hint="--dtype")
    with checking_flags():
        sizes = checked_shape(_parse_shape(shape), "--shape")
        layout = parse_layout(sizes, source)
        sources, targets = holdings(layout), holdings(parse_layout(sizes, target), as_target=True)
    found = plan_reshard(sizes, sources, targets)
    itemsize = ITEMSIZES[dtype]
    copied, remote = found.numel * itemsize, found.remote_numel * itemsize
    # Each target needs each of its elements once, and of a Partial source once for each term.
    minimum = sum(numel(each.region) for each in targets) * layout.terms * itemsize
    drawn = picture.draw(found, sources, f"from {source}", f"to {target}")
    if svg is not None:
        with disk_errors("write", svg):
            svg.expanduser().write_text(picture.as_svg(drawn), encoding="utf-8")
    if as_json:
        totals = {"copied_bytes": copied, "minimum_bytes": minimum, "remote_bytes": remote}
        return print_json(msgspec.to_builtins(found) | totals)
    screen = console()
    screen.print(str(found), soft_wrap=True)
    screen.print()
    screen.print(picture.as_text(drawn, min(screen.width, 80)))
    say(f"Copies {size(copied)} of {dtype}; the minimum is {size(minimum)}.")
    say(f"Of that, {size(remote)} moves between ranks.")


def _parse_shape(text: str) -> list[int]:
    words = text.lower().strip("()[] ").replace("x", " ").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise typer.BadParameter(
            'write sizes with commas between, as "4096,1024"', param_hint="--shape"
        )
    return [int(word) for word in words]
