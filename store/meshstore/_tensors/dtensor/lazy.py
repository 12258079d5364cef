"""A tensor whose elements are read only once it is known which are wanted, and where.

An inference engine's loader takes a whole weight, slices this rank's shard out of it, and copies
that into a parameter. `ts.weights` hands it a `LazyTensor`, which has no memory and only records
the slicing. So `parameter.copy_(weight.narrow(0, 512, 512))` reads just those 512 rows, straight
into the parameter. Each op falls in one of four cases:

- A view gives another lazy tensor of the same `_Storage`. Torch itself works out its strides.
- A cast, or the packed copy inside `contiguous` and `reshape`, gives a lazy tensor of a new
  `_Storage`, which remembers how it was made.
- `copy_` from a lazy tensor reads into its target.
- Any other op gets real tensors. If it may write to one or return a view of it, the whole storage
  is read and kept, so that every lazy view of it sees the change, as a real view would.

The invariant: when an op returns a real tensor, that tensor has all its bytes. No `copy_` is
deferred, since an engine may repack a parameter as soon as it is filled, in code that torch never
sees.
"""

import logging
from collections.abc import Callable
from math import prod
from typing import Any, Protocol

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.planner.strided import View
from meshstore_core.regions import Shape, packed_strides

from .modes import plain_torch
from .private import make_wrapper, no_dispatch, no_torch_function, tree_map_only
from .wrappers import is_wrapper

logger = logging.getLogger("meshstore")

aten = torch.ops.aten

_CPU = torch.device("cpu")
_DATA: Any = torch.Tensor.data
_DEVICE = torch.ops.prim.device.default
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_CHANGE_ONLY_STRIDES = {aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.detach_}
_NEED_NO_ELEMENTS = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.is_pinned),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class LazySource(Protocol):
    """The stored tensor that a `LazyTensor` reads from."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def read(self, views: tuple[View, ...], target: torch.Tensor) -> None:
        """Copy the last view into `target`.

        The first view is of the stored tensor, and each later one of a packed copy of the one
        before.
        """

    def note_use(self, views: tuple[View, ...]) -> None:
        """Hear of a copy to the meta device, which is how engines make a dry run."""

    def note_copy(self, finish: Callable[[], object]) -> None:
        """Register a bound method to call before reading becomes impossible, if its object lives.

        A lazy copy that the engine has kept must be read by then.
        """


class _Storage:
    """The flat elements behind some lazy tensors: a source's, or a packed, cast copy of a view."""

    def __init__(
        self, source: LazySource, views: tuple[View, ...] = (), casts: tuple[torch.dtype, ...] = ()
    ) -> None:
        self.source = source
        self.views = views
        self.casts = casts
        self.shape = views[-1].shape if views else source.shape
        self.dtype = casts[-1] if casts else source.dtype
        self.meta = torch.empty(prod(self.shape), dtype=self.dtype, device="meta")
        self.data: torch.Tensor | None = None  # once it is read, this replaces the source

    def read(self, view: View, target: torch.Tensor) -> None:
        views = (*self.views, view)
        if self.casts in ((), (target.dtype,)):
            return self.source.read(views, target)
        values = torch.empty(view.shape, dtype=self.casts[0], device=_CPU)
        self.source.read(views, values)
        for dtype in self.casts[1:]:
            values = values.to(dtype)
        target.copy_(values)

    def read_all(self) -> torch.Tensor:
        if self.data is None:
            with torch.inference_mode(False):
                data = torch.empty(self.shape, dtype=self.dtype, device=_CPU)
                self.read(View(self.shape, packed_strides(self.shape), 0), data)
                self.data = data.view(-1)
        return self.data


class LazyTensor(torch.Tensor):
    """Acts as a CPU tensor with a source's elements, but reads them only when needed."""

    _lazy: _Storage

    __torch_function__ = no_torch_function

    @classmethod
    def of(cls, source: LazySource) -> "LazyTensor":
        with plain_torch():
            storage = _Storage(source)
            return _wrap(storage, storage.meta.view(source.shape))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if op is _DEVICE:
            return _CPU
        if op is aten.copy_.default and _copy(*args[:2]):
            return first
        # In inference mode, ops such as `narrow` and `to` arrive before torch has taken them apart.
        result = op.decompose(*args, **kwargs)
        if result is NotImplemented and isinstance(first, cls):
            result = _without_reading(op, first, args[1:], kwargs)
        if result is NotImplemented:
            result = _with_real_tensors(op, args, kwargs)
        return result

    # These methods use the memory or the device without going through `__torch_dispatch__`.

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: Any) -> None:
        _DATA.__set__(self, tensor)  # which takes its strides and dtype, and refuses a real tensor
        self._lazy = tensor._lazy

    def data_ptr(self) -> int:
        return _alias(self, "data_ptr").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _alias(self, "untyped_storage").untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return _alias(self, "numpy").numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _alias(self, "dlpack").__dlpack__(*args, **kwargs)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return self.new_empty(0).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Any:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec) if spec or not self.dim() else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self._lazy.source.name}, shape={tuple(self.shape)}, {self.dtype})"


def _wrap(storage: _Storage, meta: torch.Tensor) -> LazyTensor:
    # To torch's C++ code the tensor is on the meta device, so whatever would take its memory
    # without an op, as `parameter.data = tensor` does, refuses it. It is never an inference tensor,
    # since a view may be one only if its base is.
    with torch.inference_mode(False):
        tensor: LazyTensor = make_wrapper(
            LazyTensor,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=meta.device,
            dispatch_device=True,
        )
    tensor._lazy = storage
    return tensor


def _view(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _meta(tensor: LazyTensor) -> torch.Tensor:
    return tensor._lazy.meta.as_strided(*_view(tensor))


def _copy(target: torch.Tensor, tensor: object) -> bool:
    """Do a `copy_` by reading into its target. Return False if that is not possible."""
    if not isinstance(tensor, LazyTensor) or tensor._lazy.data is not None:
        return False
    if is_wrapper(target) or target.layout is not torch.strided or target.is_quantized:
        return False
    view = _view(tensor if tensor.shape == target.shape else _meta(tensor).expand(target.shape))
    storage = tensor._lazy
    if target.is_meta:
        storage.source.note_use((*storage.views, view))
    else:
        storage.read(view, target)
    return True


def _without_reading(
    op: Any, tensor: LazyTensor, rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return an op's result, or `NotImplemented` if the op needs the elements."""
    storage = tensor._lazy
    name = op.overloadpacket
    if (op.is_view and name is not aten.as_strided) or name in _UNDECLARED_VIEWS:
        result = op(_meta(tensor), *rest, **kwargs)
        if isinstance(result, list | tuple):
            return [_wrap(storage, view) for view in result]
        is_plain = result.dtype is tensor.dtype and not (result.is_conj() or result.is_neg())
        return _wrap(storage, result) if is_plain else NotImplemented
    if name in _CHANGE_ONLY_STRIDES:
        with no_dispatch():
            return op(tensor, *rest, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        raise InvalidTypeError(f"{storage.source.name}: {name} needs a real tensor; use a clone()")
    if name in _NEED_NO_ELEMENTS:
        blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
        return op(blank, *rest, **kwargs)
    if storage.data is not None or name not in (aten.clone, aten._to_copy):
        return NotImplemented
    device = kwargs.get("device") or _CPU
    dtype = kwargs.get("dtype") or tensor.dtype
    if device.type == "meta":
        return op(_meta(tensor), **kwargs)
    order = kwargs.get("memory_format") or torch.preserve_format
    is_plain = device == _CPU and not kwargs.get("pin_memory")
    # A plain `clone` is how a caller asks for a real tensor.
    is_step = dtype is not tensor.dtype or order is torch.contiguous_format
    return _lazy_copy(tensor, dtype, order) if is_plain and is_step else NotImplemented


def _lazy_copy(tensor: LazyTensor, dtype: torch.dtype, order: torch.memory_format) -> LazyTensor:
    old = tensor._lazy
    strides = torch.empty_like(_meta(tensor), memory_format=order).stride()
    dims = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    casts = old.casts if dtype is tensor.dtype else (*old.casts, dtype)
    storage = _Storage(old.source, (*old.views, _view(_meta(tensor).permute(dims))), casts)
    storage.source.note_copy(storage.read_all)
    return _wrap(storage, storage.meta.as_strided(tensor.shape, strides))


def _with_real_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op after reading its lazy arguments."""
    originals: dict[int, LazyTensor] = {}
    # Collectives and some extensions write to tensors that their schemas do not mark.
    is_in_place = op._schema.name.endswith("_") or not op._schema.returns
    may_write = is_in_place and op.namespace != "aten"

    def alias(tensor: LazyTensor) -> torch.Tensor:
        real = _alias(tensor, op)
        originals[id(real)] = tensor
        return real

    def read(value: object, argument: Any) -> Any:
        if argument.alias_info or may_write:
            return tree_map_only(LazyTensor, alias, value)
        return tree_map_only(LazyTensor, lambda tensor: _values(tensor, op), value)

    arguments = {argument.name: argument for argument in op._schema.arguments}
    args = tuple(map(read, args, arguments.values()))
    kwargs = {name: read(value, arguments[name]) for name, value in kwargs.items()}
    result = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda real: originals.get(id(real), real), result)


def _alias(tensor: LazyTensor, reason: object) -> torch.Tensor:
    """Return a real tensor that shares its memory with every lazy view of the same storage."""
    storage = tensor._lazy
    if storage.data is None:
        logger.debug("%s is read whole, for %s", storage.source.name, reason)
    with plain_torch():
        return storage.read_all().as_strided(*_view(tensor))


def _values(tensor: LazyTensor, reason: object) -> torch.Tensor:
    """Return a real tensor with the same elements, for an op that only reads them."""
    storage = tensor._lazy
    if storage.data is not None or tensor.numel() >= storage.meta.numel():
        return _alias(tensor, reason)
    logger.debug("%s is read in shape %s, for %s", storage.source.name, tuple(tensor.shape), reason)
    values = torch.empty_like(_meta(tensor), device=_CPU)
    storage.read(_view(tensor), values)
    return values
