"""How messages name things: the caller's key, the caller's line, and lists of names or ranks.

Most errors are raised by code that knows neither the key nor the line, such as a transport.
"""

import sys
import warnings
from collections.abc import Collection, Sequence
from types import TracebackType

from meshstore_core.errors import StoreError
from meshstore_core.schema import label


class NamingErrors:
    """A `with` block that adds the first key to a `StoreError` that names none of the keys."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, StoreError) and self._keys:
            message = str(error)
            # In a batch, the error may name a key in another form: truncated, or as the key that
            # holds an entry.
            is_named = len(self._keys) > 1 and message.startswith("key ")
            if not is_named and not any(label(key) in message for key in self._keys):
                what = label(next(iter(self._keys)))
                error.args = (f"{what}: {message}",)


def listed(names: Sequence[str], most: int = 20) -> str:
    """Format names for a message, at most `most` of them."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"{list(names[:most])}{more}"


def rank_list(ranks: Sequence[int]) -> str:
    """Format ascending ranks briefly: [0, 1, 2, 5] as "0-2,5"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    return ",".join("-".join(map(str, run)) for run in runs)


def parse_rank_list(text: str) -> list[int]:
    ranks: list[int] = []
    for run in text.split(","):
        first, _, last = run.partition("-")
        ranks += range(int(first), int(last or first) + 1)
    return ranks


def warn_caller(warning: Warning) -> None:
    """Emit a warning that points at the line that called meshstore."""
    skipped = "meshstore.", "contextlib", "asyncio."
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
        level += 1
    warnings.warn(warning, stacklevel=level)
