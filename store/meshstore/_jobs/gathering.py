"""The one collective that meshstore uses: an all-gather of small values.

It stands in for `dist.all_gather_object`, which runs whatever pickle arrives. Here a message can
build only plain data (see `values/plain.py`), and our own named tuples and errors. A short message
also takes one collective and not two, which shortens the stall of a save.
"""

import io
import pickle
import sys
from typing import Any

import torch
import torch.distributed as dist

from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.private import collective_device
from meshstore._tensors.values.objects import PlainPickler, PlainUnpickler
from meshstore._tensors.values.plain import NotPlainError
from meshstore_core.errors import InvalidTypeError, StoreError

FIRST_ROUND_BYTES = 512  # for each rank: its message's length, and as much of it as fits
LENGTH_BYTES = 8


def all_gather(group: dist.ProcessGroup, value: object) -> list[Any]:
    """Return each rank's value, in rank order."""
    with plain_torch():
        message = _encode(value)
        framed = len(message).to_bytes(LENGTH_BYTES) + message
        frames = _all_gather_bytes(group, framed, FIRST_ROUND_BYTES)
        longest = LENGTH_BYTES + max(int.from_bytes(frame[:LENGTH_BYTES]) for frame in frames)
        if longest > FIRST_ROUND_BYTES:
            frames = _all_gather_bytes(group, framed, longest)
        # A pickle marks its own end, so the padding is never read.
        return [_Unpickler(io.BytesIO(frame[LENGTH_BYTES:])).load() for frame in frames]


def is_ours(kind: type) -> bool:
    """Whether a class is one of our named tuples or errors, which a message may hold."""
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_defined_here = kind.__module__.partition(".")[0] in ("meshstore", "meshstore_core")
    return is_defined_here and (is_record or issubclass(kind, StoreError))


def _all_gather_bytes(group: dist.ProcessGroup, data: bytes, size: int) -> list[bytes]:
    """Gather the first `size` bytes of each rank's data, padded with zeros."""
    padded = bytearray(data[:size].ljust(size, b"\0"))
    own = torch.frombuffer(padded, dtype=torch.uint8).to(collective_device(group))
    gathered = own.new_empty(group.size(), size)
    dist.all_gather(list(gathered), own, group=group)
    return [row.tobytes() for row in gathered.cpu().numpy()]


def _encode(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, 5).dump(value)
    except NotPlainError as error:
        raise InvalidTypeError(f"ranks exchange only plain data, and {error} is not") from None
    return buffer.getvalue()


class _Pickler(PlainPickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _rebuild:
            return NotImplemented
        if is_ours(kind) and isinstance(value, StoreError):
            return _rebuild, (kind.__module__, kind.__name__, value.args, vars(value))
        if is_ours(kind):
            return _rebuild, (kind.__module__, kind.__name__, tuple(value), {})
        return super().reducer_override(value)


class _Unpickler(PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == _rebuild.__name__:
            return lambda *parts: _rebuild(*parts)  # a new function, as in the base class
        return super().find_class(module, name)


def _rebuild(module: str, name: str, args: tuple[Any, ...], attributes: dict[str, Any]) -> object:
    kind: Any = vars(sys.modules[module])[name]
    if not (isinstance(kind, type) and is_ours(kind)):
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
    value = kind(*args)
    if attributes:
        vars(value).update(attributes)
    return value
