"""Reads a load's pieces from their files, and takes their checksums.

A volume runs this on its own memory. The caller runs it for a volume that cannot reach the files.
"""

import errno
from collections.abc import Sequence

from ..copying.plan import Selection
from ..digests import checksum
from ..messages.files import Piece
from .location import Location

MAX_GAP = 4096  # between two pieces that are still fetched as one, as DCP's records are


class TruncatedError(OSError):
    """A file ends before a piece of it does."""


def read_pieces(
    file: Location, tag: str | None, pieces: Sequence[Piece], buffers: Sequence[memoryview]
) -> list[bytes]:
    """Read each piece into its buffer, and return the checksums. The pieces ascend in the file."""
    gap = memoryview(bytearray(MAX_GAP))
    runs: list[tuple[int, list[memoryview]]] = []
    end = 0
    for piece, buffer in zip(pieces, buffers, strict=True):
        if runs and 0 <= piece.offset - end <= MAX_GAP:
            runs[-1][1].extend((gap[: piece.offset - end], buffer))
        else:
            runs.append((piece.offset, [buffer]))
        end = piece.offset + piece.size
    for offset, run in runs:
        if file.read_into(offset, run, tag) < sum(map(len, run)):
            raise TruncatedError(errno.EIO, "it is truncated")
    return [checksum(piece.check, buffer) for piece, buffer in zip(pieces, buffers, strict=True)]


def end_to_end(pieces: Sequence[Piece], memory: memoryview) -> list[memoryview]:
    """A buffer for each piece, from the start of some memory."""
    buffers = []
    for piece in pieces:
        buffers.append(memory[: piece.size])
        memory = memory[piece.size :]
    return buffers


def placing(pieces: Sequence[Piece]) -> tuple[Selection, Selection]:
    """The copy plan from pieces that lie `end_to_end`, to their places in the extent."""
    sources, start = [], 0
    for piece in pieces:
        if piece.kept:
            sources.append((0, 1, start + piece.skipped, piece.kept))
        start += piece.size
    return Selection.of(sources), Selection.of([row for each in pieces for row in each.target])
