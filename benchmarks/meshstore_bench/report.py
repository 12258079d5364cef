"""A run's results as a table, as JSON, and as a plot."""

import os
import platform
from collections.abc import Mapping
from importlib import import_module, metadata
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from meshstore_core.copying.engine import IS_COMPILED
from meshstore_core.copying.methods import best_method

from .rows import Result, Row, Skipped
from .setup import Setup, size_text

_VERDICTS = {True: "[green]yes[/]", False: "[red]NO[/]", None: ""}
_PIPE_WIDTH = 132  # rich would fold a piped table at 80 columns


def print_report(setup: Setup, groups: Mapping[str, list[Result]], console: Console) -> None:
    machine = _machine()
    title = f"{setup.module} on {machine['cores']} cores of {machine['processor']}"
    if setup.module == "meshstore":
        title += f"\nLarge copies use {machine['copy_method']}"
    table = Table("Workload", title=title, box=box.SIMPLE_HEAD)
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


def _machine() -> dict[str, Any]:
    return {
        "cores": len(os.sched_getaffinity(0)),
        "processor": _processor(),
        "platform": platform.platform(),
        "copy_method": best_method().description if IS_COMPILED else "NumPy",
    }


def _processor() -> str:
    """With its numbers, as a virtual machine may hide the rest of the name, and ARM gives none."""
    fields = {}
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        field, _, value = line.partition(":")
        fields[field.strip()] = value.strip()
    name = fields.get("model name", platform.machine())
    numbered = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{field} {fields[field]}" for field in numbered if field in fields)
    return f"{name} ({numbers})"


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


_OURS, _THEIRS, _LOST = "#2b6cb0", "#8a94a0", "#c05621"
_PEERS = ("Ray", "gloo", "DCP")


def as_json(setup: Setup, groups: Mapping[str, list[Result]]) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("meshstore", "torch", "torchmonarch")}
    rows = [{"group": name, **_fields(row)} for name, results in groups.items() for row in results]
    return {"module": setup.module, "machine": _machine(), "versions": versions, "rows": rows}


def _fields(row: Result) -> dict[str, Any]:
    if isinstance(row, Skipped):
        return {"workload": row.workload, "skipped": row.reason}
    fields = (
        "unit",
        "median",
        "p99",
        "nbytes",
        "gb_per_second",
        "ratio",
        "target",
        "met",
        "samples",
    )
    reference = row.reference and row.reference._asdict()
    return {
        "workload": row.workload.strip(),
        **{f: getattr(row, f) for f in fields},
        "reference": reference,
    }


def plot(setup: Setup, groups: Mapping[str, list[Result]], path: Path) -> None:
    rows = [row for results in groups.values() for row in results if isinstance(row, Row)]
    timed = [row for row in rows if row.reference and row.unit == "s"]
    curves = [row for row in timed if row.curve]
    bars = [row for row in timed if row.reference and row.reference.name in _PEERS]
    bars = bars or [row for row in timed if not row.curve]
    figure = import_module("matplotlib.figure").Figure(figsize=(12, 4.6), layout="constrained")
    panels = [(draw, found) for draw, found in ((_curves, curves), (_bars, bars)) if found]
    for index, (draw, found) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, found, setup.module)
    figure.savefig(path, dpi=110)


def _curves(axes: Any, rows: list[Row], module: str) -> None:
    for curve, style in (("put", "o-"), ("get", "s--")):
        points = [(row.nbytes, row.median * 1e3) for row in rows if row.curve == curve]
        axes.loglog(*zip(*points, strict=True), style, color=_OURS, label=f"{module} {curve}")
    copies = {row.nbytes: median(row.reference.samples) * 1e3 for row in rows if row.reference}
    axes.loglog(list(copies), list(copies.values()), ".-", color=_THEIRS, label="plain copy_")
    axes.set_xticks(list(copies), [size_text(size) for size in copies])
    axes.minorticks_off()
    axes.set(title="Time by size", ylabel="milliseconds (median)")
    axes.legend(frameon=False)


def _bars(axes: Any, rows: list[Row], module: str) -> None:
    ratios = [row.ratio or 1.0 for row in rows]
    names = [f"{row.workload.strip()} vs {row.reference.name}" for row in rows if row.reference]
    colours = [_OURS if ratio <= 1 else _LOST for ratio in ratios]
    drawn = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 2.5, max(*ratios, 1) * 2.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title=f"{module}'s time ÷ the other's", xlabel="below 1 is faster")
