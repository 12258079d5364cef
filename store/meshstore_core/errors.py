"""Every error derives from `StoreError` and from the builtin that a caller would expect.

Each takes one argument, its message, so that it crosses processes as a name and a string.
"""


class StoreError(RuntimeError):
    """The base of every error that meshstore raises."""


class NotFoundError(StoreError, KeyError):
    """A key, entry or version is missing, incomplete or dropped."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it


class DataLostError(NotFoundError):
    """Every volume that held some of a version's bytes has died."""


class InvalidValueError(StoreError, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(StoreError, TypeError):
    """An argument has a type that the store does not take."""


class ConflictError(InvalidValueError):
    """A put does not fit the other parts of its version, or the key's earlier versions."""


class MismatchError(InvalidValueError):
    """A strict get found names on one side only. `missing` and `unexpected` list them all."""

    missing: list[str]
    unexpected: list[str]


class MismatchWarning(UserWarning):
    """A get with `strict=False` may not have read what its caller meant.

    `missing` lists the names that the store lacks, and `unexpected` those that were not read.
    """

    missing: list[str]
    unexpected: list[str]


class StoreFullError(StoreError, MemoryError):
    """A volume has no room, or a key has too many pending versions."""


class DeadlineError(StoreError, TimeoutError):
    """A call made no progress for the store's timeout, or `wait` reached the caller's."""


class UnavailableError(StoreError, ConnectionError):
    """The store, or one of its processes, cannot be reached."""


class CheckpointError(InvalidValueError):
    """A checkpoint is damaged, or a path or value cannot be part of one."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is missing."""


class DiskError(StoreError, OSError):
    """The file system refused a read or a write. `errno` says why."""


class VolumeLostError(UnavailableError):
    """Asks a writer to write its bytes again, to the volumes that now run."""


class UnknownSchemaError(StoreError):
    """Asks the client to send a description in full. Users never see it."""


_BY_NAME = {
    error.__name__: error
    for error in (
        NotFoundError,
        DataLostError,
        InvalidValueError,
        InvalidTypeError,
        ConflictError,
        StoreFullError,
        DeadlineError,
        UnavailableError,
        VolumeLostError,
        UnknownSchemaError,
    )
}


def error_to_data(error: Exception) -> tuple[str, str]:
    if isinstance(error, StoreError):
        names = (base.__name__ for base in type(error).__mro__)
        return next((name for name in names if name in _BY_NAME), "StoreError"), str(error)
    return StoreError.__name__, f"internal error in the store: {error!r}"


def error_from_data(name: str, message: str) -> StoreError:
    return _BY_NAME.get(name, StoreError)(message)
