"""The table of followers and pins that `meshstore stat` and `meshstore top` show."""

from datetime import timedelta

from meshstore_core.messages.records import HolderStat

COLUMNS = ["Key", "Held by", "Process", ">Version", ">Newest", ">For", ">Behind for"]


def rows(holders: list[HolderStat]) -> list[list[object]]:
    """Return one row for all who hold the same version, with the one that is longest behind."""
    groups: dict[object, list[HolderStat]] = {}
    for holder in holders:  # the store lists those first
        likeness = holder.key, holder.kind, holder.version, holder.behind_seconds > 0
        groups.setdefault(likeness, []).append(holder)
    return [_row(first, len(others)) for first, *others in groups.values()]


def _row(holder: HolderStat, others: int) -> list[object]:
    process = f"{holder.process} and {others:,} more" if others else holder.process
    versions = holder.version, holder.newest
    behind = _duration(holder.behind_seconds) if holder.behind_seconds else ""
    return [holder.key, holder.kind, process, *versions, _duration(holder.held_seconds), behind]


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
