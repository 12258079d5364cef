"""Checks that a framework still has the methods that an integration replaces.

Most of those are private, so any release may change them. An override that no longer fits would
fail at the first save, hours into a run, and one that is no longer called would fail in silence.
"""

import inspect
from collections.abc import Iterable, Mapping
from importlib import metadata
from types import CodeType

from meshstore_core.errors import InvalidValueError


def check_overrides(
    package: str,
    tested: str,
    owner: type,
    methods: Mapping[str, str],
    callers: Iterable[type] = (),
) -> None:
    """Raise unless the methods have the parameters that they had, and are still called.

    Args:
        package: The framework's name, as pip knows it.
        tested: The release of it that the integration was tested with.
        owner: The framework's class that has the methods.
        methods: Each method's parameters, as in `{"_save_checkpoint": "self, model, trial"}`.
        callers: The framework's classes, in one of which each method must be called. With none,
            that is not checked.
    """
    called = set[str]().union(*map(_names_used_by, callers))
    changes = []
    for name, expected in methods.items():
        method = getattr(owner, name, None)
        if not callable(method):
            changes.append(f"{owner.__name__}.{name} is gone")
        elif (parameters := ", ".join(inspect.signature(method).parameters)) != expected:
            changes.append(f"{owner.__name__}.{name} takes ({parameters}), not ({expected})")
        elif called and name not in called:
            changes.append(f"{owner.__name__}.{name} is no longer called")
    if changes:
        raise InvalidValueError(
            f"{package} {metadata.version(package)} has changed what meshstore replaces: "
            f"{'; '.join(changes)}. Install {package}=={tested}, with which this release of "
            "meshstore was tested, or a newer meshstore."
        )


def _names_used_by(caller: type) -> set[str]:
    """Return the attributes that a class's methods mention, in nested functions too."""
    codes = []
    for _, function in inspect.getmembers_static(caller, inspect.isfunction):
        codes.append(inspect.unwrap(function).__code__)
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return names
