"""`weights`: the tensors of one version as lazy tensors, for an inference engine's own loader.

`_tensors/dtensor/lazy.py` records the views that the loader takes of each tensor. When the loader
copies from one, `planner/strided.py` turns that chain of views into regions of the stored tensor,
and this module reads them as a get would.

A loader makes thousands of such copies, so one snapshot serves the whole `with` block. The
controller and this host's volumes are contacted only at its start and its end.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from meshstore._arguments import DEFAULT_STORE, check_key, check_version
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import Mark, Whereabouts, pin
from meshstore._tensors.dtensor.lazy import LazyTensor
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.private import HAS_LAZY_TENSORS
from meshstore._tensors.dtensor.tensors import Unwrapper, has_repeats, is_on_known_device
from meshstore._tensors.get.mapped import MappedSnapshot
from meshstore._tensors.get.names import EntryName, find_entry
from meshstore._tensors.get.reads import meta_tensor
from meshstore._tensors.get.snapshot import has_lost_parts
from meshstore._tensors.get.source import HeldVersion, TensorRead
from meshstore._tensors.values import objects
from meshstore._tensors.values.dtypes import can_cast, stored_dtype
from meshstore._tensors.values.naming import NamingErrors
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.contents import Found
from meshstore_core.planner.strided import View, locate
from meshstore_core.regions import Shape, local_shape, numel, packed_strides, whole_region
from meshstore_core.schema import METADATA, Path, entry_name, label, unwrapped_name

logger = logging.getLogger("meshstore")

_whereabouts = cache(Whereabouts)  # a process counts as one follower of each key that it loads


class Weights:
    """What `weights` yields: the `(name, lazy tensor)` pairs of one version.

    The pairs come in the order in which they were put, and `len()` counts them. You may iterate
    more than once, and get new lazy tensors each time.

    Attributes:
        version: The number of the version.
        read_bytes: How many stored bytes this process has read so far. Compare it with the size of
            the parameters to find a loader that reads more than it keeps.

    Example:
        >>> _ = ts.put_state_dict({"weight": torch.ones(2, 3), "bias": torch.ones(2)}, "layer")
        >>> with ts.weights("layer") as weights:
        ...     [(name, tuple(tensor.shape)) for name, tensor in weights]
        [('weight', (2, 3)), ('bias', (2,))]
        >>> len(weights), weights.version, weights.read_bytes
        (2, 1, 0)
    """

    def __init__(
        self, snapshot: MappedSnapshot, version: HeldVersion, root: Path, mark: Mark
    ) -> None:
        self.version = mark.version
        self.read_bytes = 0
        self._has_loaded = False  # whether anything was read, other than in a rehearsal
        self._mark = mark
        self._snapshot: MappedSnapshot | None = snapshot
        self._held = version
        self._copies: list[weakref.WeakMethod[Callable[[], object]]] = []
        self._count_lock = threading.Lock()
        self._root = root
        self._reach: dict[str, Shape] | None = None
        self._key = key = version.manifest.key
        contents = version.contents
        self._paths: dict[str, Path] = {}
        for path in contents.leaves(root):
            if path != root and contents.entries[path].info.is_tensor:
                name = unwrapped_name(entry_name(path[len(root) :]))
                if self._paths.setdefault(name, path) != path:
                    raise InvalidValueError(
                        f"{label(key)}: entries {self._paths[name]} and {path} are both called "
                        f"{name!r}. Rename one of them in the state dict that is put."
                    )
        if not self._paths:
            raise InvalidTypeError(
                f"{label(key, root)} is not a state dict of tensors. Read it with ts.get instead."
            )

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self._paths:
            yield name, self._tensor(name)

    def _tensor(self, name: str) -> torch.Tensor:
        return LazyTensor.of(_StoredTensor(self, self._held, name))

    def _shapes(self) -> dict[str, Shape]:
        entries = self._held.contents.entries
        return {name: entries[path].info.group.layout.shape for name, path in self._paths.items()}

    def _is_tied(self, name: str) -> bool:
        """Whether this tensor was put under another name too."""
        entries = [self._held.contents.entries[path] for path in self._paths.values()]
        return entries.count(self._held.contents.entries[self._paths[name]]) > 1

    def _facts(self) -> dict[str, Any]:
        """Return what `_state/huggingface.py` recorded of the model, if anything."""
        entry = self._held.contents.entries.get((*self._root, METADATA))
        if entry is None or self._snapshot is None:
            return {}
        [pickled] = bridge.block(self._snapshot.read_objects([(self._held, entry)]))
        if objects.as_opaque(pickled):  # only a module that is not transformers' puts such there
            return {}
        metadata: Any = objects.loads(pickled, label(self._key), allow_pickle=False)
        return dict(metadata.get("", {}).get("meshstore", {}))

    @contextmanager
    def _measuring_reach(self) -> Iterator[dict[str, Shape]]:
        """Yield, for each tensor that is used in the block, how far into each dim it is used."""
        self._reach = {}
        try:
            yield self._reach
        finally:
            self._reach = None

    async def _check_not_lost(self, snapshot: MappedSnapshot) -> None:
        """Raise `DataLostError` for a lost tensor before the loader has changed any weight."""
        if not has_lost_parts(self._held):
            return
        reads = []
        for entry in {self._held.contents.entries[path] for path in self._paths.values()}:
            if (whole := meta_tensor(entry)).numel():
                reads.append(TensorRead(self._held, entry, whole_region(whole.shape), whole))
        snapshot.check_readable(reads)

    def _read(self, what: str, reads: list[TensorRead]) -> None:
        if self._snapshot is None:
            raise InvalidValueError(
                f"{what} cannot be read, as its `with ts.weights` block has ended. To keep a "
                "tensor, take its clone() inside the block."
            )
        with NamingErrors([self._key]):
            self._snapshot.read_now(reads)
        with self._count_lock:
            self._has_loaded |= self._reach is None
            self.read_bytes += sum(numel(r.region) * r.entry.info.group.itemsize for r in reads)

    def _finish_copies(self) -> None:
        """Read the lazy casts and contiguous copies that the loader still holds.

        With real tensors those would own their memory, so they must stay valid after the block.
        """
        with plain_torch():
            while self._copies:
                if finish := self._copies.pop()():
                    finish()

    def _close(self) -> None:
        self._snapshot = None


class _StoredTensor:
    """One stored entry, as the `Source` from which a lazy tensor reads."""

    def __init__(self, weights: Weights, version: HeldVersion, dotted_name: str) -> None:
        self._weights, self._held, self._dotted_name = weights, version, dotted_name
        path = weights._paths[dotted_name]
        self._entry: Found = version.contents.entries[path]
        self.name = label(version.manifest.key, path)
        self.shape = self._entry.info.group.layout.shape
        self.dtype = stored_dtype(self._entry.info.group)

    def note_copy(self, finish: Callable[[], object]) -> None:
        self._weights._copies.append(weakref.WeakMethod(finish))

    def note_use(self, views: tuple[View, ...]) -> None:
        reach = self._weights._reach
        if reach is None:
            return
        parts = locate(self.shape, views, packed_strides(views[-1].shape))
        regions = [whole_region(self.shape)] if parts is None else [part.region for part in parts]
        for region in regions:
            ends = [max(stop for _, stop in runs) for runs in region]
            earlier = reach.get(self._dotted_name, ends)
            reach[self._dotted_name] = tuple(map(max, ends, earlier))

    def read(self, views: tuple[View, ...], target: torch.Tensor) -> None:
        """Fill `target` with the elements that a chain of views selects from this tensor."""
        if not target.numel():
            return
        self.note_use(views)
        if not self._can_fill(target):
            values = torch.empty(target.shape, dtype=self.dtype, device="cpu")
            self.read(views, values)
            target.copy_(values)
            return
        target = Unwrapper().local(target).tensor.detach()
        if (parts := locate(self.shape, views, target.stride())) is None:
            target.copy_(self._cut_from_whole(views))
            return
        start, reads = int(target.storage_offset()), []
        for region, strides, offset in parts:
            part = target.as_strided(local_shape(region), strides, start + offset)
            reads.append(TensorRead(self._held, self._entry, region, part))
        self._weights._read(self.name, reads)

    def _can_fill(self, target: torch.Tensor) -> bool:
        """Whether a get can write into `target`. If not, torch's `copy_` does it, or raises."""
        is_castable = target.dtype is self.dtype or can_cast(self.dtype, target.dtype)
        return is_castable and is_on_known_device(target) and not has_repeats(target)

    def _cut_from_whole(self, views: tuple[View, ...]) -> torch.Tensor:
        """Read the whole tensor and apply the views, as they select too many separate pieces."""
        logger.debug("%s is read whole, as the elements wanted are scattered", self.name)
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        whole = TensorRead(self._held, self._entry, whole_region(self.shape), values)
        self._weights._read(self.name, [whole])
        for shape, strides, offset in views:
            values = values.contiguous()
            values = values.as_strided(shape, strides, int(values.storage_offset()) + offset)
        return values


@contextmanager
def weights(
    key: str,
    version: int | None = None,
    entry: EntryName | None = None,
    *,
    store_name: str = DEFAULT_STORE,
) -> Iterator[Weights]:
    """Pin a version of a state dict, and hand its tensors to an inference engine's own loader.

    Use it in a `with` block, for an engine whose `load_weights` takes `(name, tensor)` pairs and
    cuts each rank's share out of them. Each tensor is lazy: it has the whole shape, but nothing of
    it has been read. It stays lazy through `narrow`, slices, `split`, `chunk`, `unbind`, `select`,
    transposes, reshapes and casts. A `copy_` from it into a parameter then reads just the elements
    that are left, straight into place, and returns once they are there.

    Any other operation works too, but reads the tensor first. The `meshstore` logger names each
    such operation at the `DEBUG` level.

    Each rank calls it on its own, and it uses no collective. To have all ranks read the same
    version, pass them its number, and keep it pinned until all of them have entered the block.

    Args:
        key: The key of a state dict.
        version: The version to read. By default, the newest. It is kept until the block ends, even
            if newer ones are put.
        entry: A subtree to read in place of the whole, such as `"model"` of a training state. Names
            are then relative to it.
        store_name: The store that holds the key.

    Yields:
        An iterable of `(dotted name, lazy tensor)` pairs, which also has the attributes `version`
            (the version's number) and `read_bytes` (how many stored bytes it has read so far).
            Entries that are not tensors are left out, and the names lose what `torch.compile` and
            activation checkpointing add to them. The tensors and their views can be read only
            inside the block, so take a `clone()` of any that you want to keep.

    Raises:
        NotFoundError: There is no such key, version or entry.
        DataLostError: The version was lost with a volume. This is raised before the block runs.
        InvalidTypeError: The value is not a state dict with tensors in it.
        InvalidValueError: Two entries have the same dotted name.

    Example:
        >>> _ = ts.put_state_dict({"weight": torch.arange(8.0).view(4, 2)}, "engine")
        >>> rank, world_size, shards = 1, 2, {"weight": torch.empty(2, 2)}
        >>> with ts.weights("engine") as weights:
        ...     for name, tensor in weights:
        ...         _ = shards[name].copy_(tensor.chunk(world_size)[rank])
        >>> shards["weight"]
        tensor([[4., 5.],
                [6., 7.]])
        >>> weights.read_bytes  # half of the 32 that are stored
        16
    """
    key = check_key(key)
    if not HAS_LAZY_TENSORS:
        raise InvalidTypeError(
            f"this release of meshstore cannot make lazy tensors on torch {torch.__version__} "
            "(`meshstore doctor` says why). Upgrade meshstore, or use get_state_dict instead."
        )
    with ExitStack() as stack:
        with NamingErrors([key]):
            pinned = bridge.call(pin(store_name, key, check_version(version)))
            stack.callback(pinned.release_now)
            snapshot = MappedSnapshot(store_name, key, pinned.mark.version)
            stack.callback(snapshot.close)
            bridge.block(snapshot.__aenter__())
            held_version = snapshot.candidates[0][0]
            root = () if entry is None else find_entry([(held_version, entry)], key)[1]
            opened = Weights(snapshot, held_version, root, pinned.mark)
            stack.callback(opened._close)
            bridge.call(opened._check_not_lost(snapshot))
        loaded = None  # as it stays if the loader fails halfway
        try:
            yield opened
            opened._finish_copies()
            loaded = pinned.mark
        finally:
            if opened._has_loaded:
                _whereabouts(store_name, key).report(loaded)
