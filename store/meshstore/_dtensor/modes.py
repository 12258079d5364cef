"""Keeps the store's own ops from torch's modes, and shows its calls to the profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from . import private

_NO_MODES = nullcontext()


def plain_torch() -> AbstractContextManager[None]:
    """Hide torch ops from this thread's modes. Never await inside: other tasks would lose them."""
    if private.dispatch_modes() or private.function_modes():
        return _without_modes()
    return _NO_MODES


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Free unless a profiler is running."""
    is_on = private.SEES_PROFILER and torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if is_on else _NO_MODES


@contextmanager
def _without_modes() -> Iterator[None]:
    function_modes = [private.pop_function_mode() for _ in range(private.function_modes())]
    try:
        with private.without_dispatch_modes():
            yield
    finally:
        for mode in reversed(function_modes):
            private.push_function_mode(mode)
