"""Keeps all ranks of a generator on the same version of a key, while the trainer puts new ones.

The invariant: `update` returns only when every rank's model holds one whole version, or has never
been written to. An update runs in rounds of three phases. The ranks share their results after each
phase and decide from those alone, so they all take the same branch.

1. Rank 0 waits for a version that the ranks do not have, pins it, and sends its `Mark` to the
   others. It waits a few seconds at most, so that their collective does not time out.
2. Every rank pins that version too, and compares marks. The number alone would not do, since a
   rollback or a restarted store uses numbers again.
3. Every rank reads it.

If phase 2 or 3 fails on any rank, rank 0 asks whether the store still has the version. If it does,
the failure is a real error, such as mismatched names, and all ranks raise it. If it does not, a new
round begins. A new round also begins while a rollback has given one number to two versions, which
lasts until the last pin on the older one is released.
"""

import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch.distributed as dist

from meshstore._api.state_dicts import get_state_dict
from meshstore._arguments import DEFAULT_STORE, check_key, check_seconds
from meshstore._jobs.ranks import Ranks
from meshstore._state.matching import Strictness
from meshstore._state.objects import Stateful
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import RETRY_SECONDS, Mark, Watcher, Whereabouts, pin
from meshstore._tensors.get.names import NameMapping
from meshstore._tensors.values.naming import NamingErrors
from meshstore_core.errors import (
    ConflictError,
    DataLostError,
    InvalidTypeError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from meshstore_core.schema import label

logger = logging.getLogger("meshstore")

ROUND_SECONDS = 5.0  # the longest that the other ranks wait for rank 0 in one collective
# A version may vanish while it is read. This many rounds follow at once, even past the timeout.
# Later ones pause first, and stop at the timeout.
QUICK_TRIES = 4


class _PhaseResult(NamedTuple):
    """How phase 2 or 3 ended on one rank."""

    has_failed: bool
    is_lost: bool
    is_ambiguous: bool
    may_have_written: bool


class Follower:
    """Keeps a generator's model on the newest version of a state dict, on all its ranks at once.

    Two ranks that each asked for the newest version could get different ones. So **every rank of
    the generator makes a `Follower`,** and they call `update` together. They agree on a version by
    sending a few bytes over their process group, and each then reads its own shards.

    A follower that is slower than the trainer skips versions, and never makes the trainer wait. It
    carries on by itself if the key is deleted and put again with lower numbers. It also carries on
    after the store restarts, if `connect` was given the store's name or its address file.
    `meshstore stat` and `meshstore top` show which version each rank holds, and for how long.

    Args:
        key: The key under which the trainer publishes. It need not exist yet.
        group: The process group whose ranks must hold the same version. By default that is all
            ranks, or this process alone if there is no process group.
        store_name: The store that holds the key.

    Raises:
        InvalidTypeError: `group` is not a process group that this rank belongs to.

    Example:
        >>> trainer, generator = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
        >>> ts.Publisher("policy").publish(trainer, 10)  # in the trainer's job
        >>> follower = ts.Follower("policy")  # in the generator's job
        >>> follower.update(generator)  # waits for the first version
        10
        >>> torch.equal(generator.weight, trainer.weight)
        True
    """

    def __init__(
        self, key: str, group: dist.ProcessGroup | None = None, *, store_name: str = DEFAULT_STORE
    ) -> None:
        self._key = check_key(key)
        self._store_name = store_name
        self._watcher = Watcher(store_name, self._key)
        self._group = group
        Ranks(group)  # only to check it, as the default group may not exist until `update`
        self._loaded: Mark | None = None
        self._seen: Mark | None = None  # the last version that was loaded, or skipped as lost
        self._is_mixed = False  # whether a failed read may have overwritten part of the model
        self._whereabouts = Whereabouts(store_name, self._key)
        weakref.finalize(self, self._whereabouts.withdraw).atexit = False

    @property
    def version(self) -> int | None:
        """The number of the version that the model holds, which is the same on all ranks.

        It is None before the first update, and after an update that failed halfway.
        """
        return None if self._loaded is None else self._loaded.version

    def update(
        self,
        model: Mapping[Any, Any] | Stateful,
        timeout: float | None = None,
        mapping: NameMapping | None = None,
        *,
        strict: Strictness = True,
    ) -> int | None:
        """Wait for a version other than the one last loaded, and fill `model` with the newest.

        Every rank of the group must call it, and all get the same result. If one rank raises, all
        do. Whenever it returns, the model is whole: it is never left as a mix of two versions
        without an error. A version that was lost with its volume is skipped.

        Args:
            model: A module or a state dict, sharded in any way or not at all. Pass a module itself
                and not its `state_dict()`, so that its load hooks run.
            timeout: How many seconds to wait for a new version. With 0 it only checks for one,
                which suits the time between two batches. By default it waits for ever.
            mapping: Says which stored entries make each of the model's, where the names differ. See
                `get_state_dict`.
            strict: Whether the model's names must match the stored ones. See `get_state_dict`.

        Returns:
            The number of the version that was loaded. If nothing new came in time it is None, and
            the model is unchanged.

        Raises:
            MismatchError: The model's names differ from the stored ones.
            InvalidTypeError: `model` is None or an empty dict, so there is nothing to fill.
            UnavailableError: The store has stopped and cannot be found again. Or a read failed
                halfway and no other version came in time: then do not use the model until an
                `update` has returned a number.

        Example:
            >>> model, follower = {"weight": torch.zeros(2)}, ts.Follower("actor")
            >>> print(follower.update(model, timeout=0))  # nothing has been put yet
            None
            >>> for step in (1, 2, 3):
            ...     _ = ts.put_state_dict({"weight": torch.full((2,), float(step))}, "actor")
            >>> follower.update(model, timeout=0)  # skips to the newest
            3
            >>> model, follower.version
            ({'weight': tensor([3., 3.])}, 3)
        """
        ranks, started, tries = Ranks(self._group), time.monotonic(), 0

        def find_next() -> tuple[Mark | None, bool]:
            """Phase 1. Return the mark of a new version, if any, and whether the time is up."""
            _check_model(model)
            limit = math.inf if timeout is None else check_seconds("timeout", timeout)
            left = max(0.0, started + limit - time.monotonic())
            if ranks.rank:
                return None, False
            if tries >= QUICK_TRIES:
                if not left:
                    return None, True
                time.sleep(min(left, RETRY_SECONDS))
            waiting = self._watcher.pin_next(self._seen, min(left, ROUND_SECONDS))
            if (pinned := bridge.call(waiting)) is None:
                return None, left <= ROUND_SECONDS
            pins.callback(pinned.release_now)
            return pinned.mark, False

        def read(version: int) -> None:
            call = get_state_dict(
                self._key, model, strict, self._store_name, mapping=mapping, version=version
            )
            bridge.block(call)

        while True:
            if self._loaded is None:  # so that it shows while it waits
                self._whereabouts.report(None)
            with NamingErrors([self._key]), ExitStack() as pins:
                pins.callback(lambda: self._whereabouts.report(self._loaded))
                mark, has_timed_out = ranks.each(find_next)[0]
                if mark is not None and self._load(ranks, mark, read, pins):
                    return mark.version
            if mark is not None and (tries := tries + 1) == 1:
                logger.warning(
                    "%s: version %d cannot be read, so looking for the newest version again",
                    label(self._key),
                    mark.version,
                )
            if has_timed_out and self._is_mixed:
                raise UnavailableError(
                    f"{label(self._key)}: an update failed halfway, and no other version arrived "
                    "in time. The model may be a mix of two versions. Do not use it until a later "
                    "call to update has returned a version number."
                )
            if has_timed_out:
                return None

    def _load(self, ranks: Ranks, mark: Mark, read: Callable[[int], None], pins: ExitStack) -> bool:
        """Phases 2 and 3. Return False if the version cannot be read, so a new round is needed."""

        def pin_same_version() -> None:
            pinned = bridge.call(pin(self._store_name, self._key, mark.version))
            pins.callback(pinned.release_now)
            if pinned.mark != mark:
                raise NotFoundError(
                    f"this rank and rank 0 see different values as version {mark.version}. "
                    "Connect all ranks to the same store."
                )

        if not self._on_all_ranks(ranks, mark, pin_same_version, writes=False):
            return False
        if not self._on_all_ranks(ranks, mark, lambda: read(mark.version), writes=True):
            return False
        self._loaded, self._seen, self._is_mixed = mark, mark, False
        return True

    def _on_all_ranks(
        self, ranks: Ranks, mark: Mark, work: Callable[[], None], writes: bool
    ) -> bool:
        """Run one phase on every rank, and return whether it succeeded on all of them.

        It raises on all ranks if it failed although the version is still readable. `writes` says
        whether `work` writes to the model.
        """
        before, failure = (self._loaded, self._seen, self._is_mixed), None
        if writes:  # Set first, so that it holds if Ctrl-C or a dead rank interrupts the read.
            self._loaded, self._seen, self._is_mixed = None, None, True
        try:
            work()
        except Exception as error:
            failure = error
        is_lost, is_ambiguous = (isinstance(failure, e) for e in (DataLostError, ConflictError))
        outcome = _PhaseResult(
            failure is not None, is_lost, is_ambiguous, _may_have_written(failure)
        )
        outcomes = ranks.gather(outcome)
        if not any(result.has_failed for result in outcomes):
            return True
        if not any(result.may_have_written for result in outcomes):
            self._loaded, self._seen, self._is_mixed = before
        if any(result.is_lost for result in outcomes):
            self._seen = mark
        elif any(result.is_ambiguous for result in outcomes):
            return False
        elif ranks.first(lambda: bridge.call(self._watcher.has(mark))):
            with ranks.together():
                if failure is not None:
                    raise failure
        return False


def _check_model(model: object) -> None:
    # Given one of these, a get would return a new state dict and leave the model unchanged.
    if model is None or (isinstance(model, Mapping) and not len(model.keys())):
        raise InvalidTypeError(f"update takes a module or a state dict to fill, not {model!r}")


def _may_have_written(failure: Exception | None) -> bool:
    """Whether a read that ended with `failure`, or with none, may have changed the model."""
    return not (isinstance(failure, StoreError) and failure.has_written is False)
