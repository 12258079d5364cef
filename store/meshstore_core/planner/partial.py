"""What Partial placements mean for a source and for a destination."""

from math import prod

from ..regions import Coordinate, Layout

REDUCE_OPS = frozenset({"sum", "avg", "min", "max", "product", "band", "bor", "bxor"})

# The other ops give back x when every term is x.
_IDENTITIES = {"sum": 0, "bxor": 0, "product": 1}


def source_reduction(layout: Layout) -> tuple[str, int]:
    """The op that folds a source's terms, and what to divide by after. Only sum and avg mix."""
    op = layout.partial[0][1]
    divisor = prod(size for size, dim_op in layout.reduction if dim_op == "avg")
    return "sum" if op == "avg" else op, divisor


def destination_fill(layout: Layout, coordinate: Coordinate) -> int | None:
    """The constant that this coordinate of a destination holds, or None if it holds the value."""
    for dim, op in layout.partial:
        if coordinate[dim] and op in _IDENTITIES:
            return _IDENTITIES[op]
    return None
