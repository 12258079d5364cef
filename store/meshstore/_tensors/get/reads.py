"""Collects and checks the reads of one get, so that nothing is written until all are valid.

A `ReadCollector` is used in three phases:

1. The get names what it wants. `into` and `into_by_recipe` fill the caller's tensors, and
   `new_tensor` and `new_value` allocate new ones. These check shapes and dtypes, but read nothing.
2. `settle` finds the destinations that share memory, and makes the checks that need no values.
3. `run` makes the checks that do, and passes the reads to the `Source`. It then does what a copy of
   bytes cannot: it fills padding with constants, and encodes values into wrappers such as quantized
   tensors.
"""

from collections.abc import Callable
from functools import partial
from operator import add, gt
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct

from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor import wrappers
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, Local, reach
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values import objects
from meshstore._tensors.values.dtypes import (
    can_cast,
    is_quantized,
    may_overflow,
    overflows,
    stored_dtype,
)
from meshstore._tensors.values.naming import listed
from meshstore._tensors.values.tree import Node, unflatten
from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.memory import PAGE, prefer_huge_pages
from meshstore_core.planner.contents import Found
from meshstore_core.planner.mapping import Cut, Name, Recipe, resolve
from meshstore_core.planner.placements import destination_fill
from meshstore_core.regions import (
    Layout,
    Region,
    Shape,
    intersects,
    local_shape,
    numel,
)
from meshstore_core.schema import CODES, Kind, Path, entry_name, label
from meshstore_core.workers import in_thread

from .mapped import view_tensors
from .snapshot import Snapshot
from .source import HeldVersion, Source, TensorRead, is_plain_copy

CHECKED_BYTES = 64 << 20  # how much is held at a time to check a cast, unless one shard is larger
# How many earlier tensors each is tested against for overlap. This bounds the work where thousands
# of views interleave in one buffer.
MAX_COMPARED = 64

Result = Callable[[], Any]  # returns a value, once `ReadCollector.run` has ended


class _Claim(Struct, eq=False, gc=False):
    """One of the caller's tensors, and the reads that fill it."""

    tensor: torch.Tensor
    path: Path
    reads: list[TensorRead]


class _Encoded(NamedTuple):
    """A wrapper to fill once its values, and any codes that were stored for it, have arrived."""

    what: str
    wrapper: torch.Tensor
    values: torch.Tensor
    region: Region
    codes: list[tuple[dict[str, torch.Tensor], Region]]


class ReadCollector:
    """The reads of one get.

    Attributes:
        reencoded: The names of the wrappers that could not take their stored codes.
    """

    def __init__(self, source: Source, streams: Streams) -> None:
        self.source = source
        self.streams = streams
        self.reencoded: list[str] = []
        self._reads: list[TensorRead] = []  # those into new tensors
        self._claims: list[_Claim] = []  # the caller's tensors
        self._aliases: list[list[_Claim]] = []
        self._entries: set[Found] = set()  # all that go into the caller's tensors
        self._casts: list[tuple[HeldVersion, Path, torch.dtype]] = []
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._encoded: list[_Encoded] = []
        self._fresh: dict[tuple[HeldVersion, Found], torch.Tensor] = {}  # new tensors, by entry
        self._empty: set[Layout] = set()  # of destinations that have no elements on this rank
        self._claimed: tuple[int, set[object]] = 0, set()  # for `fills`: claims seen, their keys
        # Each object to read: its version, and the list and index of the node that is to hold it.
        self._pickled: list[tuple[HeldVersion, list[Node], int]] = []
        self._checks: list[Callable[[], None]] = []

    # New values

    def new_value(self, version: HeldVersion, root: Path, as_meta: bool = False) -> Result:
        """Plan a new copy of the entry at `root`. With `as_meta`, its tensors are not read."""
        nodes: list[Node] = []
        for path in version.contents.below(root):
            kind = version.contents.entries[path].info.kind
            if kind >= 0 and as_meta:
                nodes.append(Node(path, None, meta_tensor(version.contents.entries[path])))
            elif kind >= 0:
                nodes.append(Node(path, None, self.new_tensor(version, path)))
            else:
                if kind == Kind.OBJECT:
                    self._pickled.append((version, nodes, len(nodes)))
                nodes.append(Node(path, Kind(kind), None))
        return partial(unflatten, nodes)

    def new_tensor(
        self, version: HeldVersion, path: Path, box: Layout | None = None
    ) -> torch.Tensor:
        """Allocate a CPU tensor for a stored one, or for a box of it. `run` fills it."""
        entry = version.contents.entries[path]
        if box is not None:
            _check_tensor(version, path, box.shape)
            region = box.region(())
            return self._allocate(version, entry, region, local_shape(region))
        region, shape = entry.info.whole, entry.info.group.layout.shape
        if not path and not self._fresh:  # a lone tensor that is not viewed has nothing to share
            return self._allocate(version, entry, region, shape)
        if (version, entry) not in self._fresh:  # tied entries stay tied
            self._fresh[version, entry] = self._allocate(version, entry, region, shape)
        return self._fresh[version, entry]

    async def use_views(self, version: HeldVersion, root: Path) -> None:
        """Let `new_tensor` give views of the store's memory for the entries that allow one."""
        entries = (version.contents.entries[path] for path in version.contents.below(root))
        tensors = {entry for entry in entries if entry.info.is_tensor}
        assert isinstance(self.source, Snapshot)
        views = await bridge.run(view_tensors(self.source, version, tensors))
        self._fresh.update({(version, entry): view for entry, view in views.items()})

    # The caller's tensors

    def into(self, version: HeldVersion, source: Path, local: Local, path: Path) -> None:
        """Plan to fill `local`, which is at `path` in the destination, from the entry `source`."""
        tensor, layout, coordinate, _ = local
        entry = version.contents.entries[source]
        info = entry.info
        self._entries.add(entry)
        if (
            not info.is_tensor
            or layout.shape != info.group.layout.shape
            or tensor.dtype is not stored_dtype(info.group)
        ):
            self._check(version, source, layout.shape, tensor.dtype)
        if coordinate is None or layout.partial or type(tensor) not in PLAIN_TYPES:
            target = self._target(version, source, local)
            if target is None:
                return
            tensor, region = target
        else:
            region = layout.region(coordinate)
        if all(region):
            self._claims.append(_Claim(tensor, path, [TensorRead(version, entry, region, tensor)]))
        elif local.mesh is not None:
            self._empty.add(layout)

    def into_by_recipe(
        self,
        version: HeldVersion,
        recipe: Recipe,
        sources: dict[Name, Path],
        local: Local,
        path: Path,
    ) -> None:
        """Like `into`, from a recipe of `mapping=`. `sources` has the entry for each name in it."""
        what, dtype = label(version.manifest.key, path), local.tensor.dtype
        entries = {
            name: self._check(version, source, None, dtype) for name, source in sources.items()
        }
        try:
            resolved = resolve(recipe, lambda name: entries[name].info.group.layout.shape)
        except StoreError as error:
            raise type(error)(f"{what}: {error}") from None
        if resolved.shape != local.layout.shape:
            raise InvalidValueError(
                f"{what}: its mapping makes shape {resolved.shape}, but the destination's global "
                f"shape is {local.layout.shape}"
            )
        renamed = sources[recipe] if isinstance(recipe, str | tuple) else None
        target = self._target(version, renamed, local)
        if target is None:
            return
        tensor, region = target
        reads = []
        for name, wanted, cuts in resolved.ingredients(region, ()):
            if name is None:
                self._constants.append((_narrowed(tensor, cuts), 0))
            else:
                reads.append(TensorRead(version, entries[name], wanted, _narrowed(tensor, cuts)))
        self._claims.append(_Claim(tensor, path, reads))

    def fills(self, local: Local) -> bool:
        """Whether this tensor is already being filled under another name, as a tied weight is."""
        if local.coordinate is None or not local.tensor.numel():
            return local.layout in self._empty  # with no memory to compare, go by the layout
        if type(local.tensor) not in PLAIN_TYPES:
            return any(encoded.wrapper is local.tensor for encoded in self._encoded)
        count, claimed = self._claimed
        claimed.update(memory_key(claim.tensor) for claim in self._claims[count:])
        self._claimed = len(self._claims), claimed
        return memory_key(local.tensor) in claimed

    # Running

    def before_writing(self, check: Callable[[], None]) -> None:
        """Have `run` call `check` once the new values are there, and before it fills anything."""
        self._checks.append(check)

    def settle(self) -> None:
        """Check the reads as a whole. Call it after the last one is added, and before `run`."""
        self._claims, self._aliases = _find_aliases(self._claims)
        for version, path, dtype in self._casts:
            self._check_scale_is_read(version, path, dtype)

    @property
    def is_one_copy(self) -> bool:
        """Whether `run` only copies bytes into the caller's tensors, so that it can be repeated."""
        if self._reads or self._constants or self._encoded or self._aliases:
            return False
        reads = (read for claim in self._claims for read in claim.reads)
        return bool(self._claims) and all(map(is_plain_copy, reads))

    async def run(self) -> None:
        """Read everything. What may still be refused comes first, and changes no tensor."""
        source = self.source
        if self._pickled:
            await self._read_objects()
        new = self._reads
        if self._checks:
            await source.peek(new)
            new = []
            for check in self._checks:
                check()
        for aliases in self._aliases:
            await _check_agreement(source, aliases)
        if self._casts:
            await self._check_ranges()
        reads = [read for claim in self._claims for read in claim.reads]
        touched = [claim.tensor for claim in self._claims]
        touched += [tensor for tensor, _ in self._constants]
        if touched:
            torch.autograd.graph.increment_version(touched)  # as a `copy_` would, for autograd
            await source.read(reads + new, self.streams)
        else:
            await source.peek(new)
        if self._constants:
            await in_thread(self.streams.fill, self._constants)
        if self._encoded:
            await in_thread(self._encode)

    async def _read_objects(self) -> None:
        wanted, names = [], []
        for version, nodes, index in self._pickled:
            wanted.append((version, version.contents.entries[nodes[index].path]))
            names.append(label(version.manifest.key, nodes[index].path))
        pickles = await self.source.read_objects(wanted)
        values = await bridge.off_loop(_unpickled, pickles, names, self.source.allow_pickle)
        for (_, nodes, index), value in zip(self._pickled, values, strict=True):
            nodes[index] = Node(nodes[index].path, Kind.OBJECT, value)

    def _check(
        self, version: HeldVersion, source: Path, shape: tuple[int, ...] | None, dtype: torch.dtype
    ) -> Found:
        """Call `_check_tensor`, and note a cast for the later checks."""
        entry = _check_tensor(version, source, shape, dtype)
        self._entries.add(entry)
        if dtype is not stored_dtype(entry.info.group):
            self._casts.append((version, source, dtype))
        return entry

    def _check_scale_is_read(self, version: HeldVersion, path: Path, dtype: torch.dtype) -> None:
        """Refuse to widen an 8-bit float without its scale, as it would pass for the weight."""
        contents = version.contents
        stored = stored_dtype(contents.entries[path].info.group)
        if not is_quantized(stored):
            return
        scales = contents.scales.get(entry_name(path).rpartition(".")[0], [])
        if scales and self._entries.isdisjoint(contents.entries[scale] for scale in scales):
            raise InvalidTypeError(
                f"{label(version.manifest.key, path)} is {stored} with the scale "
                f"{entry_name(scales[0])!r}, which a cast to {dtype} does not apply. Get the scale "
                "in the same call, and apply it yourself."
            )

    async def _check_ranges(self) -> None:
        """Read what a cast may overflow, and raise if it would."""
        batch: list[tuple[_Claim, TensorRead]] = []
        nbytes = 0
        for claim in self._claims:
            for read in claim.reads:
                stored = stored_dtype(read.entry.info.group)
                if may_overflow(stored, read.tensor.dtype):
                    trial = read.into_temporary(stored)
                    batch.append((claim, trial))
                    nbytes += trial.tensor.nbytes
            if nbytes >= CHECKED_BYTES or claim is self._claims[-1]:
                await self.source.peek([read for _, read in batch])
                await in_thread(_raise_on_overflow, batch)
                batch, nbytes = [], 0

    def _target(
        self, version: HeldVersion, source: Path | None, local: Local
    ) -> tuple[torch.Tensor, Region] | None:
        """Return the plain tensor to read into and its region, or None if nothing is to be read.

        An encoded wrapper gets a temporary tensor, from which `_encode` fills it. For a Partial
        destination, such as a sum, one rank gets the value and the others get the constant that
        leaves it unchanged.
        """
        tensor, layout, coordinate, mesh = local
        if coordinate is None or not tensor.numel():
            if mesh is not None:
                self._empty.add(layout)
            return None
        region = layout.region(coordinate)
        constant = destination_fill(layout, coordinate)
        if type(tensor) not in PLAIN_TYPES:
            wrapper, tensor = tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            is_exact = source is not None and not layout.partial
            codes = self._codes(version, source or (), wrapper, region) if is_exact else []
            what = label(version.manifest.key, source or ())
            self._encoded.append(_Encoded(what, wrapper, tensor, region, codes))
        if constant is None:
            return tensor, region
        self._constants.append((tensor, constant))
        return None

    def _allocate(
        self, version: HeldVersion, entry: Found, region: Region, shape: Shape
    ) -> torch.Tensor:
        dtype = stored_dtype(entry.info.group)
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        nbytes = tensor.nbytes
        if nbytes >= 2 * PAGE:
            prefer_huge_pages(tensor.data_ptr(), nbytes)
        if nbytes:
            self._reads.append(TensorRead(version, entry, region, tensor))
        return tensor

    def _codes(
        self, version: HeldVersion, source: Path, wrapper: torch.Tensor, region: Region
    ) -> list[tuple[dict[str, torch.Tensor], Region]]:
        """Plan to read the stored codes for a wrapper's region, if they have its encoding."""
        children, own = version.contents.children, wrappers.codes_of(wrapper)
        if (CODES, repr(source)) not in children:
            return []
        stored = children.get((CODES, repr(source), own[0] if own else ""), [])
        boxes = {path: wrappers.named_box(str(path[-1])) for path in stored}
        whole = version.contents.entries[source].info.whole
        is_covered = sum(map(numel, boxes.values())) == numel(whole)
        if wrappers.box_name(region) is None or not is_covered:
            self.reencoded.append(label(version.manifest.key, source))
            return []
        codes = []
        for path, box in boxes.items():
            if intersects(box, region):
                inner = {
                    str(child[-1]): self.new_tensor(version, child) for child in children[path]
                }
                codes.append((inner, box))
        return codes

    def _encode(self) -> None:
        """Fill each wrapper: exactly from its codes if possible, and otherwise from the values."""
        for what, wrapper, values, region, codes in self._encoded:
            with (
                self.streams.after_caller(wrapper.device),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                try:
                    for tensors, box in codes:
                        on_device = {}
                        for name, tensor in tensors.items():
                            on_device[name] = tensor.to(wrapper.device)
                        wrappers.copy_codes(wrapper, region, on_device, box)
                    if codes:
                        continue
                except Exception:  # as when the wrapper cannot be sliced at that boundary
                    self.reencoded.append(what)
                try:
                    wrapper.copy_(values.to(wrapper.device))
                except Exception as error:
                    raise InvalidTypeError(
                        f"{what}: a {type(wrapper).__name__} does not take plain values by copy_: "
                        f"{error!r}"
                    ) from error


_CPU = torch.device("cpu")


def meta_tensor(entry: Found) -> torch.Tensor:
    """Return a meta tensor of a stored tensor's shape and dtype."""
    group = entry.info.group
    return torch.empty(group.layout.shape, dtype=stored_dtype(group), device="meta")


def _raise_on_overflow(batch: list[tuple[_Claim, TensorRead]]) -> None:
    for claim, read in batch:
        if overflows(read.tensor, claim.tensor.dtype):
            raise InvalidValueError(
                f"{label(read.version.manifest.key, claim.path)} has values that are too large for "
                f"{claim.tensor.dtype}, and would become inf. Pass a destination of a wider dtype."
            )


def _unpickled(pickles: list[bytes], names: list[str], allow_pickle: bool) -> list[object]:
    with plain_torch():
        return [objects.loads(*pair, allow_pickle) for pair in zip(pickles, names, strict=True)]


def _narrowed(tensor: torch.Tensor, cuts: tuple[Cut, ...]) -> torch.Tensor:
    view = tensor.detach() if cuts else tensor
    for dim, start, size in cuts:
        view = view.narrow(dim, start, size) if size else view.select(dim, start)
    return view


def _check_tensor(
    version: HeldVersion,
    path: Path,
    shape: tuple[int, ...] | None,
    dtype: torch.dtype | None = None,
) -> Found:
    """Return the entry at `path`. Raise unless it can fill this global shape and dtype."""
    entry, what = version.contents.entries[path], label(version.manifest.key, path)
    if not entry.info.is_tensor:
        raise InvalidTypeError(
            f"{what} holds {entry.info.description}, but the destination is a tensor. Get it "
            "without a destination tensor."
        )
    group = entry.info.group
    if shape is not None and shape != group.layout.shape:
        raise InvalidValueError(
            f"{what} has shape {group.layout.shape}, but the destination's global shape is "
            f"{shape}. Build the model, or the tensor, with the stored sizes. Only ts.get with a "
            "TensorSlice reads a part."
        )
    stored = stored_dtype(group)
    if dtype is None or dtype is stored:
        return entry
    if not can_cast(stored, dtype):
        raise InvalidTypeError(
            f"{what} is {stored}, but the destination is {dtype}, and a get casts only between "
            "floating types. Pass a destination of the stored dtype."
        )
    if is_quantized(dtype):
        raise InvalidTypeError(
            f"{what} is {stored}, and a cast to {dtype} has no scale, so large values would "
            "saturate and small ones vanish. Get it into a wider tensor, and quantize that."
        )
    return entry


# Destinations that share memory, such as tied weights or overlapping views of one buffer
#
# They can all be filled only if their stored values agree wherever they overlap. Many checkpoints
# hold a tied weight twice, and that is fine. An untied head into a tied model is not, and only the
# values tell the two apart. So such reads are first tried on a copy of that memory.


def memory_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors with exactly the same elements in memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def _find_aliases(claims: list[_Claim]) -> tuple[list[_Claim], list[list[_Claim]]]:
    """Return the claims without repeats of a tie, and the sets of them that share memory."""
    starts = [claim.tensor.data_ptr() for claim in claims]
    stops = map(add, starts, [reach(claim.tensor) for claim in claims])
    if not any(map(gt, sorted(stops), sorted(starts)[1:])):
        return claims, []

    distinct = {}
    for claim in claims:
        sources = [(read.version, read.entry, read.region) for read in claim.reads]
        distinct[memory_key(claim.tensor), *sources] = claim
    claims = list(distinct.values())
    set_of: dict[_Claim, list[_Claim]] = {}
    nearby: list[_Claim] = []
    for claim in sorted(claims, key=lambda claim: claim.tensor.data_ptr()):
        start = claim.tensor.data_ptr()
        nearby = [other for other in nearby[-MAX_COMPARED:] if _end(other) > start]
        members = set_of[claim] = [claim]
        for other in nearby:
            if set_of[other] is not members and _overlap(claim.tensor, other.tensor):
                members += set_of[other]
                set_of.update(dict.fromkeys(set_of[other], members))
        nearby.append(claim)
    sets = {id(members): members for members in set_of.values() if len(members) > 1}
    return claims, list(sets.values())


async def _check_agreement(source: Source, aliases: list[_Claim]) -> None:
    """Raise unless each of these claims would hold its stored values once all were filled."""
    base = min(claim.tensor.data_ptr() for claim in aliases) // 16 * 16  # aligned for any dtype
    memory = torch.empty(max(map(_end, aliases)) - base, dtype=torch.uint8, device="cpu").numpy()
    trials, mirrors = [], []
    for read in (read for claim in aliases for read in claim.reads):
        trials.append(read.into_temporary(read.tensor.dtype))
        mirrors.append(_as_array(read.tensor, memory.ctypes.data - base))
    await source.peek(trials)
    stored = [_as_array(trial.tensor) for trial in trials]
    for mirror, array in zip(mirrors, stored, strict=True):
        mirror[...] = array
    if not all(map(np.array_equal, mirrors, stored)):
        names = sorted({entry_name(claim.path) for claim in aliases})
        raise InvalidValueError(
            f"the destinations {listed(names, 8)} share memory, as tied weights do, but their "
            "stored values differ. Untie them, or leave out the one that you do not want."
        )


def _end(claim: _Claim) -> int:
    return claim.tensor.data_ptr() + reach(claim.tensor)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share an element. Column views of one buffer interleave, but do not."""
    try:
        return np.shares_memory(_as_array(first), _as_array(second), 100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _as_array(tensor: torch.Tensor, shift: int = 0) -> np.ndarray:
    """Return an array with the tensor's strides, at its address plus `shift`. It owns nothing."""
    interface = {
        "version": 3,
        "typestr": f"<u{tensor.itemsize}" if tensor.itemsize <= 8 else f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr() + shift, False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
