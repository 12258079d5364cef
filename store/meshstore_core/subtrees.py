"""What `entry=` means where it is a prefix of flat names, for a get and for a checkpoint alike.

In `{"model.weight": w, "step": 3}` nothing is called "model". So the names are first *nested*, as
if the value were `{"model": {"weight": w}, "step": 3}`, and `entry="model"` then finds a subtree.

But a Llama's own state dict has "model.norm.weight" beside "lm_head.weight", and whoever asks for
"model" of that would get it without its head. So a prefix may leave no weights behind.
"""

import re
from collections.abc import Mapping

from .errors import InvalidValueError
from .schema import CODES, METADATA, Path, entry_name, unwrapped_name

# A module's parameter, and not an optimizer's state for it or a moving average of it.
_WEIGHT = re.compile(r"(?!optim|ema[._]).*(weight|bias)")


def nest(is_tensor: Mapping[Path, bool], prefix: str, what: str) -> tuple[Path, dict[Path, Path]]:
    """Return the path of a new dict for the names with this prefix, and the new path of each.

    Both are empty if no name has the prefix. The paths include those of the moved tensors' codes.

    Args:
        is_tensor: Every path of the value, parents first, and whether it is a tensor's.
        prefix: A dotted name that no entry has.
        what: Names the value in an error.
    """
    start = unwrapped_name(f"{prefix}.")
    moved: dict[Path, Path] = {}
    roots: set[Path] = set()
    for path in is_tensor:
        name = unwrapped_name(entry_name(path))
        if path[:-1] in moved:
            moved[path] = (*moved[path[:-1]], path[-1])
        elif start and name.startswith(start) and path[0] != CODES:
            rest = name.removeprefix(start)
            root = (*path[:-1], unwrapped_name(str(path[-1])).removesuffix(f".{rest}"))
            roots.add(root)
            moved[path] = (*root, rest)
    if not roots:
        return (), {}
    if len(roots) > 1 or len(set(moved.values())) < len(moved):
        raise InvalidValueError(f"{what}: the entry {prefix!r} is ambiguous. Use a tuple instead.")
    [root] = roots
    is_modules_dict = (*root[:-1], METADATA) in is_tensor
    for path in is_tensor:
        is_left = is_tensor[path] and path[:-1] == root[:-1] and path not in moved
        if is_left and (is_modules_dict or _WEIGHT.fullmatch(str(path[-1]))):
            raise InvalidValueError(
                f"{what}: {prefix!r} is only the start of some names, and {entry_name(path)!r} "
                "lies beside them, so that would be part of a model. For the whole model, leave "
                "entry out or name the dict that holds it. For a part, get it with mapping=."
            )
    # Codes lie at the top of the value, keyed by the repr of their tensor's path.
    renamed = {repr(old): repr(new) for old, new in moved.items() if old[-1] != METADATA}
    for path in is_tensor:
        if len(path) > 1 and path[0] == CODES and path[1] in renamed:
            moved[path] = (CODES, renamed[str(path[1])], *path[2:])
    return root, moved
