"""One table that ranks on several hosts put by rows and get by columns, for tests of launchers."""

import torch

import meshstore as ts
from support.stores import transports


def table(seed):
    """The same 1200 x 1000 floats on every rank."""
    return torch.randn(1200, 1000, generator=torch.Generator().manual_seed(seed))


async def put_rows(name, seed, rank, size):
    """Put the rows of one of `size` ranks into the store `name`, with `seed` as the version."""
    rows = table(seed).chunk(size)[rank]
    box = ts.TensorSlice((rank * len(rows), 0), (rank,), (1200, 1000), rows.shape, (size,))
    await ts.put("table", rows, name, tensor_slice_spec=box, version=seed)


async def get_columns(name, seed, rank, size):
    """Check the columns of one of `size` ranks, and return its transport to each volume."""
    columns = table(seed).chunk(size, dim=1)[rank]
    box = ts.TensorSlice((0, rank * -(-1000 // size)), (), (1200, 1000), columns.shape, ())
    assert torch.equal(await ts.get("table", None, box, name), columns)
    return await transports(name)


async def stored_rows(name):
    """How many rows each volume holds."""
    return [volume.used_bytes // 4000 for volume in (await ts.usage(store_name=name)).volumes]
