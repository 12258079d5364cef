"""Keeps the store's own ops from torch's modes, and shows its calls to the profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import _disable_current_modes

_NO_MODES = nullcontext()


def plain_torch() -> AbstractContextManager[None]:
    """Hide torch ops from this thread's modes. Never await inside: other tasks would lose them."""
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        return _without_modes()
    return _NO_MODES


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Free unless a profiler is running."""
    is_on = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if is_on else _NO_MODES


@contextmanager
def _without_modes() -> Iterator[None]:
    count = torch._C._len_torch_function_stack()
    function_modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(function_modes):
            torch._C._push_on_torch_function_stack(mode)
