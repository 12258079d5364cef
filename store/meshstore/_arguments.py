"""Checks of the callers' arguments. Each returns the value in the form that the store uses."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from operator import index
from typing import Any, TypeGuard

from meshstore_core.addresses import DEFAULT_STORE as DEFAULT_STORE
from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.limits import MAX_KEY_BYTES, MAX_VERSION

_SIZE = re.compile(r"(\d+(?:[,_]\d{3})*(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", re.I)


def check_key(key: object, what: str = "a key") -> str:
    """The key as a plain `str`, even if the caller passed a subclass such as a `StrEnum`."""
    if type(key) is str and len(key) <= MAX_KEY_BYTES and key.isascii():
        return key
    if not isinstance(key, str):
        raise InvalidTypeError(f"{what} must be a string, got {type(key).__name__} {key!r:.80}")
    try:
        size = len(key) if key.isascii() else len(key.encode())
    except UnicodeEncodeError:
        raise InvalidValueError(
            f"{what} must be valid Unicode, but {key!r:.80} has surrogate characters"
        ) from None
    if size > MAX_KEY_BYTES:
        raise InvalidValueError(
            f"{what} is too long: {key[:40]!r}... has {size} bytes; the limit is {MAX_KEY_BYTES}"
        )
    return str.__str__(key)


def check_store_name(name: object) -> str:
    """The name by which a store is known. TorchStore spells the default one in lower case."""
    checked = check_key(name, "store_name")
    return DEFAULT_STORE if checked == "torchstore" else checked


def is_key(key: object) -> TypeGuard[str]:
    try:
        check_key(key)
    except StoreError:
        return False
    return True


def check_keys(keys: Any) -> list[str]:
    """The keys in their given order, without repeats."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidTypeError(f"expected a list of keys, got {keys!r:.80}")
    return list(dict.fromkeys(map(check_key, keys)))


def check_version(version: object, name: str = "version") -> int | None:
    return None if version is None else check_count(name, version, least=0)


def check_count(name: str, value: Any, least: int = 1) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} must be an int, got {value!r:.80}") from None
    if not least <= number <= MAX_VERSION:
        raise InvalidValueError(f"{name} must be from {least} to 2**62, got {number}")
    return number


def check_port(name: str, port: object, least: int = 0) -> int:
    if (number := check_count(name, port, least)) > 65_535:
        raise InvalidValueError(f"{name} must be at most 65535, got {number}")
    return number


def check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidTypeError(f"{name} must be a number of seconds, got {value!r:.80}")
    if math.isnan(value) or value < 0:
        raise InvalidValueError(f"{name} must be 0 or more seconds, got {value}")
    return float(value)


def parse_size(name: str, size: object) -> int:
    """Bytes, from an int or from text: "8GB" is 8 * 1000**3 and "8GiB" is 8 * 1024**3."""
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if not isinstance(size, str):
        return check_count(name, size, least=0)
    match = _SIZE.fullmatch(size.strip())
    if match is None:
        raise InvalidValueError(
            f'{name}={size!r} is not a valid size; write it like "8GiB" or "500 MB"'
        )
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    scale = (1024 if binary else 1000) ** power
    return check_count(name, int(Decimal(re.sub("[,_]", "", number)) * scale), least=0)
