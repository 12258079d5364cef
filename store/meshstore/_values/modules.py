"""An `nn.Module` as the destination of a get."""

from typing import Any

import torch
from torch import nn

from meshstore_actors.protocol.errors import InvalidValueError
from meshstore_actors.protocol.schema import label

from .._dtensor import storage_address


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
            self._check_loadable(key)

    def finish(self) -> None:
        if self._copies:
            self._module.load_state_dict(self.state, strict=False)

    def _check_loadable(self, key: str) -> None:
        """Load the module's own values back: that changes nothing, and shows what it ignores."""
        ignored = self._module.load_state_dict(self.state, strict=False).unexpected_keys
        if copies := [name for name in ignored if name in self._copies]:
            raise InvalidValueError(
                f"{label(key)}: the module's state_dict() hands out {copies[:8]} as copies, and "
                "load_state_dict() does not take them back. Add a load hook that does, or pass "
                "its named_parameters() as a dict, with mapping=."
            )
