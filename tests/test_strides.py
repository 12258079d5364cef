"""The arithmetic of strided blocks, against NumPy."""

from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshstore_actors.volume import peers
from meshstore_core.messages.spans import span_of
from meshstore_core.strides import cuts
from oracle import seeded, shapes


def bytes_of(span):
    rows = (span.offset + int(np.dot(at, span.strides)) for at in np.ndindex(span.shape))
    return [row + byte for row in rows for byte in range(span.width)]


@seeded(100)
@given(shapes(1, 4, 6).filter(all), st.sampled_from([1, 2, 8]), st.integers(8, 400))
def test_cuts_are_bounded_and_give_each_element_once_in_order(shape, itemsize, limit):
    whole, parts = np.arange(np.prod(shape)).reshape(shape), []
    for corner, sizes in cuts(shape, itemsize, limit):
        parts.append(whole[tuple(map(slice, corner, np.add(corner, sizes)))])
        assert parts[-1].shape == sizes
        assert 0 < parts[-1].size * itemsize <= limit
    assert np.concatenate(parts, axis=None).tolist() == whole.ravel().tolist()


@seeded(100)
@given(shapes(0, 3, 6).filter(all), st.integers(0, 2), st.integers(1, 100))
def test_a_peers_batches_fetch_a_span_end_to_end(shape, padding, limit):
    stored = np.empty([size + padding for size in shape], "V4")
    span = span_of(1, 24, shape, stored.strides, 4)
    fetched = np.zeros(2 * span.nbytes, np.uint8)
    with patch.object(peers, "BATCH_BYTES", limit):
        for batch, window in peers.batches([span, span], fetched.data):
            assert 0 < len(window) <= limit
            window[:] = bytes(at % 251 for each in batch for at in bytes_of(each))
    assert fetched.tolist() == [at % 251 for at in 2 * bytes_of(span)]
