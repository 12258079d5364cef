"""Looks up torch's private APIs by name, with a fallback for each.

Any release of torch may move one, and meshstore sets no upper limit on torch's version. So a
missing name must neither break `import meshstore` nor lead to wrong values. Each is listed here
with the feature that needs it, and with a fallback under which that feature is refused or does
nothing. `meshstore doctor` prints what is missing.

Private attributes of objects, such as a mesh's, are read by the other modules of this package.
"""

import contextlib
import io
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.tensor

missing: dict[str, str] = {}  # by name: the feature that is off without it


class _Absent:
    """The fallback for a missing class. Nothing is an instance of it."""


def _find(name: str, feature: str, otherwise: Any = None) -> Any:
    """Import "module:attribute". If it is missing, record that and return `otherwise`."""
    module, _, attribute = name.partition(":")
    try:
        return attrgetter(attribute)(import_module(module))
    except (ImportError, AttributeError):
        missing[name] = feature
        return otherwise


def _has_fields(kind: str, feature: str, *fields: str) -> bool:
    cls = _find(kind, feature, _Absent)
    known = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
    absent = [f"{kind}.{field}" for field in fields if field not in known]
    missing.update(dict.fromkeys(absent, feature))
    return not absent


# Without `shard_order`, equal placements can mean different rows. So if any of these fields is
# missing, all DTensors are refused.
READS_DTENSORS = _has_fields(
    "torch.distributed.tensor:DTensor", "DTensors", "_local_tensor", "_spec"
) & _has_fields(
    "torch.distributed.tensor._dtensor_spec:DTensorSpec",
    "DTensors",
    *("mesh", "placements", "shard_order", "tensor_meta"),
)
# A DTensor that we can look into. Any other is refused as a tensor with no plain data.
if TYPE_CHECKING or READS_DTENSORS:  # noqa: SIM108
    KnownDTensor = torch.distributed.tensor.DTensor
else:
    KnownDTensor = _Absent

# Without its class, such a placement is refused like any that we do not know.
StridedShard = _find(
    "torch.distributed.tensor.placement_types:_StridedShard", "strided shards", _Absent
)


def _fsdp_counts_strided_shards() -> bool:
    """Whether FSDP2's split factor counts the `_StridedShard`s below it, unlike in torch 2.11."""
    mesh = SimpleNamespace(size=lambda dim: 2)
    with contextlib.suppress(Exception):
        spec = SimpleNamespace(ndim=1, mesh=mesh, placements=(StridedShard(0, split_factor=2),))
        kind = import_module("torch.distributed.tensor._dtensor_spec").DTensorSpec
        return bool(kind.num_shards_map.fget(spec) == [2])
    return False


FSDP_COUNTS_STRIDED_SHARDS = _fsdp_counts_strided_shards()

# Without their classes these are wrappers like any other, which give their values by `copy_`.
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", "advice on fake tensors", _Absent)
AsyncCollectiveTensor = _find(
    "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    "reading a collective's result in place",
    _Absent,
)

LocalTensor = _find("torch.distributed._local_tensor:LocalTensor", "LocalTensorMode", _Absent)
local_tensor_mode = _find(
    "torch.distributed._local_tensor:enabled_local_tensor_mode", "LocalTensorMode", lambda: None
)

_MODES = "hiding from torch's modes"
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _MODES, lambda: 0)
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", _MODES, contextlib.nullcontext
)
pop_function_mode = _find("torch._C:_pop_torch_function_stack", _MODES)
push_function_mode = _find("torch._C:_push_on_torch_function_stack", _MODES)
function_modes = _find("torch._C:_len_torch_function_stack", _MODES)
if None in (pop_function_mode, push_function_mode, function_modes):
    function_modes = int  # which gives 0
without_subclass_functions = _find(
    "torch._C:DisableTorchFunctionSubclass",
    "bypassing a subclass's __torch_function__",
    contextlib.nullcontext,
)

dispatch_keys = _find("torch._C:_dispatch_keys", "torch's own test for a wrapper subclass")
PYTHON_KEY = _find("torch._C:DispatchKey.Python", "torch's own test for a wrapper subclass")

SEES_PROFILER = (
    _find("torch.autograd.profiler:_is_profiler_enabled", "ranges in the profiler") is not None
)

# Without it a process group's run cannot be identified, so a sharded put asks for `version=`.
default_store = _find(
    "torch.distributed.distributed_c10d:_get_default_store", "counting a process group's puts"
)

# Without it a group that has only NCCL refuses the tensors by which ranks agree.
collective_device = _find(
    "torch.distributed.distributed_c10d:_get_object_coll_device",
    "process groups that have no CPU backend",
    lambda group: "cpu",
)

module_states = _find(
    "torch.distributed._composable_state:_module_state_mapping",
    "filling the shards behind parameters that FSDP2 has gathered",
    {},
)

_LAZY = "ts.weights"
no_dispatch = _find("torch.utils._mode_utils:no_dispatch", _LAZY)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _LAZY)
no_torch_function = _find("torch._C:_disabled_torch_function_impl", _LAZY)
make_wrapper = _find("torch:Tensor._make_wrapper_subclass", _LAZY)
HAS_LAZY_TENSORS = _LAZY not in missing.values()

# The function that a pickled tensor names for its storage, as its module and name.
STORAGE_LOADER = "torch.storage", "_load_from_bytes"
_find(":".join(STORAGE_LOADER), "reading an object's GPU tensors with no GPU")


def load_storage(data: bytes) -> Any:
    """Like `STORAGE_LOADER`, but a storage of a GPU that this process lacks stays on the CPU."""

    def place(storage: Any, location: str) -> Any:
        kind, _, index = location.partition(":")
        if kind in ("cpu", "meta"):
            return None  # which leaves it to torch
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != kind:
            return storage
        return None if int(index or 0) < torch.accelerator.device_count() else storage

    return torch.load(io.BytesIO(data), place, weights_only=False)
