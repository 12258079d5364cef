"""`dtype=`: which tensors of a checkpoint are cast as it is written, and the cast itself."""

import warnings

import numpy as np

from meshstore_core.digests import BLOCK, block_hashes
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.schema import CODES, entry_name
from meshstore_core.workers import in_thread

from .files import some
from .model import CheckpointEntry, SavedTensor
from .writing import Fill, Section

FLOATS = ("bfloat16", "float16", "float32", "float64")
_CODE_DTYPES = (
    "int8",
    "uint8",
    "int32",
    "float8",
    "float4",
)  # of quantized weights, by their start


def check_dtype(dtype: object) -> str | None:
    """The name of a `torch.dtype`, or of a dtype that was given by name."""
    if dtype is None:
        return None
    if not isinstance(dtype, str) and type(dtype).__module__ != "torch":
        raise InvalidTypeError(f"dtype must be a torch.dtype or its name, got {dtype!r:.80}")
    if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        raise InvalidValueError(
            f"dtype must be one of {', '.join(FLOATS)}, got {dtype!r:.80}. A narrower one needs "
            "scales, so quantize the tensors yourself."
        )
    return name


class ExportCast:
    """`items` are the entries as they will be written. With no dtype, nothing changes.

    Integers stay as they are. So do scalars, such as a step count, which bfloat16 would round, and
    quantized weights with their scales.
    """

    def __init__(self, items: list[CheckpointEntry], dtype: str | None) -> None:
        self.items = items
        self._dtype = dtype
        self._sources: dict[
            SavedTensor, tuple[SavedTensor, str]
        ] = {}  # and its name, by the cast tensor
        self._hashes: dict[
            tuple[SavedTensor, int], list[bytes]
        ] = {}  # of the sources, by first block
        self._overflowed: dict[str, None] = {}
        if dtype is not None:
            self.items = self._cast_items(items, dtype)

    @property
    def tensors(self) -> set[SavedTensor]:
        return {item.value for item in self.items if item.kind is None}

    def filling(self, fill: Fill) -> Fill:
        """Fills sections of the cast tensors, given a way to fill those of their sources."""

        async def fill_cast(batch: list[tuple[Section, memoryview]]) -> None:
            uncast = [self._source(*each) for each in batch]
            await fill(uncast)
            await in_thread(self._convert, uncast, batch)

        return fill_cast if self._sources else fill

    def check_sources(self) -> None:
        """After the last fill: raise unless the bytes that were cast are those that were saved."""
        hashes: dict[SavedTensor, list[bytes]] = {}
        for source, block in sorted(self._hashes, key=lambda each: each[1]):
            hashes.setdefault(source, []).extend(self._hashes[source, block])
        for source, name in self._sources.values():
            source.check_hashes(hashes.get(source, []), name)

    def warn_of_overflows(self, what: str) -> None:
        if self._overflowed:
            warnings.warn(
                f"{what}: {some(self._overflowed)} had values that are too large for "
                f"{self._dtype}, and were written as infinite. Choose a dtype with a wider range.",
                stacklevel=4,
            )

    def _cast_items(self, items: list[CheckpointEntry], dtype: str) -> list[CheckpointEntry]:
        tensors = [(entry_name(p), t) for p, kind, t in items if kind is None and CODES not in p]
        quantized = {n.rpartition(".")[0] for n, t in tensors if t.dtype.startswith(_CODE_DTYPES)}
        cast: dict[SavedTensor, SavedTensor] = {}
        for name, tensor in tensors:
            layer, _, last = name.rpartition(".")
            is_scale = "scale" in last and layer in quantized
            is_other_float = tensor.dtype in FLOATS and tensor.dtype != dtype
            if is_other_float and tensor.shape and not is_scale and tensor not in cast:
                cast[tensor] = SavedTensor(dtype, tensor.shape)
                self._sources[cast[tensor]] = tensor, name
        # A wrapper's codes stand for its values before the cast.
        stale = {repr(path) for path, kind, value in items if kind is None and value in cast}
        return [
            CheckpointEntry(path, kind, cast.get(value, value) if kind is None else value)
            for path, kind, value in items
            if not (len(path) > 1 and path[0] == CODES and path[1] in stale)
        ]

    def _source(self, section: Section, window: memoryview) -> tuple[Section, memoryview]:
        """A section starts at a multiple of four blocks, so its source starts at a block too."""
        if section.tensor not in self._sources:
            return section, window
        source, itemsize = self._sources[section.tensor][0], section.tensor.itemsize
        start, size = (n // itemsize * source.itemsize for n in (section.start, section.nbytes))
        return Section(source, start, size, 0), np.empty(size, np.uint8).data

    def _convert(
        self, sources: list[tuple[Section, memoryview]], batch: list[tuple[Section, memoryview]]
    ) -> None:
        import torch  # a conversion with no cast does without it

        for (source, data), (section, window) in zip(sources, batch, strict=True):
            if source is section:
                continue
            if source.tensor.digest is not None:
                self._hashes[source.tensor, source.start // BLOCK] = block_hashes(data)
            before = torch.frombuffer(data, dtype=getattr(torch, source.tensor.dtype))
            after = torch.frombuffer(window, dtype=getattr(torch, section.tensor.dtype))
            after.copy_(before)
            is_finite = all(each.isfinite() for each in after.aminmax())  # quick, and nearly always
            if not is_finite and (after.isinf() & before.isfinite()).any():
                self._overflowed[self._sources[section.tensor][1]] = None
