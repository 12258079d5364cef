"""Opt-in log output. Importing meshstore configures no logger."""

import logging
import os
import sys
import time
from typing import Any

from meshstore_core.errors import InvalidValueError

__all__ = ["LatencyTracker", "init_logging"]


def init_logging() -> None:
    """Log to stdout at the level in `TORCHSTORE_LOG_LEVEL`, by default INFO, as TorchStore does."""
    name = os.environ.get("TORCHSTORE_LOG_LEVEL", "").strip().upper() or "INFO"
    level = int(name) if name.isdecimal() else logging.getLevelNamesMapping().get(name)
    if level is None:
        raise InvalidValueError(
            f"TORCHSTORE_LOG_LEVEL={name} is no level; use DEBUG, INFO or ERROR"
        )
    root = logging.getLogger()
    root.setLevel(level)
    if not any(getattr(handler, "stream", None) is sys.stdout for handler in root.handlers):
        root.addHandler(logging.StreamHandler(sys.stdout))


class LatencyTracker:
    """TorchStore's stopwatch. It logs to the `meshstore` logger, at DEBUG."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._started = self._last_step = time.perf_counter()

    def track_step(self, step_name: str, tensor: Any = None) -> None:
        """Log the time since the last step and, given the tensor that was moved, the rate."""
        before, self._last_step = self._last_step, time.perf_counter()
        _log_time(f"{self.name}:{step_name}", self._last_step - before, tensor)

    def track_e2e(self, tensor: Any = None) -> None:
        """As `track_step`, for the time since the tracker was made."""
        _log_time(self.name, time.perf_counter() - self._started, tensor)


def _log_time(what: str, seconds: float, tensor: Any) -> None:
    rate = f" ({tensor.nbytes / seconds / 1e9:.2f} GB/s)" if tensor is not None and seconds else ""
    logging.getLogger("meshstore").debug("%s took %.6f s%s", what, seconds, rate)
