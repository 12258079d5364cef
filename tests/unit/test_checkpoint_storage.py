"""Reading ranges of a local file, and joining the CRCs of ranges."""

import os
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshstore_core.digests import Check, checksum, joined_crc
from meshstore_core.storage import location_of
from support.checkpoints import MIB
from support.oracle import seeded


@pytest.mark.parametrize("is_cached", [True, False])
def test_ranges_of_a_file_whether_or_not_it_is_cached(tmp_path, is_cached):
    content, file = os.urandom(5 * MIB + 3), location_of(tmp_path / "file")
    file.put(content)
    for offset, sizes in [
        (0, [len(content)]),
        (4097, [3, 2 * MIB, 0, MIB + 1]),
        (MIB - 1, [1000] * 3000),
        (4 * MIB, [MIB, 99]),
    ]:
        if not is_cached:
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        buffers, expected = list(map(bytearray, sizes)), content[offset : offset + sum(sizes)]
        assert file.read_into(offset, list(map(memoryview, buffers))) == len(expected)
        is_same = b"".join(buffers)[: len(expected)] == expected
        assert is_same


@seeded(50)
@given(st.lists(st.binary(max_size=70), max_size=5))
def test_crcs_join_as_zlib_would_take_them(parts):
    found = joined_crc((checksum(Check.CRC, memoryview(part)), len(part)) for part in parts)
    assert found == zlib.crc32(b"".join(parts))
