"""Keeps the ranks of a generator on one version of a key, as the newest changes.

An update runs in rounds, and every rank takes the same turns, as each turn follows from what all
ranks were just told:

1. Rank 0 waits for a version that the ranks do not have, pins it, and names it to the others. It
   waits a few seconds at most, so that no collective runs into its own timeout.
2. Every rank pins that version too, and makes sure that it is the same one. A number alone does not
   show that, since a rollback or a restarted store uses numbers again.
3. Every rank reads it.

If step 2 or 3 fails anywhere, rank 0 asks whether the store still has the version. If it has, the
fault is the caller's to hear of. If not, there is a new round. There is one too while a rollback
has given the number to two versions, which lasts until the older one's last pin goes.

The invariant: `update` returns only while every rank's model holds one whole version, or has never
been written to.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch.distributed as dist

from meshstore_core.errors import (
    ConflictError,
    DataLostError,
    InvalidTypeError,
    MismatchError,
    NotFoundError,
    UnavailableError,
)
from meshstore_core.schema import label

from .._api.state_dicts import get_state_dict
from .._arguments import DEFAULT_STORE, check_key, check_seconds
from .._client import bridge
from .._client.following import RETRY_SECONDS, Mark, Watcher, pin
from .._get.matching import Strictness
from .._get.names import NameMapping
from .._values.naming import NamingErrors
from .._values.tree import Stateful
from ._ranks import Ranks

logger = logging.getLogger("meshstore")

ROUND_SECONDS = 5.0
QUICK_TRIES = 4  # of versions that go as they are read; further tries pause, and heed the timeout


class _Outcome(NamedTuple):
    """Of one step on one rank."""

    has_failed: bool
    is_lost: bool
    is_ambiguous: bool
    may_have_written: bool


class Follower:
    """Loads the newest version of a state dict into a generator's model, on all its ranks at once.

    A slow follower skips versions, and never makes the trainer wait. It goes on by itself after
    the key is deleted and put again with lower numbers, and after a restart of a store that was
    joined by its name or its address file.

    Args:
        key: The state dict that the trainer puts.
        group: The ranks that must agree. By default all of them, or this process alone if there
            is no process group. Each makes a follower, and they call `update` together.

    Example::

        follower = ts.Follower("policy")
        follower.update(model)  # waits for the first version
        while True:
            rollouts = generate(model)
            follower.update(model, timeout=0)  # takes a newer one, if there is one
    """

    def __init__(
        self, key: str, group: dist.ProcessGroup | None = None, *, store_name: str = DEFAULT_STORE
    ) -> None:
        self._key = check_key(key)
        self._store_name = store_name
        self._watcher = Watcher(store_name, self._key)
        self._group = group
        Ranks(group)  # checks it; the default group may be made later
        self._version: int | None = None
        self._seen: Mark | None = None  # loaded, or passed over
        self._is_torn = False

    @property
    def version(self) -> int | None:
        """That of the last update. None before the first, and after one that failed halfway."""
        return self._version

    def update(
        self,
        model: Mapping[Any, Any] | Stateful,
        timeout: float | None = None,
        mapping: NameMapping | None = None,
        *,
        strict: Strictness = True,
    ) -> int | None:
        """Wait for a version other than the last one loaded, and fill `model` with it.

        Every rank of the group must call it, and all get the same result. If any raises, all do.

        Args:
            model: A module or a state dict, in any layout. Each rank reads only its own shards.
            timeout: Seconds to wait for a new version. 0 only looks, and None waits for ever.
            mapping, strict: As for `get_state_dict`.

        Returns:
            The version's number. None if nothing new came in time, and then `model` is unchanged.

        Raises:
            MismatchError: The model's names differ from the stored ones.
            UnavailableError: The store is gone and cannot be found again; or it went during a
                read, and no other version came in time. Do not use the model until an `update`
                has returned a number.
        """
        ranks, started, tries = Ranks(self._group), time.monotonic(), 0

        def look() -> tuple[Mark | None, bool]:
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
            if (pinned := bridge.block(bridge.run(waiting))) is None:
                return None, left <= ROUND_SECONDS
            pins.callback(pinned.release_now)
            return pinned.mark, False

        def read(version: int) -> None:
            call = get_state_dict(
                self._key, model, strict, self._store_name, mapping=mapping, version=version
            )
            bridge.block(call)

        while True:
            with NamingErrors([self._key]), ExitStack() as pins:
                mark, is_late = ranks.each(look)[0]
                if mark is not None and self._load(ranks, mark, read, pins):
                    return mark.version
            if mark is not None and (tries := tries + 1) == 1:
                what = label(self._key)
                logger.warning("%s: version %d cannot be read; looking again", what, mark.version)
            if is_late and self._is_torn:
                raise UnavailableError(
                    f"{label(self._key)}: an update failed halfway, and no other version has come. "
                    "The model is a mix of two versions: call update until it returns a number."
                )
            if is_late:
                return None

    def _load(self, ranks: Ranks, mark: Mark, read: Callable[[int], None], pins: ExitStack) -> bool:
        """Steps 2 and 3. False if the version has gone."""

        def pin_same() -> None:
            pinned = bridge.block(bridge.run(pin(self._store_name, self._key, mark.version)))
            pins.callback(pinned.release_now)
            if pinned.mark != mark:
                raise NotFoundError(
                    f"version {mark.version} here is not rank 0's. Connect all ranks to one store."
                )

        if not self._step(ranks, mark, pin_same, writes=False):
            return False
        if not self._step(ranks, mark, lambda: read(mark.version), writes=True):
            return False
        self._version, self._seen, self._is_torn = mark.version, mark, False
        return True

    def _step(self, ranks: Ranks, mark: Mark, work: Callable[[], None], writes: bool) -> bool:
        before, failure = (self._version, self._seen, self._is_torn), None
        if writes:  # this stands if Ctrl-C or a dead rank ends the step
            self._version, self._seen, self._is_torn = None, None, True
        try:
            work()
        except Exception as error:
            failure = error
        is_lost, is_ambiguous = (isinstance(failure, e) for e in (DataLostError, ConflictError))
        outcome = _Outcome(failure is not None, is_lost, is_ambiguous, _may_have_written(failure))
        outcomes = ranks.gather(outcome)
        if not any(each.has_failed for each in outcomes):
            return True
        if not any(each.may_have_written for each in outcomes):
            self._version, self._seen, self._is_torn = before
        if any(each.is_lost for each in outcomes):
            self._seen = mark
        elif any(each.is_ambiguous for each in outcomes):
            return False
        elif ranks.first(lambda: bridge.block(bridge.run(self._watcher.has(mark)))):
            with ranks.together():
                if failure is not None:
                    raise failure
        return False


def _check_model(model: object) -> None:
    # A get would take these to mean "read it anew", and fill nothing.
    if model is None or (isinstance(model, Mapping) and not len(model.keys())):
        raise InvalidTypeError(f"update takes a module or a state dict to fill, not {model!r}")


def _may_have_written(failure: Exception | None) -> bool:
    """A get makes its checks first, and says so if it fails after them."""
    is_checked = isinstance(failure, MismatchError | DataLostError | ConflictError)
    return not is_checked or "destination is undefined" in str(failure)
