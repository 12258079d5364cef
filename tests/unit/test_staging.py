"""How tensors are cut to fit staging buffers. `store/test_devices.py` tests the buffers' use."""

import numpy as np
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
