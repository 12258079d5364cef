"""Wrapper subclasses, such as torchao's: tensors that keep their data in other tensors.

A wrapper has a shape, a dtype and even a storage, but that storage was never written. Only its own
ops know its values. There are two kinds:

- A *transparent* one, like a weight in float8 training, just tags a plain tensor. That tensor is
  read and filled in place.
- An *encoded* one, like a moment of 8-bit AdamW, holds codes and scales. It is stored as the values
  that it stands for, which any reader can use. Encoding those again may round differently, so each
  rank's codes are stored too, in hidden entries, for a reader with the same kind of wrapper.
"""

import contextlib
from typing import Any

import torch
import xxhash

from meshstore_core.regions import Region, local_shape, shared_runs

from .private import PYTHON_KEY, dispatch_keys


def is_wrapper(tensor: torch.Tensor) -> bool:
    if dispatch_keys is None or PYTHON_KEY is None:
        return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return bool(dispatch_keys(tensor).has(PYTHON_KEY))


def tagged_tensor(wrapper: torch.Tensor) -> torch.Tensor | None:
    """What a transparent wrapper tags. It shows that by answering a view with that very memory."""
    with contextlib.suppress(Exception), torch.no_grad():
        view: torch.Tensor = torch.ops.aten.alias(wrapper)
        if not is_wrapper(view) and (view.dtype, view.shape) == (wrapper.dtype, wrapper.shape):
            inner = (each for each in vars(wrapper).values() if isinstance(each, torch.Tensor))
            if any(not is_wrapper(each) and each.is_set_to(view) for each in inner):
                return view
    return None


def decode(wrapper: torch.Tensor) -> torch.Tensor:
    """Its values on the CPU, as `dcp.load` would copy them. Raises whatever it raises."""
    try:
        return _copied(wrapper)
    except Exception:
        # The weights that torchao quantizes for inference copy only to their own kind. Torch's own
        # `dequantize` will not do for other wrappers: it rounds any values to float32.
        if type(wrapper).dequantize is torch.Tensor.dequantize:
            raise
        with contextlib.suppress(Exception):
            if not is_wrapper(values := wrapper.dequantize()) and values.shape == wrapper.shape:
                return values.detach().to("cpu", wrapper.dtype).contiguous()
        raise


def _copied(wrapper: torch.Tensor) -> torch.Tensor:
    raws = []
    for filler in 0x00, 0xFF:
        size = (wrapper.numel() * wrapper.itemsize,)
        raws.append(torch.full(size, filler, dtype=torch.uint8, device="cpu"))
        with torch.no_grad():
            raws[-1].view(wrapper.dtype).view(wrapper.shape).copy_(wrapper)
    # Nothing obliges a wrapper's `copy_` to write. One that does gives the same bytes twice.
    if not torch.equal(*raws):
        raise TypeError("its copy_ wrote nothing")
    return raws[0].view(wrapper.dtype).view(wrapper.shape)


def codes_of(wrapper: Any) -> tuple[str, dict[str, torch.Tensor]] | None:
    """A name for the wrapper's encoding, and the plain tensors that it is made of."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return None
    names, settings = wrapper.__tensor_flatten__()
    codes = {name: getattr(wrapper, name) for name in names}
    if not all(isinstance(each, torch.Tensor) and not is_wrapper(each) for each in codes.values()):
        return None
    return f"{type(wrapper).__name__}-{xxhash.xxh32_hexdigest(repr(settings).encode())}", codes


def copy_codes(
    wrapper: Any, box: Region, codes: dict[str, torch.Tensor], their_box: Region
) -> None:
    """Copy what two boxes share, by the wrapper's own slicing and `copy_`, as DCP does."""
    shape, settings = torch.Size(local_shape(their_box)), wrapper.__tensor_flatten__()[1]
    strides = torch.empty(shape, device="meta").stride()
    source, target = wrapper.__tensor_unflatten__(codes, settings, shape, strides), wrapper
    for dim, (ours, theirs) in enumerate(zip(box, their_box, strict=True)):
        [(start, stop)] = shared_runs(ours, theirs)
        if stop - start < source.shape[dim]:
            source = source.narrow(dim, start - theirs[0][0], stop - start)
        if stop - start < target.shape[dim]:
            target = target.narrow(dim, start - ours[0][0], stop - start)
    target.copy_(source)


def box_name(box: Region) -> str | None:
    """Such as "0:64,0:128". None for a region that is no single box."""
    if all(len(runs) == 1 for runs in box):
        return ",".join(f"{start}:{stop}" for [(start, stop)] in box)
    return None


def named_box(name: str) -> Region:
    bounds = (each.partition(":") for each in name.split(",") if each)
    return tuple(((int(start), int(stop)),) for start, _, stop in bounds)
