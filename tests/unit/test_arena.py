"""The arena against a plain model."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from meshstore import StoreFullError
from meshstore_actors.volume.arena import Arena
from meshstore_core.memory import PAGE

CAPACITY = 40 * PAGE


def pages(ranges):
    return {p for start, size in ranges for p in range(start // PAGE, -(-(start + size) // PAGE))}


class ArenaMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.arena = Arena(CAPACITY)
        self.ranges, self.holds, self.freed, self.warm = {}, {}, set(), set()

    @rule(sizes=st.lists(st.integers(1, 200) | st.integers(1, 12 * PAGE), min_size=1, max_size=4))
    def allocate(self, sizes):
        padded = [size + -size % 64 for size in sizes]
        if sum(padded) + sum(size for _, size in self.ranges.values()) > CAPACITY:
            with pytest.raises(StoreFullError):
                self.arena.allocate(sizes)
            return
        ids = self.arena.allocate(sizes)
        for each, size in zip(ids, padded, strict=True):
            self.ranges[each], self.holds[each] = (self.arena.find(each).offset, size), 1
        cold = pages(self.arena.warm(self.arena.ranges(ids)))
        assert cold == pages(self.ranges[each] for each in ids) - self.warm
        self.warm |= cold

    @precondition(lambda self: self.ranges)
    @rule(data=st.data(), action=st.sampled_from(["hold", "release", "release", "free"]))
    def change(self, data, action):
        each = data.draw(st.sampled_from(sorted(self.ranges)))
        if action == "release" and not self.holds[each]:
            action = "free"
        getattr(self.arena, action)([each])
        self.holds[each] += {"hold": 1, "release": -1, "free": 0}[action]
        if action == "free":
            self.freed.add(each)
        if each in self.freed and not self.holds[each]:
            del self.ranges[each]

    @rule(target_pages=st.integers(0, 20))
    def cool(self, target_pages):
        in_use = pages(self.ranges.values())
        expected = max(len(in_use), min(target_pages, len(self.warm)))
        idle = pages(self.arena.cool(target_pages * PAGE))
        assert idle <= self.warm - in_use
        self.warm -= idle
        assert len(self.warm) == expected

    @invariant()
    def agrees_with_the_model(self):
        live = {each: (found.offset, found.size) for each, found in self.arena.extents.items()}
        assert live == self.ranges
        assert self.arena.used == sum(size for _, size in live.values())
        assert self.arena.resident == len(self.warm) * PAGE
        end = 0
        for start, size in sorted(live.values()):
            assert start >= end
            end = start + size


TestArena = ArenaMachine.TestCase
TestArena.settings = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def test_overwrites_alternate_between_two_warm_ranges():
    arena = Arena(CAPACITY)
    offsets, previous = set(), []
    for _ in range(10):
        ids = arena.allocate([5 * PAGE])
        offsets.add(arena.find(ids[0]).offset)
        arena.discard(previous)
        previous = ids
    assert len(offsets) == 2
