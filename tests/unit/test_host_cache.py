"""A host's cache: choosing a supplier, reusing cached bytes, and deltas."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshstore_actors.volume.host_cache import (
    MIN_SHARED_WIDTH,
    CachedBatch,
    Origin,
    Overlaps,
    apply_changes,
    find_changes,
    gaps,
)
from meshstore_actors.volume.pool import Pool
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Selection, Span
from meshstore_core.messages.to_volume import Locate
from support.oracle import seeded

SIZE = 8 << 20


def test_hosts_that_fetch_again_never_wait_for_each_other():
    """Each was the first to fetch one batch, and has since lost it."""
    pool = Pool(6 * SIZE, 0, lambda _: False)
    [extent], _ = pool.allocate([SIZE])
    origin = Origin(pool)

    def supplier(host, batch):
        return origin.locate(Locate([extent], batch, SIZE // 2, host)).supplier

    asked = [("b", b"x"), ("c", b"y"), ("b", b"y"), ("c", b"x")]
    assert [supplier(*each) for each in asked] == [None, None, "c", "b"]
    assert [supplier(*each) for each in asked] == [None] * 4


@seeded(200)
@given(st.data())
def test_overlapping_batches_share_just_their_common_bytes(data):
    width = MIN_SHARED_WIDTH
    ids = np.arange(3 * 6 * 4 * width, dtype=np.int32).reshape(3, 6, 4 * width)  # of the bytes

    def draw_batch():
        extents, rows, listed = data.draw(st.permutations(range(3)))[:2], [], []
        for buffer in sorted(data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=3))):
            top, left = data.draw(st.integers(0, 5)), data.draw(st.integers(0, 3 * width))
            box = ids[extents[buffer], top:, left:][:4, : data.draw(st.integers(width, 3 * width))]
            rows.append((buffer, 1, top * 4 * width + left, box.shape[1], len(box), 4 * width))
            listed.append(box.ravel())
        listed = np.concatenate(listed)
        start, stop = data.draw(st.integers(0, 99)), len(listed) - data.draw(st.integers(0, 99))
        cut = Selection.of(rows).rows(start, stop)
        return CachedBatch.of(0, extents, cut), cut, listed[start:stop]

    (*held, old), (*wanted, new) = draw_batch(), draw_batch()
    plan, ranges = Overlaps().shared(*held, *wanted)
    source, target = (old % 251).astype(np.uint8), np.full(len(new), 255, np.uint8)
    buffers = Span.of(source.data).buffers, Span.of(target.data).buffers
    copy_now(*map(Span, plan, buffers))
    is_missing = np.zeros(len(new), bool)
    for start, stop in gaps(ranges, len(new)):
        is_missing[start:stop] = True
    assert np.array_equal(target, np.where(is_missing, 255, new % 251))
    if len(set(old)) == len(old):
        assert np.array_equal(is_missing, ~np.isin(new, old))


@seeded(200)
@given(st.integers(1, 7) | st.integers(8, 999), st.sampled_from([0, 0.02, 0.1, 1]), st.integers(0))
def test_changes_rebuild_the_new_bytes_and_only_from_the_right_base(size, share, seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 256, size, np.uint8)
    new = old + (rng.random(size) < share).astype(np.uint8)
    changed = (old != new)[: size // 2 * 2].reshape(-1, 2).any(axis=1)
    changes = find_changes(old.data, new.data)
    assert (changes is None) == (changed.sum() > len(changed) / 5)
    if changes is not None:
        patched, damaged = old.copy(), old.copy()
        assert apply_changes(patched.data, changes)
        assert np.array_equal(patched, new)
        if not changed.all():
            damaged[2 * rng.choice(np.flatnonzero(~changed))] ^= 1
            assert not apply_changes(damaged.data, changes)
