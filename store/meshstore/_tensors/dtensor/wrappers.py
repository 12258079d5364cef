"""Wrapper subclasses, such as torchao's, which keep their data in other tensors.

A wrapper has a shape, a dtype and even a storage, but that storage was never written, so it must
not be copied. Its values can be reached only through its own ops. There are two kinds:

- A *transparent* wrapper, like a weight in float8 training, only tags a plain tensor. That tensor
  is read and filled in place.
- An *encoded* wrapper, like a moment of 8-bit AdamW, holds inner tensors such as quantized values
  and scales, which are called its *codes* here. It is stored as the values that it stands for,
  which any reader can use. Encoding those again may round differently, so each rank's codes are
  stored too, in hidden entries, for a reader that has the same kind of wrapper.
"""

import contextlib
from typing import Any

import torch
import xxhash

from meshstore_core.regions import Region, local_shape, shared_runs

from .private import PYTHON_KEY, dispatch_keys


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's ops are implemented in Python, by `__torch_dispatch__`."""
    if dispatch_keys is None or PYTHON_KEY is None:
        return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return bool(dispatch_keys(tensor).has(PYTHON_KEY))


def _is_plain(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_wrapper(value)


def tagged_tensor(wrapper: torch.Tensor) -> torch.Tensor | None:
    """Return the plain tensor in a transparent wrapper, or None for an encoded one.

    A wrapper is transparent if a view of it is a plain tensor over the memory of one of its fields.
    """
    with contextlib.suppress(Exception), torch.no_grad():
        view: torch.Tensor = torch.ops.aten.alias(wrapper)
        if not is_wrapper(view) and (view.dtype, view.shape) == (wrapper.dtype, wrapper.shape):
            for field in filter(_is_plain, vars(wrapper).values()):
                if field.is_set_to(view):
                    return view
    return None


def decode(wrapper: torch.Tensor) -> torch.Tensor:
    """Return a wrapper's values on the CPU, as `dcp.load` would copy them. Its errors pass on."""
    try:
        return _copied(wrapper)
    except Exception:
        # Weights that torchao quantizes for inference can be copied only to their own kind, so try
        # `dequantize`. Only a subclass's own will do, as torch's rounds any values to float32.
        if type(wrapper).dequantize is torch.Tensor.dequantize:
            raise
        with contextlib.suppress(Exception):
            values = wrapper.dequantize()
            if not is_wrapper(values) and values.shape == wrapper.shape:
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
    """Return a name for the wrapper's encoding and its inner tensors, or None if it has none."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return None
    names, settings = wrapper.__tensor_flatten__()
    codes = {name: getattr(wrapper, name) for name in names}
    if not all(map(_is_plain, codes.values())):
        return None
    return f"{type(wrapper).__name__}-{xxhash.xxh32_hexdigest(repr(settings).encode())}", codes


def copy_codes(
    wrapper: Any, box: Region, codes: dict[str, torch.Tensor], their_box: Region
) -> None:
    """Copy the overlap of two boxes from stored codes to a wrapper, by its own ops, as DCP does."""
    _, settings = wrapper.__tensor_flatten__()
    shape = torch.Size(local_shape(their_box))
    strides = torch.empty(shape, device="meta").stride()
    source = wrapper.__tensor_unflatten__(codes, settings, shape, strides)
    target = wrapper
    for dim, (ours, theirs) in enumerate(zip(box, their_box, strict=True)):
        [(start, stop)] = shared_runs(ours, theirs)
        if stop - start < source.shape[dim]:
            source = source.narrow(dim, start - theirs[0][0], stop - start)
        if stop - start < target.shape[dim]:
            target = target.narrow(dim, start - ours[0][0], stop - start)
    target.copy_(source)


def box_name(box: Region) -> str | None:
    """Return a name such as "0:64,0:128", or None for a region that is not a single box."""
    if all(len(runs) == 1 for runs in box):
        return ",".join(f"{start}:{stop}" for [(start, stop)] in box)
    return None


def named_box(name: str) -> Region:
    """Parse the result of `box_name`."""
    bounds = (run.partition(":") for run in name.split(",") if run)
    return tuple(((int(start), int(stop)),) for start, _, stop in bounds)
