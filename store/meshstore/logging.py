"""Opt-in log output. Importing meshstore configures no logger."""

import logging
import os
import sys

from meshstore_core.errors import InvalidValueError

__all__ = ["init_logging"]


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
