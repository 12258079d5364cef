"""The command line. Importing it imports neither torch nor Monarch."""

import asyncio
import json
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from . import report
from .groups import GROUPS, measure_group
from .report import print_report
from .rows import Result, WrongValuesError
from .setup import MIB, Setup


def bench(
    module: Annotated[
        str, typer.Option(metavar="NAME", help="Any installed module with TorchStore's API.")
    ] = "meshstore",
    only: Annotated[
        str, typer.Option(metavar="GROUPS", help="The groups to run, with commas between.")
    ] = ",".join(GROUPS),
    mib: Annotated[int, typer.Option(min=1, help="The large tensor's size.")] = Setup.nbytes // MIB,
    rounds: Annotated[
        int,
        typer.Option(min=1, help="Samples for each row. Quick rows take more, slow ones fewer."),
    ] = Setup.rounds,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every sample.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a plot: a .png or an .svg.")] = None,
) -> None:
    """Time a store against references from the same run. Checks what it returns."""
    groups = [name.strip() for name in only.split(",")]
    if unknown := [name for name in groups if name not in GROUPS]:
        choices = ", ".join(GROUPS)
        raise typer.BadParameter(
            f"no group {unknown[0]!r}; the groups are {choices}", param_hint="--only"
        )
    try:
        import_module(module)
    except (ImportError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--module") from None

    if plot is not None and (plot.suffix not in (".png", ".svg") or not plot.parent.is_dir()):
        raise typer.BadParameter(
            "name a .png or an .svg in a folder that exists", param_hint="--plot"
        )
    if plot is not None and not find_spec("matplotlib"):
        raise typer.BadParameter(
            "it needs the plot extra: pip install matplotlib", param_hint="--plot"
        )

    os.environ.setdefault("LOCAL_RANK", "0")  # TorchStore's LocalRankStrategy needs it
    setup, progress = Setup(module, mib * MIB, rounds), Console(stderr=True, highlight=False)
    try:
        results = asyncio.run(_measure(setup, groups, progress))
    except WrongValuesError as error:
        progress.print(f"{module}: {error}", style="red", markup=False)
        raise typer.Exit(1) from None
    if as_json:
        print(json.dumps(report.as_json(setup, results), indent=2))
    else:
        print_report(setup, results, Console())
    if plot is not None:
        report.plot(setup, results, plot)


async def _measure(setup: Setup, groups: list[str], progress: Console) -> dict[str, list[Result]]:
    results = {}
    for name in groups:
        progress.print(f"measuring {name}", style="dim")
        results[name] = await measure_group(name, setup)
    return results
