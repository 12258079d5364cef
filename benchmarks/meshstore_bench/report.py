"""The table."""

import os
from collections.abc import Mapping
from math import ceil
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from .rows import Result, Row, Skipped
from .setup import Setup

_VERDICTS = {True: "[green]yes[/]", False: "[red]NO[/]", None: ""}
_PIPE_WIDTH = 132  # rich would fold a piped table at 80 columns


def print_report(setup: Setup, groups: Mapping[str, list[Result]], console: Console) -> None:
    cores = len(os.sched_getaffinity(0))
    table = Table("Workload", title=f"{setup.module} on {cores} cores", box=box.SIMPLE_HEAD)
    for heading in ("Median", "p99", "GB/s", "Reference", "Ratio", "Target", "Met"):
        table.add_column(heading, justify="right", no_wrap=True)
    notes = []
    for results in groups.values():
        table.add_section()
        for result in results:
            if isinstance(result, Skipped):
                table.add_row(result.workload, "skipped")
                notes.append(f'Skipped "{result.workload}": {result.reason}.')
            else:
                table.add_row(*_cells(result))
    notes.append("References: copy is a warm copy_ of the same bytes, call an empty Monarch call,")
    notes.append("spawn the start of as many empty processes. Against a peer, below 1 is faster.")
    if setup.nbytes != Setup.nbytes:
        notes.append(f"The targets for large tensors were set for {Setup().size}.")
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    console.print(table)
    console.print("\n".join(notes), markup=False, highlight=False)


def _cells(row: Row) -> list[str]:
    speed, reference = row.gb_per_second, row.reference
    target_unit = reference.name if reference else row.unit
    return [
        row.workload,
        _amount(row.median, row.unit),
        _amount(row.p99, row.unit) if len(row.samples) > 1 else "",
        "" if speed is None else f"{speed:.{1 if speed >= 1 else 3}f}",
        _amount(median(reference.samples), row.unit) if reference else "",
        "" if row.ratio is None else f"{_rounded_up(row.ratio):.2f} {target_unit}",
        "" if row.target is None else f"{row.target:g} {target_unit}",
        _VERDICTS[row.met],
    ]


def _rounded_up(ratio: float) -> float:
    """So that a narrow miss never prints as equal to its target."""
    return ceil(ratio * 100) / 100


def _amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.{2 if value < 0.01 else 1}f} ms"
