"""How tensors are cut to fit staging buffers. `store/test_devices.py` tests the buffers' use."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from meshstore._tensors.transports import staging
from support.oracle import seeded, shapes


@seeded(100)
@given(shapes(0, 4, 6).filter(all), st.sampled_from([1, 2, 8]), st.integers(8, 400))
def test_cuts_are_bounded_and_give_each_element_once_in_order(shape, itemsize, limit):
    whole, parts = np.arange(np.prod(shape, dtype=int)).reshape(shape), []
    for corner, sizes in staging._cuts(shape, itemsize, limit):
        parts.append(whole[(*map(slice, corner, np.add(corner, sizes)), ...)])
        assert parts[-1].shape == sizes
        assert 0 < parts[-1].size * itemsize <= limit
    assert np.concatenate(parts, axis=None).tolist() == whole.ravel().tolist()


async def test_a_small_cast_leaves_the_loop_its_threads():
    async def move(batch, buffers):
        pass

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        tensors = [(torch.ones(4), torch.bfloat16)]
        await staging.stage(tensors, move, staging.Streams(()), into_tensors=False)
        assert torch.get_num_threads() == 3  # which the loop's later copies go by
    finally:
        torch.set_num_threads(before)
