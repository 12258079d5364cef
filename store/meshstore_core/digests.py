"""Computes the checksums of a checkpoint's tensors.

In our own format a tensor has a *digest*. Its row-major bytes are cut into blocks of 4 MiB, each
block is hashed with XXH3-128, and the digest is the XXH3-128 of those hashes. So the digest does
not depend on how the tensor was sharded, and different hosts can hash different blocks.

DCP's records have a CRC-32 instead. That can be computed in parts too, which `joined_crc` combines.
"""

import zlib
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

import xxhash

BLOCK = 4 << 20  # part of the checkpoint format, so it cannot change

_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONE = 1 << 31  # a CRC is a polynomial whose highest bit is the constant term


class Check(IntEnum):
    """Which checksum to compute for a range of a file."""

    NONE = 0
    BLOCK_HASH = 1
    CRC = 2


def checksum(check: Check, data: memoryview) -> bytes:
    if check is Check.CRC:
        return zlib.crc32(data).to_bytes(4)
    return xxhash.xxh3_128_digest(data) if check is Check.BLOCK_HASH else b""


def block_hashes(data: memoryview) -> list[bytes]:
    """Hash each block of `data`, which must consist of whole blocks or end with its tensor."""
    return [
        xxhash.xxh3_128_digest(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)
    ]


def tensor_digest(hashes: Iterable[bytes]) -> str:
    """Return a tensor's digest, given the hashes of all its blocks in order."""
    return xxhash.xxh3_128_hexdigest(b"".join(hashes))


def joined_crc(parts: Iterable[tuple[bytes, int]]) -> int:
    """Return the CRC-32 of some bytes, given the `checksum` and size of each part in order.

    Appending n bytes multiplies the CRC so far by x ** (8 * n), and adds the CRC of those bytes.
    """
    total = 0
    for crc, size in parts:
        total = (_times(total, _x_to_the(8 * size)) if total else 0) ^ int.from_bytes(crc)
    return total


@lru_cache(maxsize=1024)
def _x_to_the(power: int) -> int:
    """Return x ** power, modulo the CRC's polynomial."""
    if power < 2:
        return _CRC_ONE >> power
    half = _x_to_the(power // 2)
    return _times(_times(half, half), _x_to_the(power % 2))


def _times(first: int, second: int) -> int:
    """Multiply two polynomials, modulo the CRC's polynomial."""
    product = 0
    for term in range(32):
        if first & (_CRC_ONE >> term):
            product ^= second
        second = (second >> 1) ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product
