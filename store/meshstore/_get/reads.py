"""Collects and checks the reads of one get, so that nothing is written until all are valid.

A `ReadCollector` is used in three phases:

1. The get names what it wants. `into` and `into_by_recipe` fill the caller's tensors, and
   `new_tensor` and `new_value` allocate new ones. These check shapes and dtypes, but read nothing.
2. `settle` orders the reads of destinations that share memory, such as tied weights or overlapping
   views of one buffer. The last one wins, as in `load_state_dict`.
3. `run` passes the reads to the `Snapshot`. It then does what a copy of bytes cannot: it fills
   padding with constants, and encodes values into wrappers such as quantized tensors.
"""

from collections.abc import Callable
from operator import add, gt
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct

from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.memory import PAGE, prefer_huge_pages
from meshstore_core.planner.contents import Found
from meshstore_core.planner.mapping import Cut, Name, Recipe, resolve
from meshstore_core.planner.placements import destination_fill
from meshstore_core.regions import Layout, Region, intersects, local_shape, numel, whole_region
from meshstore_core.schema import CODES, Kind, Path, entry_name, label
from meshstore_core.workers import in_thread

from .._client import bridge
from .._dtensor import wrappers
from .._dtensor.modes import plain_torch
from .._dtensor.tensors import PLAIN_TYPES, Local
from .._transports.staging import Streams
from .._values import objects
from .._values.dtypes import can_cast, is_quantized, stored_dtype
from .._values.shares import reach
from .._values.tree import Node, unflatten
from .snapshot import HeldVersion, Snapshot, TensorRead
from .views import view_tensors

# How many earlier tensors each is tested against for overlap. This bounds the work where thousands
# of views interleave in one buffer.
MAX_COMPARED = 64


class Claim(Struct, gc=False):
    """One of the caller's tensors, and the reads that fill it."""

    tensor: torch.Tensor
    path: Path
    reads: list[TensorRead]


def memory_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors with exactly the same elements in memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def separate(claims: list[Claim]) -> tuple[list[list[TensorRead]], list[Claim]]:
    """Split the reads into passes, such that the last claim on any memory is written last.

    The reads of one pass run concurrently, so they must not overlap. Usually nothing overlaps, and
    there is one pass. Also returns the claims that another stored tensor overwrites, wholly or in
    part.
    """
    starts = [claim.tensor.data_ptr() for claim in claims]
    stops = list(map(add, starts, [reach(claim.tensor) for claim in claims]))
    if not any(map(gt, sorted(stops), sorted(starts)[1:])):
        return [[read for claim in claims for read in claim.reads]], []

    last = {memory_key(claim.tensor): index for index, claim in enumerate(claims)}
    losers = {
        index
        for index, claim in enumerate(claims)
        if _sources(claim) != _sources(claims[last[memory_key(claim.tensor)]])
    }
    before: dict[int, list[int]] = {index: [] for index in sorted(last.values())}
    nearby: list[int] = []
    for index in sorted(before, key=starts.__getitem__):
        nearby = [other for other in nearby[-MAX_COMPARED:] if stops[other] > starts[index]]
        for other in nearby:
            if _overlap(claims[index].tensor, claims[other].tensor):
                before[max(index, other)].append(min(index, other))
                losers.add(min(index, other))
        nearby.append(index)
    passes: dict[int, list[TensorRead]] = {0: []}
    number: dict[int, int] = {}
    for index, earlier in before.items():
        number[index] = max((number[other] + 1 for other in earlier), default=0)
        passes.setdefault(number[index], []).extend(claims[index].reads)
    return list(passes.values()), [claims[index] for index in sorted(losers)]


def _sources(claim: Claim) -> list[object]:
    return [(read.held, read.entry, read.region) for read in claim.reads]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share an element. Column views of one buffer interleave, but do not."""
    try:
        return np.shares_memory(_as_array(first), _as_array(second), 100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return an array with the tensor's address and strides. It must never be read."""
    interface = {
        "version": 3,
        "typestr": f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


Result = Callable[[], Any]  # returns a value, once `ReadCollector.run` has ended


class Pickled(NamedTuple):
    """A placeholder for an object until `ReadCollector.run` has read it."""

    position: int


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
        warnings: For each warning's text, the names of the entries that it applies to. The get
            emits each text once, with the list of names.
    """

    def __init__(self, snapshot: Snapshot, streams: Streams) -> None:
        self.snapshot = snapshot
        self.streams = streams
        self.warnings: dict[str, list[str]] = {}
        self._reads: list[TensorRead] = []  # those into new tensors
        self._claims: list[Claim] = []  # the caller's tensors
        self._passes: list[list[TensorRead]] = []
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._encoded: list[_Encoded] = []
        self._overwritten: list[tuple[Claim, torch.Tensor]] = []  # with what each should hold
        self._fresh: dict[tuple[HeldVersion, Found], torch.Tensor] = {}  # new tensors, by entry
        self._empty: set[Layout] = set()  # of destinations that have no elements on this rank
        self._claimed: tuple[int, set[object]] = 0, set()  # for `fills`: claims seen, their keys
        self._pickled: list[tuple[HeldVersion, Path]] = []
        self._objects: list[object] = []

    def warn(self, problem: str, path: Path) -> None:
        self.warnings.setdefault(problem, []).append(entry_name(path))

    # New values

    def new_value(self, held: HeldVersion, root: Path) -> Result:
        """Plan a new copy of the entry at `root`, with everything in it."""
        nodes = []
        for path in held.contents.below(root):
            kind = held.contents.entries[path].info.kind
            if kind >= 0:
                nodes.append(Node(path, None, self.new_tensor(held, path)))
            else:
                value = self.new_object(held, path) if kind == Kind.OBJECT else None
                nodes.append(Node(path, Kind(kind), value))
        return lambda: unflatten(Node(p, kind, self.resolve(value)) for p, kind, value in nodes)

    def new_tensor(self, held: HeldVersion, path: Path, box: Layout | None = None) -> torch.Tensor:
        """Allocate a CPU tensor for a stored one, or for a box of it. `run` fills it."""
        entry = held.contents.entries[path]
        if box is not None:
            check_tensor(held, path, box.shape)
            return self._allocate(held, entry, box.region(()))
        region = whole_region(entry.info.group.layout.shape)
        if not path and not self._fresh:  # a lone tensor that is not viewed has nothing to share
            return self._allocate(held, entry, region)
        if (held, entry) not in self._fresh:  # tied entries stay tied
            self._fresh[held, entry] = self._allocate(held, entry, region)
        return self._fresh[held, entry]

    def new_object(self, held: HeldVersion, path: Path) -> Pickled:
        self._pickled.append((held, path))
        return Pickled(len(self._pickled) - 1)

    def resolve(self, value: object) -> object:
        return self._objects[value.position] if type(value) is Pickled else value

    async def use_views(self, held: HeldVersion, root: Path) -> None:
        """Let `new_tensor` give views of the store's memory for the entries that allow one."""
        found = (held.contents.entries[path] for path in held.contents.below(root))
        tensors = {entry for entry in found if entry.info.is_tensor}
        views = await bridge.run(view_tensors(self.snapshot, held, tensors))
        self._fresh.update({(held, entry): view for entry, view in views.items()})

    # The caller's tensors

    def into(self, held: HeldVersion, source: Path, local: Local, path: Path) -> None:
        """Plan to fill `local`, which is at `path` in the destination, from the entry `source`."""
        tensor, layout, coordinate, _ = local
        entry = held.contents.entries[source]
        info = entry.info
        if (
            not info.is_tensor
            or layout.shape != info.group.layout.shape
            or tensor.dtype is not stored_dtype(info.group)
        ):
            self._check(held, source, layout.shape, tensor.dtype)
        if coordinate is None or layout.partial or type(tensor) not in PLAIN_TYPES:
            if (found := self._target(held, source, local)) is None:
                return
            tensor, region = found
        else:
            region = layout.region(coordinate)
        if all(region):
            self._claims.append(Claim(tensor, path, [TensorRead(held, entry, region, tensor)]))
        elif local.mesh is not None:
            self._empty.add(layout)

    def into_by_recipe(
        self, held: HeldVersion, recipe: Recipe, sources: dict[Name, Path], local: Local, path: Path
    ) -> None:
        """Like `into`, from a recipe of `mapping=`. `sources` has the entry for each name in it."""
        what, dtype = label(held.manifest.key, path), local.tensor.dtype
        entries = {name: self._check(held, at, None, dtype) for name, at in sources.items()}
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
        if (found := self._target(held, renamed, local)) is not None:
            (tensor, region), reads = found, []
            for name, wanted, cuts in resolved.ingredients(region, ()):
                if name is None:
                    self._constants.append((_narrowed(tensor, cuts), 0))
                else:
                    reads.append(TensorRead(held, entries[name], wanted, _narrowed(tensor, cuts)))
            self._claims.append(Claim(tensor, path, reads))

    def fills(self, local: Local) -> bool:
        """Whether this tensor is already being filled under another name, as a tied weight is."""
        if local.coordinate is None or not local.tensor.numel():
            return local.layout in self._empty  # with no memory to compare, go by the layout
        if type(local.tensor) not in PLAIN_TYPES:
            return any(each.wrapper is local.tensor for each in self._encoded)
        count, claimed = self._claimed
        claimed.update(memory_key(claim.tensor) for claim in self._claims[count:])
        self._claimed = len(self._claims), claimed
        return memory_key(local.tensor) in claimed

    # Running

    def settle(self) -> None:
        """Order the reads. Call it after the last one is added, and before `run`."""
        self._passes, aliased = separate(self._claims)
        for claim in aliased:
            # Many checkpoints hold tied weights twice, which deserves no warning. Only the values
            # show whether they differ, so the overwritten one is read too, and compared.
            if len(claim.reads) == 1 and (read := claim.reads[0]).tensor is claim.tensor:
                expected = torch.empty(claim.tensor.shape, dtype=claim.tensor.dtype, device=_CPU)
                self._reads.append(TensorRead(read.held, read.entry, read.region, expected))
                self._overwritten.append((claim, expected))
            else:
                self.warn(_ALIASED, claim.path)
        self._passes[0] += self._reads

    @property
    def has_one_pass(self) -> bool:
        """Whether `run` is a single `Snapshot.read`, into the caller's own tensors."""
        return len(self._passes) == 1 and not (self._reads or self._constants or self._encoded)

    async def run(self) -> None:
        """Read everything. Objects come first, so that a bad pickle changes no tensor."""
        snapshot = self.snapshot
        if self._pickled:
            wanted = [(held, held.contents.entries[path]) for held, path in self._pickled]
            pickles = await snapshot.read_objects(wanted)
            names = [label(held.manifest.key, path) for held, path in self._pickled]
            self._objects = await bridge.off_loop(_unpickled, pickles, names)
        if touched := [claim.tensor for claim in self._claims] + [t for t, _ in self._constants]:
            torch.autograd.graph.increment_version(touched)  # as a `copy_` would, for autograd
        for reads in self._passes:
            await snapshot.read(reads, self.streams)
        if self._constants:
            await in_thread(self.streams.fill, self._constants)
        if self._encoded:
            await in_thread(self._encode)
        if self._overwritten:
            await in_thread(self._compare_overwritten)

    def _compare_overwritten(self) -> None:
        for claim, expected in self._overwritten:
            with self.streams.after_caller(claim.tensor.device):
                held = torch.empty_like(expected).copy_(claim.tensor.detach())
            if not torch.equal(*(each.view(-1).view(torch.uint8) for each in (held, expected))):
                self.warn(_ALIASED, claim.path)

    def _check(
        self, held: HeldVersion, source: Path, shape: tuple[int, ...] | None, dtype: torch.dtype
    ) -> Found:
        """Call `check_tensor`, and warn of a cast to or from a quantized dtype."""
        entry = check_tensor(held, source, shape, dtype)
        stored = stored_dtype(entry.info.group)
        if dtype is not stored and is_quantized(dtype):
            self.warn(_UNSCALED.format(stored=stored, dtype=dtype), source)
        elif dtype is not stored and is_quantized(stored) and _has_scale(held, source):
            self.warn(_STILL_SCALED.format(stored=stored, dtype=dtype), source)
        return entry

    def _target(
        self, held: HeldVersion, source: Path | None, local: Local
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
            codes = self._codes(held, source or (), wrapper, region) if is_exact else []
            what = label(held.manifest.key, source or ())
            self._encoded.append(_Encoded(what, wrapper, tensor, region, codes))
        if constant is None:
            return tensor, region
        self._constants.append((tensor, constant))
        return None

    def _allocate(self, held: HeldVersion, entry: Found, region: Region) -> torch.Tensor:
        dtype = stored_dtype(entry.info.group)
        tensor = torch.empty(local_shape(region), dtype=dtype, device=_CPU)
        if (nbytes := tensor.nbytes) >= 2 * PAGE:
            prefer_huge_pages(tensor.data_ptr(), nbytes)
        if nbytes:
            self._reads.append(TensorRead(held, entry, region, tensor))
        return tensor

    def _codes(
        self, held: HeldVersion, source: Path, wrapper: torch.Tensor, region: Region
    ) -> list[tuple[dict[str, torch.Tensor], Region]]:
        """Plan to read the stored codes for a wrapper's region, if they have its encoding."""
        children, own = held.contents.children, wrappers.codes_of(wrapper)
        if (CODES, repr(source)) not in children:
            return []
        stored = children.get((CODES, repr(source), own[0] if own else ""), [])
        boxes = {path: wrappers.named_box(str(path[-1])) for path in stored}
        if wrappers.box_name(region) is None or sum(map(numel, boxes.values())) != numel(
            whole_region(held.contents.entries[source].info.group.layout.shape)
        ):
            self.warn(_REENCODED, source)
            return []
        return [
            ({str(each[-1]): self.new_tensor(held, each) for each in children[path]}, box)
            for path, box in boxes.items()
            if intersects(box, region)
        ]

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
                        on_device = {
                            name: each.to(wrapper.device) for name, each in tensors.items()
                        }
                        wrappers.copy_codes(wrapper, region, on_device, box)
                    if codes:
                        continue
                except Exception:  # as when the wrapper cannot be sliced at that boundary
                    self.warnings.setdefault(_REENCODED, []).append(what)
                try:
                    wrapper.copy_(values.to(wrapper.device))
                except Exception as error:
                    raise InvalidTypeError(
                        f"{what}: a {type(wrapper).__name__} does not take plain values by copy_: "
                        f"{error!r}"
                    ) from error


_CPU = torch.device("cpu")

# Warnings. The names of the entries that each applies to follow its last words.
_ALIASED = (
    "destinations that share memory are filled from stored tensors that differ, and the last one "
    "wins. Untie the destinations to get both. Overwritten"
)
_UNSCALED = (
    "{stored} is cast to {dtype} with no scale, so large values saturate and small ones vanish. "
    "Get it into a wider tensor, and quantize that. Entries that were cast"
)
_STILL_SCALED = (
    "{stored} is cast to {dtype}, but the scale that is stored beside it is not applied. Get the "
    "scale too, and apply it yourself. Entries that were cast"
)
_REENCODED = (
    "the stored codes do not fit the destination's tensor subclass or its shards, so the values "
    "are encoded anew, which may round differently. Entries that were encoded"
)


def _has_scale(held: HeldVersion, source: Path) -> bool:
    return entry_name(source).rpartition(".")[0] in held.contents.scaled_layers


def _unpickled(pickles: list[bytes], names: list[str]) -> list[object]:
    with plain_torch():
        return list(map(objects.loads, pickles, names))


def _narrowed(tensor: torch.Tensor, cuts: tuple[Cut, ...]) -> torch.Tensor:
    view = tensor.detach() if cuts else tensor
    for dim, start, size in cuts:
        view = view.narrow(dim, start, size) if size else view.select(dim, start)
    return view


def check_tensor(
    held: HeldVersion, path: Path, shape: tuple[int, ...] | None, dtype: torch.dtype | None = None
) -> Found:
    """Return the entry at `path`. Raise unless it can fill this global shape and dtype."""
    entry, what = held.contents.entries[path], label(held.manifest.key, path)
    if not entry.info.is_tensor:
        raise InvalidTypeError(
            f"{what} holds {entry.info.description}, but the destination is a tensor. Get it "
            "without a destination tensor."
        )
    group = entry.info.group
    if shape is not None and shape != group.layout.shape:
        raise InvalidValueError(
            f"{what} has shape {group.layout.shape}, but the destination's global shape is "
            f"{shape}. Pass a destination of the stored shape. To read only a part, use ts.get "
            "with a TensorSlice."
        )
    stored = stored_dtype(group)
    if dtype is not None and dtype is not stored and not can_cast(stored, dtype):
        raise InvalidTypeError(
            f"{what} is {stored}, but the destination is {dtype}, and a get casts only between "
            "floating types. Pass a destination of the stored dtype."
        )
    return entry
