"""The changes between two versions' bytes, as the positions and values of 2-byte words.

That is 6 bytes for each changed bf16 element, so with 1% changed a 33rd of the whole.
"""

import xxhash

from meshstore_core.messages.to_volume import Changes

MAX_CHANGED_SHARE = 0.2  # beyond this, the changes are not much smaller than the bytes


def find_changes(old: memoryview, new: memoryview) -> Changes | None:
    import numpy

    words = len(new) // 2
    before, after = (numpy.frombuffer(each, "<u2", words) for each in (old, new))
    positions = numpy.flatnonzero(before != after)
    if len(positions) > MAX_CHANGED_SHARE * words:
        return None
    values = after[positions].tobytes() + bytes(new[2 * words :])  # and an odd last byte
    return Changes(positions.astype("<u4").tobytes(), values, xxhash.xxh3_128_digest(new))


def apply_changes(data: memoryview, changes: Changes) -> bool:
    """Whether `data` is now the new version's bytes, by their digest."""
    import numpy

    words = len(data) // 2
    positions = numpy.frombuffer(changes.positions, "<u4")
    values = numpy.frombuffer(changes.values, "<u2", len(positions))
    numpy.frombuffer(data, "<u2", words)[positions] = values
    data[2 * words :] = changes.values[2 * len(positions) :]
    return xxhash.xxh3_128_digest(data) == changes.digest
