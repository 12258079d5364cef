"""Keeps a small file from standing for a huge value.

A pickle can refer to one part many times, and a tensor's strides can repeat its elements. So 2 KB
can spell `x = [x, x]` forty times over, or a tensor of 1 TiB. Real checkpoints do a little of both,
as with an `expand`ed mask, so a checkpoint may grow by a factor, and by a fixed amount on top.
docs/limits.md lists these limits.
"""

import pickle
import pickletools
from typing import IO, NamedTuple

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location

MAX_GROWTH = 64
FREE_TENSOR_BYTES = 1 << 30
FREE_OBJECT_BYTES = 256 << 20
ITEM_BYTES = 64  # about what an item of a container takes in memory; in a file, at least 1


class Allowance:
    """What the contents of some files may still expand to."""

    def __init__(self, file_bytes: int, free_bytes: int) -> None:
        self._limit = free_bytes + MAX_GROWTH * file_bytes
        self._spent = 0

    def check(self, nbytes: int, file: Location) -> None:
        if self._spent + nbytes > self._limit:
            raise CheckpointError(
                f"{file} expands to over {self._limit:,} bytes, the limit for a checkpoint of its "
                "size. It repeats its own parts, as a list that holds one list many times does, "
                "or a tensor from expand(). Save each part once, and repeat it after the load."
            )

    def spend(self, nbytes: int, file: Location) -> None:
        self.check(nbytes, file)
        self._spent += nbytes


class _Pushed(NamedTuple):
    """What matters of an object on a pickle's stack."""

    items: int = 1  # in nested tuples, counted as `hash` would visit them
    first: object = None  # a number or a global's name; of a tuple, its first item's


_OTHER = _Pushed()
_BUFFERS = {
    f"{module} {name}" for module in ("builtins", "__builtin__") for name in ("bytes", "bytearray")
}


def check_pickle(stream: IO[bytes], size: int, file: Location) -> None:
    """Refuse a pickle that would expand while it is loaded, before its value can be measured.

    Reads one pickle of at most `size` bytes. Raises `pickle.UnpicklingError` if it is malformed.
    """
    allowance = Allowance(size, FREE_OBJECT_BYTES)
    stack: list[_Pushed] = []
    marks: list[int] = []
    memo: dict[object, _Pushed] = {}
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            name, before = opcode.name, opcode.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name.endswith("PUT") or name == "MEMOIZE":
                # The unpickler sizes its memo by the largest index.
                if int(argument or 0) > size:
                    raise pickle.UnpicklingError("it numbers more objects than it holds")
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif not before:
                stack += [_Pushed(1, argument)] * len(opcode.stack_after)
            else:
                start = len(stack) - len(before)
                if pickletools.markobject in before:
                    start = marks.pop() - before.index(pickletools.markobject)
                taken, result = stack[start:], _OTHER
                if name.startswith("TUPLE") and taken:
                    result = _Pushed(1 + sum(each.items for each in taken), taken[0].first)
                    allowance.check(result.items * ITEM_BYTES, file)
                elif name in ("REDUCE", "NEWOBJ") and taken[0].first in _BUFFERS:
                    allowance.spend(taken[1].first if type(taken[1].first) is int else 0, file)
                stack[start:] = [result] * len(opcode.stack_after)
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise pickle.UnpicklingError(f"its pickle is malformed: {error!r:.100}") from None
