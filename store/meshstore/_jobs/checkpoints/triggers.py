"""Decides when a training loop should save out of turn: on a signal, or when it is time."""

import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

from meshstore._arguments import check_seconds
from meshstore._jobs.ranks import Ranks
from meshstore_core.errors import InvalidTypeError, InvalidValueError


class Triggers:
    """The `signals` and `minutes` arguments of a `Checkpointer`.

    Attributes:
        is_preempted: Whether `is_due` has found that some rank got a signal.
    """

    def __init__(self, signals: Iterable[int], minutes: float | None) -> None:
        try:
            self._signals = [signal.Signals(number) for number in signals]
        except (TypeError, ValueError):
            raise InvalidTypeError(
                f"signals must be a list such as [signal.SIGTERM], got {signals!r:.80}"
            ) from None
        if self._signals and threading.current_thread() is not threading.main_thread():
            raise InvalidValueError(
                "only Python's main thread can handle signals, so make a Checkpointer that "
                "has signals= there"
            )
        self._seconds = None if minutes is None else 60 * check_seconds("minutes", minutes)
        self._previous: dict[int, Any] = {}
        self._signal_count = self._answered = self._reported = 0
        self._last_save = time.monotonic()
        self.is_preempted = False

    def install(self) -> None:
        for number in self._signals:
            self._previous.setdefault(number, signal.signal(number, self._handle))

    def uninstall(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_due(self, ranks: Ranks) -> bool:
        """Return the same answer on every rank, although signals and clocks differ between them."""
        if not self._signals and self._seconds is None:
            return False
        self._reported = self._signal_count
        is_time = self._seconds is not None and time.monotonic() - self._last_save >= self._seconds
        answers = ranks.gather((self._reported > self._answered, is_time))
        self.is_preempted |= any(has_signal for has_signal, _ in answers)
        return any(map(any, answers))

    def note_save(self) -> None:
        """A signal that `is_due` has not reported yet stays, so that the loop still hears of it."""
        self._answered, self._last_save = self._reported, time.monotonic()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signal_count += 1
        previous = self._previous.get(number)
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)
