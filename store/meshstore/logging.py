"""Optional log output. Importing meshstore configures no logger."""

import logging
import os
import sys
import time
from typing import Any

from meshstore_core.errors import InvalidValueError

__all__ = ["LatencyTracker", "init_logging"]


def init_logging() -> None:
    """Send this process's log messages to stdout, as TorchStore's function of this name does.

    It configures the root logger, so it affects other libraries' messages too. The level is taken
    from `TORCHSTORE_LOG_LEVEL`, and is `INFO` by default. Call it in each process whose messages
    you want; calling it twice does no harm. If your program sets up logging itself, you do not need
    it: meshstore writes to the logger named `meshstore`.

    Raises:
        InvalidValueError: `TORCHSTORE_LOG_LEVEL` is neither a level's name nor a number.

    Example:
        >>> import logging
        >>> ts.init_logging()
        >>> logging.getLogger("meshstore").isEnabledFor(logging.INFO)
        True
    """
    name = os.environ.get("TORCHSTORE_LOG_LEVEL", "").strip().upper() or "INFO"
    level = int(name) if name.isdecimal() else logging.getLevelNamesMapping().get(name)
    if level is None:
        raise InvalidValueError(
            f"TORCHSTORE_LOG_LEVEL={name} is not a logging level; use DEBUG, INFO, WARNING or ERROR"
        )
    root = logging.getLogger()
    root.setLevel(level)
    if not any(getattr(handler, "stream", None) is sys.stdout for handler in root.handlers):
        root.addHandler(logging.StreamHandler(sys.stdout))


class LatencyTracker:
    """TorchStore's stopwatch, which starts when it is made.

    It logs to the `meshstore` logger at `DEBUG`. To see the messages, set
    `TORCHSTORE_LOG_LEVEL=DEBUG` and call `init_logging`.

    Args:
        name: The text with which each of its messages starts.

    Example:
        >>> from meshstore.logging import LatencyTracker
        >>> tracker = LatencyTracker("sync")
        >>> weight = torch.ones(1024)
        >>> _ = await ts.put("weight", weight)
        >>> tracker.track_step("put", weight)  # logs "sync:put took ... s (... GB/s)"
        >>> tracker.track_e2e()  # logs "sync took ... s"
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._started = self._last_step = time.perf_counter()

    def track_step(self, step_name: str, tensor: Any = None) -> None:
        """Log the time since the previous step, or since the start if this is the first.

        Args:
            step_name: What to call the step in the message.
            tensor: The tensor that the step moved. If it is given, the rate is logged too.
        """
        before, self._last_step = self._last_step, time.perf_counter()
        _log_time(f"{self.name}:{step_name}", self._last_step - before, tensor)

    def track_e2e(self, tensor: Any = None) -> None:
        """Log the time since the tracker was made.

        Args:
            tensor: The tensor that was moved in that time. If it is given, the rate is logged too.
        """
        _log_time(self.name, time.perf_counter() - self._started, tensor)


def _log_time(what: str, seconds: float, tensor: Any) -> None:
    rate = f" ({tensor.nbytes / seconds / 1e9:.2f} GB/s)" if tensor is not None and seconds else ""
    logging.getLogger("meshstore").debug("%s took %.6f s%s", what, seconds, rate)
