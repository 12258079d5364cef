"""Lets ranks wait for each other for as long as storage takes, outside any collective.

A collective times out, and takes the job with it. So before each exchange the ranks count
themselves in at the process group's rendezvous store, and enter the collective only when all are
there. That wait has no timeout, so it must notice by itself when it can no longer end. Each rank
posts a *beat* every second, and a waiting rank looks at the beats of the absent ones:

| The absent rank's beat                                   | It has                             |
|----------------------------------------------------------|------------------------------------|
| says that it has left                                    | closed, as after an exception      |
| has stopped                                              | died                               |
| counts more collectives than ours, at the start of a call | trained on without making the call |

Each waiting rank watches only the ranks from itself to the next waiting one, so the work stays
linear. Whoever finds a fault posts it, and every rank raises it, then and in each later call.
"""

import contextlib
import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from meshstore._tensors.dtensor.jobs import collective_counts, rendezvous_store
from meshstore_core.errors import InvalidValueError, UnavailableError

from .ranks import Answer, Ranks

logger = logging.getLogger("meshstore")

BEAT_SECONDS = 1.0
DEAD_SECONDS = 60.0  # generous, as a long call into C can keep a rank's thread from beating
ALONE_SECONDS = 20.0  # gloo also counts a pipeline's sends, so being ahead for a moment is no fault
LOG_SECONDS = 60.0
_BROKEN = 1 << 40  # added to the count of arrivals once a fault is posted


class _Beat(NamedTuple):
    tick: int
    arrivals: int
    collectives: dict[str, int]  # how many it has begun in each process group
    has_left: bool


class PatientRanks(Ranks):
    """`Ranks` whose exchanges may be hours apart. All ranks construct it together."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__(group)
        self._store: Any = None
        self._call: str | None = None
        self._is_starting = False  # whether the next exchange is the first of its call
        self._may_wait = True
        self._arrivals = 0
        self._has_left = threading.Event()
        token = self.gather(os.urandom(8).hex())[0]
        if self.size > 1 and (store := rendezvous_store(self.group, token)) is not None:
            self._store = store
            self._post_beat(0)
            beating = weakref.ref(self), self._has_left
            self._thread = threading.Thread(None, _beat, "meshstore-beat", beating, daemon=True)
            self._thread.start()
            self._leave_at_exit = weakref.finalize(self, _stop, self._thread, self._has_left)

    @contextlib.contextmanager
    def call(self, name: str, may_wait: bool = True) -> Iterator[None]:
        """Wrap one call that all ranks make. A rank that makes another gets an error.

        A call that touches no storage need not wait here, which matters if it is made at each step.
        """
        if self._call is not None:
            raise InvalidValueError(
                f"{name} was called in the middle of {self._call}, as by a signal handler. Pass "
                "signals= to the Checkpointer, and ask should_save() between two steps."
            )
        self._call, self._is_starting, self._may_wait = name, True, may_wait
        try:
            yield
        finally:
            self._call = None

    def leave(self) -> None:
        """Tell the other ranks not to wait for this one any more."""
        if self._store is not None and not self._has_left.is_set():
            self._leave_at_exit()
            self._post_beat(-1)

    def _exchange(self, answer: Answer) -> list[Answer]:
        if self._store is not None and self._may_wait:
            # The store ends with its host's process. The collective then tells what is left.
            with contextlib.suppress(dist.DistError):
                self._wait_for_all()
        self._is_starting = False
        answers = super()._exchange(((self._call, answer[0]), answer[1]))
        for rank, ((call, _), _) in enumerate(answers):
            if call != self._call:
                self._shared = InvalidValueError(
                    f"this rank called {self._call}, and rank {rank} called {call}. Every rank "
                    "must make the same calls, in the same order."
                )
                raise self._shared
        return [(value, failure) for (_, value), failure in answers]

    def _wait_for_all(self) -> None:
        self._arrivals += 1
        count = self._store.add("arrived", 1)
        started = checked = logged = time.monotonic()
        # Each absent rank's tick, and when it was first seen.
        last_beats: dict[int, tuple[int, float]] = {}
        while count < self._arrivals * self.size:
            now = time.monotonic()
            time.sleep(min((now - started) / 50 + 1e-4, 0.05))
            if now - checked >= BEAT_SECONDS:
                checked = now
                absent = self._watch(last_beats, now - started)
                if absent and now - logged >= LOG_SECONDS:
                    logged = now
                    logger.warning(
                        "%s has waited %d s for ranks %s", self._call, now - started, absent
                    )
            count = self._store.add("arrived", 0)
        if count >= _BROKEN:
            self._shared = UnavailableError(self._store.get("fault").decode())
            raise self._shared

    def _watch(self, last_beats: dict[int, tuple[int, float]], waited: float) -> list[int]:
        """Return the absent ranks that follow this one, and post a fault if one cannot come."""
        absent = []
        for distance in range(1, self.size):
            rank = (self.rank + distance) % self.size
            beat = _Beat(0, 0, {}, False)
            if self._store.check([f"beat/{rank}"]):
                beat = _Beat(*json.loads(self._store.get(f"beat/{rank}")))
            if beat.arrivals >= self._arrivals:
                break
            absent.append(rank)
            if rank not in last_beats or last_beats[rank][0] != beat.tick:
                last_beats[rank] = beat.tick, time.monotonic()
            fault = self._fault(beat, time.monotonic() - last_beats[rank][1], waited)
            if fault is not None:
                self._store.set(
                    "fault", f"rank {self.rank} called {self._call}, but rank {rank} {fault}"
                )
                self._store.add("arrived", _BROKEN)
                break
        return absent

    def _fault(self, beat: _Beat, silent: float, waited: float) -> str | None:
        """Say why the rank with this beat will never arrive, or return None if it may."""
        if beat.has_left:
            return "has closed its Checkpointer, as after an exception"
        if silent > DEAD_SECONDS:
            return f"has shown no sign of life for {silent:.0f} s"
        if self._is_starting and waited > ALONE_SECONDS:
            own = collective_counts()
            if any(count > own.get(group, count) for group, count in beat.collectives.items()):
                return "went on to a later collective. Every rank must make the call."
        return None

    def _post_beat(self, tick: int) -> None:
        beat = _Beat(tick, self._arrivals, collective_counts(), self._has_left.is_set())
        with contextlib.suppress(RuntimeError):  # the store, or a process group, is gone
            self._store.set(f"beat/{self.rank}", json.dumps(beat))


def _beat(reference: "weakref.ref[PatientRanks]", has_left: threading.Event) -> None:
    tick = 0
    while not has_left.wait(BEAT_SECONDS) and (ranks := reference()) is not None:
        tick += 1
        ranks._post_beat(tick)
        del ranks


def _stop(thread: threading.Thread, has_left: threading.Event) -> None:
    """End the beats. A daemon thread that is inside torch when Python exits aborts the process."""
    has_left.set()
    if thread is not threading.current_thread():
        thread.join(5 * BEAT_SECONDS)
