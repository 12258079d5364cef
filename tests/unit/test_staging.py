"""The ring of buffers that tensors are staged through, on a stand-in GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshstore as ts
from meshstore._transports import staging
from support.gpus import BUFFER_BYTES, FakeGPU
from support.oracle import seeded, shapes


async def test_a_failure_leaves_no_copy_queued(monkeypatch):
    gpu = FakeGPU(monkeypatch)
    tensor, batches = gpu.own(torch.zeros(10 * BUFFER_BYTES)), []

    async def move(batch, buffers):
        batches.append(batch)
        if len(batches) == 5:
            raise ts.UnavailableError("the volume is gone")

    with pytest.raises(ts.UnavailableError):
        streams = staging.Streams([tensor])
        await staging.stage([(tensor, tensor.dtype)], move, streams, into_tensors=True)
    assert gpu.copies and gpu.is_idle()


@seeded(100)
@given(shapes(0, 4, 6).filter(all), st.sampled_from([1, 2, 8]), st.integers(8, 400))
def test_cuts_are_bounded_and_give_each_element_once_in_order(shape, itemsize, limit):
    whole, parts = np.arange(np.prod(shape, dtype=int)).reshape(shape), []
    for corner, sizes in staging._cuts(shape, itemsize, limit):
        parts.append(whole[(*map(slice, corner, np.add(corner, sizes)), ...)])
        assert parts[-1].shape == sizes
        assert 0 < parts[-1].size * itemsize <= limit
    assert np.concatenate(parts, axis=None).tolist() == whole.ravel().tolist()
