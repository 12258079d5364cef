"""The checksums of a checkpoint's tensors.

Ours is a digest: XXH3-128 over the XXH3-128 of each 4 MiB of a tensor's row-major bytes. So it does
not depend on how the tensor was sharded, and any host can hash any blocks. DCP's records have a
CRC-32 each, which can also be taken in parts.
"""

import zlib
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

import xxhash

BLOCK = 4 << 20

_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONE = 1 << 31  # a CRC is a polynomial whose highest bit is the constant term


class Check(IntEnum):
    NONE = 0
    BLOCK_HASH = 1
    CRC = 2


def checksum(check: Check, data: memoryview) -> bytes:
    if check is Check.CRC:
        return zlib.crc32(data).to_bytes(4)
    return xxhash.xxh3_128_digest(data) if check is Check.BLOCK_HASH else b""


def block_hashes(data: memoryview) -> list[bytes]:
    """`data` starts at a block's start, and ends at a block's end or the tensor's."""
    return [xxhash.xxh3_128_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]


def tensor_digest(hashes: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(hashes))


def joined_crc(parts: Iterable[tuple[bytes, int]]) -> int:
    """The CRC-32 of some bytes, from the `checksum` and the size of each of their parts."""
    total = 0
    for crc, size in parts:
        total = (_times(total, _x_to_the(8 * size)) if total else 0) ^ int.from_bytes(crc)
    return total


@lru_cache(maxsize=1024)
def _x_to_the(power: int) -> int:
    if power < 2:
        return _CRC_ONE >> power
    half = _x_to_the(power // 2)
    return _times(_times(half, half), _x_to_the(power % 2))


def _times(first: int, second: int) -> int:
    """The product of two polynomials, modulo the CRC's."""
    product = 0
    for term in range(32):
        if first & (_CRC_ONE >> term):
            product ^= second
        second = (second >> 1) ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product
