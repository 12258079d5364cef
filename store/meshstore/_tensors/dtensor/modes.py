"""The store's dealings with torch's dispatch modes, function modes and profiler.

A caller may have a mode active, such as `FakeTensorMode` or `torch.device("meta")`. It must not
apply to the tensors that the store itself allocates and copies, which `plain_torch` ensures.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshstore_core.planner.strided import View

from . import private
from .wrappers import is_wrapper

_NO_MODES = nullcontext()


def plain_torch() -> AbstractContextManager[None]:
    """Suspend this thread's modes. Never await inside, or other tasks would lose them too."""
    return _without_modes() if has_modes() else _NO_MODES


def has_modes() -> bool:
    return bool(private.dispatch_modes() or private.function_modes())


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Show the block in torch's profiler. It costs nothing unless a profiler is running."""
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


aten = torch.ops.aten

# The ops that set elements. `mul_` and the like need the old values, so they initialize nothing.
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten.index_put_, aten.index_copy_}


class WriteCounter(TorchDispatchMode):
    """A mode that counts the elements which are written to each tensor.

    A view that is written twice counts once, but different views that overlap are added up.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Torch keeps one Python object for each storage, so its views all find the same entry.
        self._views = WeakKeyDictionary[torch.UntypedStorage, set[View]]()

    def count(self, tensor: torch.Tensor) -> int:
        """Return how many elements of the tensor's storage were written."""
        return sum(prod(view.shape) for view in self._views.get(tensor.untyped_storage(), ()))

    def count_by_row(self, tensor: torch.Tensor) -> list[int]:
        """`count` for each index of the first dim, of a tensor that is packed."""
        counts, row_size = [0] * len(tensor), tensor[0].numel()
        for shape, strides, offset in self._views.get(tensor.untyped_storage(), ()):
            rows = shape[0] if strides[:1] == (row_size,) else 1
            for row in range(rows):
                counts[offset // row_size + row] += prod(shape) // rows
        return counts

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        target = args[0] if op.overloadpacket in _OVERWRITES else None
        if target is not None and target.numel() and not is_wrapper(target):
            view = View(tuple(target.shape), target.stride(), target.storage_offset())
            self._views.setdefault(target.untyped_storage(), set()).add(view)
        return op(*args, **(kwargs or {}))
