"""A tensor's digest: XXH3-128 over the XXH3-128 of each 4 MiB of its row-major bytes.

So it does not depend on how the tensor was sharded, and any host can hash any blocks.
"""

from collections.abc import Iterable

import xxhash

BLOCK = 4 << 20


def block_hashes(data: memoryview) -> list[bytes]:
    """`data` starts at a block's start, and ends at a block's end or the tensor's."""
    return [xxhash.xxh3_128_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]


def tensor_digest(hashes: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(hashes))
