"""The arguments of `initialize` are checked before anything starts."""

import pytest

import meshstore as ts
from meshstore._arguments import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 8 << 30),
        ("8 gb", 8 * 10**9),
        (" 1.5 MiB ", 3 << 19),
        ("512M", 512 * 10**6),
        ("1,024", 1024),
        ("64 bytes", 64),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size("capacity", text) == size


@pytest.mark.parametrize(
    "options",
    [
        {"num_storage_volumes": 0},
        {"strategy": ts.LocalRankStrategy},
        {"mesh": "hosts"},
        {"capacity": "lots"},
        {"capacity": "1,5 GB"},
        {"reserve": -1},
        {"replicas": 0},
        {"timeout": 0},
    ],
)
async def test_bad_settings_are_refused_by_name(options):
    with pytest.raises((ts.InvalidValueError, ts.InvalidTypeError), match=next(iter(options))):
        await ts.initialize(store_name="never", **options)
