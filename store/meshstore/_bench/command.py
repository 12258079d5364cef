"""The command line. Importing it imports neither torch nor Monarch."""

import asyncio
import os
from importlib import import_module
from typing import Annotated

import typer
from rich.console import Console

from .registry import GROUPS, measure_group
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
        int, typer.Option(min=1, help="Samples a row. Quick rows take more, slow ones fewer.")
    ] = Setup.rounds,
) -> None:
    """Time a store against references measured in the same run, and check what it returns."""
    groups = [name.strip() for name in only.split(",")]
    if unknown := [name for name in groups if name not in GROUPS]:
        choices = ", ".join(GROUPS)
        raise typer.BadParameter(f"no group {unknown[0]!r}; pick of {choices}", param_hint="--only")
    try:
        import_module(module)
    except (ImportError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--module") from None

    os.environ.setdefault("LOCAL_RANK", "0")  # TorchStore's LocalRankStrategy needs it
    setup, progress = Setup(module, mib * MIB, rounds), Console(stderr=True, highlight=False)
    try:
        results = asyncio.run(_measure(setup, groups, progress))
    except WrongValuesError as error:
        progress.print(f"{module}: {error}", style="red", markup=False)
        raise typer.Exit(1) from None
    print_report(setup, results, Console())


async def _measure(setup: Setup, groups: list[str], progress: Console) -> dict[str, list[Result]]:
    results = {}
    for name in groups:
        progress.print(f"measuring {name}", style="dim")
        results[name] = await measure_group(name, setup)
    return results
