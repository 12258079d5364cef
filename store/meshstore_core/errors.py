"""The errors that meshstore raises.

Each derives from `StoreError` and from the builtin that a caller would expect. Each takes only a
message, so that it can cross between processes as a name and a string.
"""


class StoreError(RuntimeError):
    """The base class of every error that meshstore raises. It is a `RuntimeError`.

    Each subclass also derives from the builtin that fits, so `except KeyError` and `except
    TimeoutError` work as you would expect. The wording of messages may change between releases.

    Attributes:
        has_written: For an error from a get, whether it had begun to fill its destination.

    Example:
        >>> try:
        ...     await ts.get("no such key")
        ... except ts.StoreError as error:
        ...     print(type(error).__name__, isinstance(error, KeyError))
        NotFoundError True
    """

    has_written: bool | None = None


class NotFoundError(StoreError, KeyError):
    """A key, entry or version is missing. It is a `KeyError`.

    A version also counts as missing while it is waiting for some ranks, and once newer versions
    have replaced it. Use `wait` for a version that is still to come, and `keep` or `pin` to hold an
    old one.
    """

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it


class DataLostError(NotFoundError):
    """Some of a version's bytes are lost, because every volume that held them has died.

    It is a `NotFoundError`. Put the value again, or load it from a checkpoint. A store that is
    started with `replicas=2` survives the loss of one volume.
    """


class InvalidValueError(StoreError, ValueError):
    """An argument has the right type but a wrong value or shape. It is a `ValueError`."""


class InvalidTypeError(StoreError, TypeError):
    """An argument has a type or dtype that the call does not accept. It is a `TypeError`."""


class ConflictError(InvalidValueError):
    """A put does not fit the other ranks' parts of its version, or the key's earlier versions.

    It is an `InvalidValueError`. The usual causes are a `version` that was used before, ranks that
    disagree on a shape or dtype, and pipeline stages that put without `writers`.
    """


class MismatchError(InvalidValueError):
    """The destination of a strict get and the stored state dict have different names.

    It is an `InvalidValueError`. If one simple rule explains the difference, the message gives the
    `mapping` to pass.

    Attributes:
        missing: All the names that the destination needs and the store lacks.
        unexpected: All the stored names that the destination lacks.
    """

    missing: list[str]
    unexpected: list[str]


class MismatchWarning(UserWarning):
    """A get with `strict=False` may not have read what you meant it to. It is a `UserWarning`.

    It is issued if no name matches, if both sides have names left over, or if a `mapping` dict
    names something that is not there.

    Attributes:
        missing: The names that the destination needs and the store lacks.
        unexpected: The stored names that were not read.
    """

    missing: list[str]
    unexpected: list[str]


class StoreFullError(StoreError, MemoryError):
    """A volume has no room, or there are too many keys or pending versions. It is a `MemoryError`.

    To make room, delete keys, lower `keep`, or start the store with a higher `capacity`. Pending
    versions pile up when some rank has stopped putting; the message names that rank.
    """


class DeadlineError(StoreError, TimeoutError):
    """A call made no progress for the store's `timeout`, or a wait ran out of time.

    It is a `TimeoutError`.
    """


class UnavailableError(StoreError, ConnectionError):
    """There is no such store, or it cannot be reached. It is a `ConnectionError`."""


class CheckpointError(InvalidValueError):
    """A checkpoint is damaged or not supported, or a path or value cannot be part of one.

    It is an `InvalidValueError`.
    """


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is missing.

    It is a `CheckpointError` and a `FileNotFoundError`.
    """


class DiskError(StoreError, OSError):
    """The file system or the object store refused a read or a write.

    It is an `OSError`, and its `errno` says why.
    """


class VolumeLostError(UnavailableError):
    """A put's volume has died. The client handles it by writing to the volumes that are running."""


class UnknownSchemaError(StoreError):
    """The controller does not know a schema's digest. The client then sends the whole schema."""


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
    """The name and the message under which an error is sent to another process."""
    if isinstance(error, StoreError):
        names = (base.__name__ for base in type(error).__mro__)
        return next((name for name in names if name in _BY_NAME), "StoreError"), str(error)
    return StoreError.__name__, f"internal error in the store: {error!r}"


def error_from_data(name: str, message: str) -> StoreError:
    return _BY_NAME.get(name, StoreError)(message)
