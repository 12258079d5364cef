"""Draws a resharding for `meshstore plan`, as terminal text or as SVG.

The first panel shows the tensor as its writers hold it, with a colour for each writer. Then each
reader gets a panel that shows the parts it reads, in the colours of the writers they come from.
"""

import colorsys
from collections.abc import Iterator
from html import escape
from itertools import islice, product
from typing import NamedTuple

from rich.text import Text

from meshstore_core.planner.reshard import Holding, Plan
from meshstore_core.regions import Region, Shape, whole_region

MAX_READERS = 16
MAX_PATCHES = 4096  # in one panel

_CELLS = 16  # a panel's width in characters
_SIDE, _GAP, _PER_ROW = 132, 16, 4  # in the SVG


class Patch(NamedTuple):
    """A rectangle that one writer holds, in fractions of the panel's height and width."""

    top: float
    bottom: float
    left: float
    right: float
    rank: int


class Panel(NamedTuple):
    title: str
    patches: list[Patch]


class Picture(NamedTuple):
    source_title: str
    target_title: str
    source: Panel
    targets: list[Panel]
    notes: list[str]


def draw(plan: Plan, sources: list[Holding], source_title: str, target_title: str) -> Picture:
    """Lay out the panels. Two dims are drawn, and those that are sharded come first."""
    shape = plan.shape
    regions = [source.region for source in sources]
    by_reader: dict[int, list[tuple[Region, int, int]]] = {}
    for transfer in plan.transfers:
        regions.append(transfer.region)
        piece = transfer.region, transfer.source_rank, transfer.term
        by_reader.setdefault(transfer.target_rank, []).append(piece)
    cut, uncut = list[int](), list[int]()
    for dim, whole in enumerate(whole_region(shape)):
        is_cut = any(region[dim] != whole for region in regions)
        (cut if is_cut else uncut).append(dim)
    dims = sorted((cut + uncut)[:2])
    notes = [f"Dim {dims[0]} runs down, and dim {dims[1]} across."] if len(dims) == 2 else []
    if len(cut) > 2:
        notes.append("Shards along the other dims are drawn on top of each other.")
    if any(source.term for source in sources):
        notes.append("Only the first term of the Partial source is drawn.")
    if len(by_reader) > MAX_READERS:
        notes.append(f"{len(by_reader) - MAX_READERS:,} more readers are not drawn.")

    def panel(title: str, pieces: list[tuple[Region, int, int]]) -> Panel:
        first: dict[Region, int] = {}  # of replicas, the lowest rank
        for region, rank, term in pieces:
            if not term and all(region):
                first.setdefault(region, rank)
        patches = (p for region, rank in first.items() for p in _patches(shape, dims, region, rank))
        return Panel(title, list(islice(patches, MAX_PATCHES)))

    targets = []
    for rank, pieces in islice(by_reader.items(), MAX_READERS):
        targets.append(panel(f"reader {rank}", pieces))
    source = panel("writers", [(source.region, source.rank, source.term) for source in sources])
    return Picture(source_title, target_title, source, targets, notes)


def as_text(picture: Picture, width: int) -> Text:
    text, per_row = Text(), max(1, (width + 2) // (_CELLS + 2))
    for title, panels in (
        (picture.source_title, [picture.source]),
        (picture.target_title, picture.targets),
    ):
        text.append(title + "\n", "bold")
        for start in range(0, len(panels), per_row):
            for line in zip(*map(_lines, panels[start : start + per_row]), strict=True):
                text.append_text(Text("  ").join(line)).append("\n")
            text.append("\n")
    return text.append(" ".join(["Each cell shows a writer's rank.", *picture.notes]))


def as_svg(picture: Picture) -> str:
    step, left = _SIDE + _GAP, _SIDE + 4 * _GAP
    rows, columns = (
        max(1, -(-len(picture.targets) // _PER_ROW)),
        min(len(picture.targets), _PER_ROW),
    )
    width = max(left + columns * step, 520)
    height = 44 + rows * (step + 16) + 18 * len(picture.notes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for x, title in ((_GAP, picture.source_title), (left, picture.target_title)):
        parts.append(
            f'<text x="{x}" y="22" font-size="14" font-weight="bold">{escape(title)}</text>'
        )
    parts += _svg_panel(picture.source, _GAP, 48)
    parts.append(f'<text x="{_SIDE + 26}" y="{54 + _SIDE // 2}" font-size="24">&#8594;</text>')
    for index, panel in enumerate(picture.targets):
        row, column = divmod(index, _PER_ROW)
        parts += _svg_panel(panel, left + column * step, 48 + row * (step + 16))
    for index, note in enumerate(reversed(picture.notes)):
        parts.append(f'<text x="{_GAP}" y="{height - 12 - 18 * index}" fill="#555">{note}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _patches(shape: Shape, dims: list[int], region: Region, rank: int) -> Iterator[Patch]:
    shares = [[(a / shape[dim], b / shape[dim]) for a, b in region[dim]] for dim in dims]
    down, across = [[(0.0, 1.0)]] * (2 - len(shares)) + shares
    return (Patch(*rows, *columns, rank) for rows, columns in product(down, across))


def _colour(rank: int) -> str:
    """Return a rank's colour. Hues are a golden angle apart, so that neighbours differ."""
    channels = colorsys.hls_to_rgb((0.58 + rank * 0.381966) % 1, 0.74, 0.62)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _lines(panel: Panel) -> list[Text]:
    lines, cells = [Text(panel.title.ljust(_CELLS), "dim")], _CELLS // 2
    for row in range(cells):
        line, y = Text(), (row + 0.5) / cells
        crossed = [patch for patch in panel.patches if patch.top <= y < patch.bottom]
        for x in ((column + 0.5) / cells for column in range(cells)):
            rank = next((patch.rank for patch in crossed if patch.left <= x < patch.right), None)
            if rank is None:
                line.append(" .", "dim")
            else:
                line.append(f"{rank:>2}" if rank < 100 else "++", f"black on {_colour(rank)}")
        lines.append(line)
    return lines


def _svg_panel(panel: Panel, x: int, y: int) -> Iterator[str]:
    yield f'<text x="{x}" y="{y - 5}">{panel.title}</text>'
    yield f'<rect x="{x}" y="{y}" width="{_SIDE}" height="{_SIDE}" fill="#f3f3f3" stroke="#bbb"/>'
    for top, bottom, left, right, rank in panel.patches:
        a, b = x + left * _SIDE, y + top * _SIDE
        width, height = (right - left) * _SIDE, (bottom - top) * _SIDE
        yield (
            f'<rect x="{a:.1f}" y="{b:.1f}" width="{width:.2f}" height="{height:.2f}" '
            f'fill="{_colour(rank)}"/>'
        )
        if height >= 11 and width >= 8 * len(str(rank)):
            middle = f'x="{a + width / 2:.1f}" y="{b + height / 2 + 4:.1f}"'
            yield f'<text {middle} font-size="11" text-anchor="middle">{rank}</text>'
