"""An `nn.Module` as the destination of a get."""

from copy import copy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import Path, label

from .._dtensor.tensors import storage_address


class _NoCopiesInto(TorchFunctionMode):
    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and storage_address(args[0]) in self._storages:
            return args[0]
        return func(*args, **kwargs or {})


class ModuleDestination:
    """Its live tensors are filled in place. What its hooks hand out is loaded back after."""

    def __init__(self, key: str, module: nn.Module) -> None:
        self._module = module
        with torch.no_grad():
            # Without keep_vars the tensors are detached, which resets a DTensor's shard order.
            self.state: dict[str, Any] = module.state_dict(keep_vars=True)
        live = {storage_address(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self._copies = {
            name
            for name, value in self.state.items()
            if not isinstance(value, torch.Tensor) or storage_address(value) not in live
        }
        if self._copies:
            self._check_loadable(key, live)

    def finish(self, unread: list[Path]) -> None:
        """A copy may be rounded, so one that was not read goes back only if a hook may need it."""
        stale = {str(path[0]) for path in unread if len(path) == 1}
        if self._copies - stale:
            module = self._module
            state = copy(self.state)  # keeps `_metadata`
            for named in (module.named_parameters, module.named_buffers):
                for name in stale.intersection(name for name, _ in named(remove_duplicate=False)):
                    del state[name]
            module.load_state_dict(state, strict=False)

    def _check_loadable(self, key: str, live: set[int]) -> None:
        """A dry run of loading the module's own values back shows which of them it ignores."""
        with _NoCopiesInto(live):
            ignored = self._module.load_state_dict(self.state, strict=False).unexpected_keys
        if copies := [name for name in ignored if name in self._copies]:
            raise InvalidValueError(
                f"{label(key)}: the module's state_dict() hands out {copies[:8]} as copies, and "
                "load_state_dict() does not take them back. Add a load hook that does, or pass "
                "its named_parameters() as a dict, with mapping=."
            )
