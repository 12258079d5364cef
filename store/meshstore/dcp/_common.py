"""Helpers for DCP's planners and futures, shared by the writer and the reader."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.futures import Future

from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Path, label

CheckpointId = str | os.PathLike[str]
# The store bypasses these methods, so a planner's overrides of them would be silently ignored.
_BYPASSED_HOOKS = (
    *("create_local_plan", "create_global_plan", "finish_plan"),
    *("resolve_data", "lookup_object", "transform_object"),
    *("load_bytes", "resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"),
)


def plain_planner(key: str, planner: object, default: type) -> Any:
    """Return `planner` if it handles data as DCP's `default` planner does, and otherwise raise."""
    problem = f"does not derive from {default.__name__}"
    if isinstance(planner, default):
        changed = []
        for hook in filter(partial(hasattr, default), _BYPASSED_HOOKS):
            if getattr(type(planner), hook) is not getattr(default, hook):
                changed.append(hook)
        if not changed:
            return planner
        problem = f"overrides {', '.join(changed)}"
    raise InvalidTypeError(
        f"{label(key)}: {type(planner).__name__} {problem}. The store copies the state dict's "
        "entries itself, and would ignore the planner's handling of them. Subclass "
        f"{default.__name__}, and change the state dict only in set_up_planner."
    )


def nested(leaves: Mapping[Path, object]) -> dict[Any, Any]:
    """Build nested dicts from a mapping of path to value."""
    root: dict[Any, Any] = {}
    for (*parents, last), value in leaves.items():
        container = root
        for name in parents:
            container = container.setdefault(name, {})
        container[last] = value
    return root


def done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
