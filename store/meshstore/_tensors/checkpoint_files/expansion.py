"""Refuses a small file that describes a huge value, before that value exhausts memory.

A pickle can refer to one object many times, and a tensor's strides can repeat its elements. So a
file of 2 KB can describe `x = [x, x]` nested forty times, or a tensor of 1 TiB. Real checkpoints do
a little of both, as with a mask from `expand`. So a checkpoint may grow to `MAX_GROWTH` times the
size of its files, plus a fixed amount. The manual lists these limits.
"""

import pickle
import pickletools
from typing import IO, NamedTuple

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location

# A checkpoint may expand to MAX_GROWTH times the size of its files, plus the FREE amount.
MAX_GROWTH = 64
FREE_TENSOR_BYTES = 1 << 30
FREE_OBJECT_BYTES = 256 << 20
ITEM_BYTES = 64  # roughly the memory for one item of a container, which may take 1 byte in a file


class Allowance:
    """A budget for the bytes that the contents of some files may expand to."""

    def __init__(self, file_bytes: int, free_bytes: int) -> None:
        self._limit = free_bytes + MAX_GROWTH * file_bytes
        self._spent = 0

    def check(self, nbytes: int, file: Location) -> None:
        """Raise `CheckpointError` if this many more bytes would exceed the budget."""
        if self._spent + nbytes > self._limit:
            raise CheckpointError(
                f"{file} expands to over {self._limit:,} bytes, the limit for a checkpoint of its "
                "size. It refers to the same data many times, as a tensor from expand() does, or "
                "a list that repeats one item. Save that data once, and repeat it after loading."
            )

    def spend(self, nbytes: int, file: Location) -> None:
        """Like `check`, and also count the bytes against the budget."""
        self.check(nbytes, file)
        self._spent += nbytes


class _StackItem(NamedTuple):
    """What `check_pickle` tracks of one object on the unpickler's stack."""

    items: int = 1  # how many items `hash` would visit, counting those of nested tuples
    first: object = None  # its value if it is a number or a global's name; a tuple's first item


_OTHER = _StackItem()
_BUFFERS = {"builtins bytes", "builtins bytearray", "__builtin__ bytes", "__builtin__ bytearray"}


def check_pickle(stream: IO[bytes], size: int, file: Location) -> None:
    """Refuse a pickle that would expand during unpickling, before its value can be measured.

    This follows the opcodes of one pickle of at most `size` bytes, and runs nothing. It looks for
    nested tuples that would take very long to hash, calls such as `bytearray(2**36)`, and memo
    indexes that would make the unpickler allocate a huge table.

    Raises:
        CheckpointError: The pickle would expand too much.
        pickle.UnpicklingError: The pickle is malformed.
    """
    allowance = Allowance(size, FREE_OBJECT_BYTES)
    stack: list[_StackItem] = []
    marks: list[int] = []
    memo: dict[object, _StackItem] = {}
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            before = opcode.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name.endswith("PUT") or name == "MEMOIZE":
                # The unpickler sizes its memo by the largest index.
                if int(argument or 0) > size:
                    raise pickle.UnpicklingError("its memo claims more objects than it holds")
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif not before:
                stack += [_StackItem(1, argument)] * len(opcode.stack_after)
            else:
                start = len(stack) - len(before)
                if pickletools.markobject in before:
                    start = marks.pop() - before.index(pickletools.markobject)
                taken = stack[start:]
                result = _OTHER
                if name.startswith("TUPLE") and taken:
                    result = _StackItem(1 + sum(item.items for item in taken), taken[0].first)
                    allowance.check(result.items * ITEM_BYTES, file)
                elif name in ("REDUCE", "NEWOBJ") and taken[0].first in _BUFFERS:
                    allowance.spend(taken[1].first if type(taken[1].first) is int else 0, file)
                stack[start:] = [result] * len(opcode.stack_after)
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise pickle.UnpicklingError(f"its pickle is malformed: {error!r:.100}") from None
