"""Reads the pieces of a load from a file, and computes their checksums.

A volume runs this to fill its own memory. The caller runs it for a volume that cannot reach the
files. `meshstore._tensors.checkpoint_files.load_plan` explains what a piece is.
"""

import errno
from collections.abc import Sequence

from ..copying.plan import Selection
from ..digests import checksum
from ..messages.files import Piece
from .location import Location

# Pieces this close together are fetched in one read. DCP's records leave such gaps.
MAX_GAP = 4096


class TruncatedError(OSError):
    """A file ends before the range that was to be read from it."""


def read_pieces(
    file: Location, tag: str | None, pieces: Sequence[Piece], buffers: Sequence[memoryview]
) -> list[bytes]:
    """Read each piece into its buffer, and return the checksums.

    Pass the pieces in file order, so that neighbours are fetched in one request. See
    `Location.read_into` for `tag`.
    """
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
    """Cut the start of `memory` into one buffer for each piece, with no gaps."""
    buffers = []
    for piece in pieces:
        buffers.append(memory[: piece.size])
        memory = memory[piece.size :]
    return buffers


def placing(pieces: Sequence[Piece]) -> tuple[Selection, Selection]:
    """Return the copy plan from the buffers of `end_to_end` to the pieces' places in an extent."""
    sources, start = [], 0
    for piece in pieces:
        if piece.kept:
            sources.append((0, 1, start + piece.skipped, piece.kept))
        start += piece.size
    return Selection.of(sources), Selection.of([row for piece in pieces for row in piece.target])
