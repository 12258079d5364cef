"""Implements `dtype=`: chooses which tensors to cast, and casts them as they are written.

The cast works a batch at a time, so it never needs a whole tensor in memory.
"""

import re
import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from meshstore_core.digests import BLOCK, block_hashes
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.schema import CODES, entry_name
from meshstore_core.workers import in_thread

from .files import first_few
from .model import CheckpointEntry, SavedTensor
from .writing import Fill, Section

FLOATS = ("bfloat16", "float16", "float32", "float64")
# A layer counts as quantized if it has a tensor whose dtype starts with one of these.
_QUANTIZED_DTYPES = ("int8", "uint8", "int32", "float8", "float4")
_HALVES = ("bfloat16", "float16")
# The biases that balance a mixture of experts, as transformers, torchtitan and Megatron name them.
# They differ by less than 16 bits can tell, and those differences choose the experts.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def check_dtype(dtype: object) -> str | None:
    """Validate a `dtype=` argument, and return its name, such as "bfloat16", or None."""
    if dtype is None:
        return None
    if not isinstance(dtype, str) and type(dtype).__module__ != "torch":
        raise InvalidTypeError(f"dtype must be a torch.dtype or its name, got {dtype!r:.80}")
    if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        raise InvalidValueError(
            f"dtype must be one of {', '.join(FLOATS)}, got {dtype!r:.80}. A checkpoint cannot "
            "be quantized by a cast; for that, quantize the tensors before you save them."
        )
    return name


def kept_in_float32(
    tensors: Mapping[str, tuple[str, int]], dtype: str, patterns: Iterable[str], is_one_model: bool
) -> set[str]:
    """Return the names that a cast to 16 bits must leave alone.

    Args:
        tensors: The dtype and the number of elements of each tensor, by name.
        dtype: The dtype of the cast.
        patterns: What transformers keeps in float32, as it writes that: parts of names, with `*`.
        is_one_model: The tensors are one model's. If most of it has 16 bits already, then whatever
            is still in float32 is so on purpose.
    """
    if dtype not in _HALVES:
        return set()
    pattern = re.compile("|".join([*_ROUTER_BIASES, *patterns]).replace("*", ".*"))
    kept = set(filter(pattern.search, tensors))
    if is_one_model and main_dtype(tensors) in _HALVES:
        kept |= {name for name, (own, _) in tensors.items() if own == "float32"}
    return kept


def main_dtype(tensors: Mapping[str, tuple[str, int]]) -> str | None:
    """Return the one of `FLOATS` that most elements have, apart from quantization scales."""
    counts: dict[str, int] = {}
    for name, (dtype, count) in tensors.items():
        if dtype in FLOATS and "scale" not in name.rpartition(".")[2]:
            counts[dtype] = counts.get(dtype, 0) + count
    return max(counts, key=counts.__getitem__, default=None)


class ExportCast:
    """The cast of one save or conversion. With `dtype=None` it changes nothing.

    Only floating-point tensors are cast. Two kinds keep their dtype even so: scalars, such as a
    step count, which bfloat16 would round, and the scales of quantized weights.

    Attributes:
        items: The entries as they will be written, with each cast tensor in place of its source.
    """

    def __init__(self, items: list[CheckpointEntry], dtype: str | None) -> None:
        self.items = items
        self._dtype = dtype
        # For each cast tensor, its source and its name.
        self._sources: dict[SavedTensor, tuple[SavedTensor, str]] = {}
        # The block hashes of each section of a source, by the source and the section's first block.
        self._hashes: dict[tuple[SavedTensor, int], list[bytes]] = {}
        self._overflowed: dict[str, None] = {}  # names, as an ordered set
        if dtype is not None:
            self.items = self._cast_items(items, dtype)

    @property
    def tensors(self) -> set[SavedTensor]:
        return {item.value for item in self.items if item.kind is None}

    def wrap_fill(self, fill: Fill) -> Fill:
        """Given a `Fill` for the source tensors, return one for the tensors in `items`."""

        async def fill_cast(batch: list[tuple[Section, memoryview]]) -> None:
            uncast = [self._source(*each) for each in batch]
            await fill(uncast)
            await in_thread(self._convert, uncast, batch)

        return fill_cast if self._sources else fill

    def check_sources(self) -> None:
        """Raise `DamagedError` unless the sources matched their digests. Call it last."""
        hashes: dict[SavedTensor, list[bytes]] = {}
        for source, block in sorted(self._hashes, key=lambda each: each[1]):
            hashes.setdefault(source, []).extend(self._hashes[source, block])
        for source, name in self._sources.values():
            source.check_hashes(hashes.get(source, []), name)

    def warn_of_overflows(self, what: str) -> None:
        if self._overflowed:
            warnings.warn(
                f"{what}: {first_few(self._overflowed)} had values that are too large for "
                f"{self._dtype}, and were written as infinity. Save again with a dtype that has a "
                "wider range.",
                stacklevel=4,
            )

    def _cast_items(self, items: list[CheckpointEntry], dtype: str) -> list[CheckpointEntry]:
        tensors = [(entry_name(p), t) for p, kind, t in items if kind is None and CODES not in p]
        quantized = {
            n.rpartition(".")[0] for n, t in tensors if t.dtype.startswith(_QUANTIZED_DTYPES)
        }
        cast: dict[SavedTensor, SavedTensor] = {}
        for name, tensor in tensors:
            layer, _, last = name.rpartition(".")
            is_scale = "scale" in last and layer in quantized
            is_other_float = tensor.dtype in FLOATS and tensor.dtype != dtype
            if is_other_float and tensor.shape and not is_scale and tensor not in cast:
                cast[tensor] = SavedTensor(dtype, tensor.shape)
                self._sources[cast[tensor]] = tensor, name
        # A quantized wrapper's codes would restore its values from before the cast, so drop them.
        stale = {repr(path) for path, kind, value in items if kind is None and value in cast}
        return [
            CheckpointEntry(path, kind, cast.get(value, value) if kind is None else value)
            for path, kind, value in items
            if not (len(path) > 1 and path[0] == CODES and path[1] in stale)
        ]

    def _source(self, section: Section, window: memoryview) -> tuple[Section, memoryview]:
        """Return the section of the source that a section is cast from, and a buffer for it.

        A section starts at a multiple of four digest blocks, and item sizes differ by at most four
        times. So the source's section also starts at a block, and can be hashed.
        """
        if section.tensor not in self._sources:
            return section, window
        source, itemsize = self._sources[section.tensor][0], section.tensor.itemsize
        start, size = (n // itemsize * source.itemsize for n in (section.start, section.nbytes))
        return Section(source, start, size, 0), np.empty(size, np.uint8).data

    def _convert(
        self, sources: list[tuple[Section, memoryview]], batch: list[tuple[Section, memoryview]]
    ) -> None:
        import torch  # imported here, so that a conversion without a cast does not need it

        for (source, data), (section, window) in zip(sources, batch, strict=True):
            if source is section:
                continue
            if source.tensor.digest is not None:
                self._hashes[source.tensor, source.start // BLOCK] = block_hashes(data)
            before = torch.frombuffer(data, dtype=getattr(torch, source.tensor.dtype))
            after = torch.frombuffer(window, dtype=getattr(torch, section.tensor.dtype))
            after.copy_(before)
            # This quick test nearly always passes, and then spares the full one below.
            is_finite = all(each.isfinite() for each in after.aminmax())
            if not is_finite and (after.isinf() & before.isfinite()).any():
                self._overflowed[self._sources[section.tensor][1]] = None
