"""Collects and checks the reads of one get, so that nothing is written until all are known good."""

from typing import NamedTuple

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.memory import PAGE, prefer_huge_pages
from meshstore_core.planner.contents import Found
from meshstore_core.planner.partial import destination_fill
from meshstore_core.regions import Layout, Region, local_shape, whole_region
from meshstore_core.schema import Path, label
from meshstore_core.workers import in_thread

from .._client import bridge
from .._dtensor.modes import plain_torch
from .._dtensor.tensors import Local
from .._transports.staging import Streams
from .._values import objects
from .._values.dtypes import can_cast, stored_dtype
from .snapshot import Held, Read, Snapshot
from .views import view_tensors


class Pickled(NamedTuple):
    """Stands for an object until `Filling.run` has read it."""

    position: int


class Filling:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._reads: list[Read] = []
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._fresh: dict[tuple[Held, Found], torch.Tensor] = {}
        self._claimed: dict[object, list[Read]] = {}  # by destination memory
        self._filled: list[Local] = []
        self._touched: list[torch.Tensor] = []
        self._pickled: list[tuple[Held, Path]] = []
        self._objects: list[object] = []

    def new_tensor(self, held: Held, path: Path, box: Layout | None = None) -> torch.Tensor:
        entry = held.contents.entries[path]
        if box is not None:
            check_tensor(held, path, box.shape)
            return self._allocate(held, entry, box.region(()))
        if not path and not self._fresh:  # a tensor by itself has no ties, and here no view
            return self._allocate(held, entry, whole_region(entry.alike.group.layout.shape))
        if (held, entry) not in self._fresh:  # tied entries stay tied
            region = whole_region(entry.alike.group.layout.shape)
            self._fresh[held, entry] = self._allocate(held, entry, region)
        return self._fresh[held, entry]

    async def use_views(self, held: Held, root: Path) -> None:
        """Let `new_tensor` give views of the store's memory for the entries that allow one."""
        found = (held.contents.entries[path] for path in held.contents.below(root))
        tensors = {entry for entry in found if entry.alike.kind >= 0}
        views = await bridge.run(view_tensors(self._snapshot, held, tensors))
        self._fresh.update({(held, entry): view for entry, view in views.items()})

    def new_object(self, held: Held, path: Path) -> Pickled:
        self._pickled.append((held, path))
        return Pickled(len(self._pickled) - 1)

    def resolve(self, value: object) -> object:
        return self._objects[value.position] if type(value) is Pickled else value

    def into(self, held: Held, path: Path, local: Local) -> None:
        """Fill a rank's share of a destination from one stored tensor."""
        entry = check_tensor(held, path, local.layout.shape, local.tensor.dtype)
        if (region := self.region_of(local)) is not None:
            self.add(local.tensor, [Read(held, entry, region, local.tensor)])

    def region_of(self, local: Local) -> Region | None:
        """The region that a destination wants read, if any."""
        tensor, layout, coordinate, _ = local
        self._filled.append(local)
        if coordinate is None or not tensor.numel():
            return None
        self._touched.append(tensor)
        if layout.partial and (constant := destination_fill(layout, coordinate)) is not None:
            self._constants.append((tensor, constant))
            return None
        return layout.region(coordinate)

    def add(self, tensor: torch.Tensor, reads: list[Read]) -> None:
        """Of destinations that are the same memory the last counts, as in `load_state_dict`."""
        self._claimed[_memory(tensor)] = reads

    def fills(self, local: Local) -> bool:
        """Whether this is one of the destinations so far, under another name."""
        if not local.tensor.numel():  # a rank with no share can tell only by the layout
            return local.mesh is not None and any(local.layout == e.layout for e in self._filled)
        return _memory(local.tensor) in self._claimed

    async def run(self, streams: Streams) -> None:
        snapshot = self._snapshot
        wanted = [(held, held.contents.entries[path]) for held, path in self._pickled]
        pickles = await snapshot.read_objects(wanted)
        with plain_torch():
            self._objects = [
                objects.loads(pickled, label(held.manifest.key, path))
                for pickled, (held, path) in zip(pickles, self._pickled, strict=True)
            ]
        if self._touched:  # so that autograd notices, as it would a `copy_`
            torch.autograd.graph.increment_version(self._touched)
        await snapshot.read(
            self._reads + [r for each in self._claimed.values() for r in each], streams
        )
        if self._constants:
            await in_thread(streams.fill, self._constants)

    def _allocate(self, held: Held, entry: Found, region: Region) -> torch.Tensor:
        tensor = torch.empty(
            local_shape(region), dtype=stored_dtype(entry.alike.group), device="cpu"
        )
        if (nbytes := tensor.nbytes) >= 2 * PAGE:
            prefer_huge_pages(tensor.data_ptr(), nbytes)
        if nbytes:
            self._reads.append(Read(held, entry, region, tensor))
        return tensor


def _memory(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def check_tensor(
    held: Held, path: Path, shape: tuple[int, ...] | None, dtype: torch.dtype | None = None
) -> Found:
    """The entry at `path`, if it can fill a destination of this global shape and dtype."""
    entry = held.contents.entries[path]
    alike = entry.alike
    if alike.kind < 0:
        raise InvalidTypeError(
            f"{label(held.manifest.key, path)} holds {alike.description}, but the destination "
            "is a tensor; get it without one"
        )
    if shape is not None and shape != alike.group.layout.shape:
        raise InvalidValueError(
            f"{label(held.manifest.key, path)} has shape {alike.group.layout.shape}, but the "
            f"destination's global shape is {shape}; match it, or name a box with a TensorSlice"
        )
    stored = stored_dtype(alike.group)
    if dtype is not None and dtype is not stored and not can_cast(stored, dtype):
        raise InvalidTypeError(
            f"{label(held.manifest.key, path)} is {stored}, but the destination is {dtype}; "
            "a get casts only between floating types"
        )
    return entry


def check_writable(tensor: torch.Tensor, key: str, path: Path) -> None:
    if tensor.is_contiguous():
        return
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                raise InvalidValueError(
                    f"{label(key, path)}: elements of the destination share memory, as after "
                    "expand(); pass its clone()"
                )
            reach += stride * (size - 1)
