"""One version's tensors as lazy ones, for an engine's own loader.

`_dtensor/lazy.py` follows what the loader does to each tensor, and `planner/strided.py` turns the
view that it copies into regions. They are read here, as any get reads them. One snapshot serves the
whole block, so the controller is asked at its start and end only, as are this host's volumes.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.contents import Found
from meshstore_core.planner.strided import View, locate
from meshstore_core.regions import Shape, local_shape, numel, packed_strides, whole_region
from meshstore_core.schema import Path, entry_name, label, unwrapped_name

from .._arguments import DEFAULT_STORE, check_key, check_version
from .._client import bridge
from .._client.following import Mark, pin
from .._dtensor.lazy import LazyTensor
from .._dtensor.modes import plain_torch
from .._dtensor.private import HAS_LAZY_TENSORS
from .._dtensor.tensors import Unwrapper
from .._get.mapped import MappedVersion
from .._get.names import EntryName, find_entry
from .._get.reads import has_repeats
from .._get.snapshot import HeldVersion, Snapshot, TensorRead
from .._transports.staging import Streams, is_direct
from .._values.dtypes import can_cast, stored_dtype
from .._values.naming import NamingErrors

logger = logging.getLogger("meshstore")

# Up to here, a cast or a copy to a GPU is over before the ring of staging buffers has started.
SMALL_BYTES = 4 << 20


class Weights:
    """The `(name, lazy tensor)` pairs of one version, in the order in which they were put.

    It can be iterated many times, and gives new tensors each time.

    Attributes:
        version: The version's number.
        read_bytes: How many stored bytes have been read so far.
    """

    def __init__(self, snapshot: Snapshot, held: HeldVersion, root: Path, mark: Mark) -> None:
        self.version = mark.version
        self.read_bytes = 0
        self._mark = mark
        self._snapshot: Snapshot | None = snapshot
        self._mapped: MappedVersion | None = None
        self._held = held
        self._copies: list[weakref.WeakMethod[Callable[[], object]]] = []
        self._counting = threading.Lock()
        self._key = key = held.manifest.key
        contents = held.contents
        self._paths: dict[str, Path] = {}
        for path in contents.leaves(root):
            if path != root and contents.entries[path].alike.kind >= 0:
                name = unwrapped_name(entry_name(path[len(root) :]))
                if self._paths.setdefault(name, path) != path:
                    raise InvalidValueError(
                        f"{label(key)}: entries {self._paths[name]} and {path} are both called "
                        f"{name!r}; rename one"
                    )
        if not self._paths:
            raise InvalidTypeError(f"{label(key, root)} is no state dict of tensors; use ts.get")

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, path in self._paths.items():
            yield name, LazyTensor.of(_StoredTensor(self, self._held, path))

    def _shapes(self) -> dict[str, Shape]:
        entries = self._held.contents.entries
        return {name: entries[path].alike.group.layout.shape for name, path in self._paths.items()}

    async def _open(self, snapshot: Snapshot) -> None:
        """On the client's loop."""
        self._check_not_lost(snapshot)
        self._mapped = MappedVersion(snapshot, self._held)
        await self._mapped.open()

    def _check_not_lost(self, snapshot: Snapshot) -> None:
        """A loader should not find it out halfway through."""
        if any(part.nbytes and not part.locations for part in self._held.manifest.stored):
            entries = {self._held.contents.entries[path] for path in self._paths.values()}
            shapes = ((each, each.alike.group.layout.shape) for each in entries)
            wanted = [
                (self._held, each, whole_region(shape), packed_strides(shape))
                for each, shape in shapes
                if 0 not in shape
            ]
            if wanted:
                snapshot.plan_once(wanted)

    def _read(self, what: str, reads: list[TensorRead]) -> None:
        if self._snapshot is None:
            raise InvalidValueError(
                f"{what} cannot be read, as its `with ts.weights` block has ended. To keep a "
                "tensor, take its clone() inside the block."
            )
        with NamingErrors([self._key]):
            if not self._read_here(reads):
                bridge.block(self._snapshot.read(reads, Streams(read.tensor for read in reads)))
        with self._counting:
            self.read_bytes += sum(numel(r.region) * r.entry.alike.group.itemsize for r in reads)

    def _read_here(self, reads: list[TensorRead]) -> bool:
        """For parts of one target. False unless this thread can do it all, with no round trip."""
        dtype = stored_dtype(reads[0].entry.alike.group)
        if self._mapped is None or is_direct(reads[0].tensor, dtype):
            return self._mapped is not None and self._mapped.read(reads)
        if sum(read.tensor.numel() for read in reads) * dtype.itemsize > SMALL_BYTES:
            return False
        staged = [
            TensorRead(
                r.held, r.entry, r.region, torch.empty(r.tensor.shape, dtype=dtype, device="cpu")
            )
            for r in reads
        ]
        if is_read := self._mapped.read(staged):
            for read, values in zip(reads, staged, strict=True):
                read.tensor.copy_(values.tensor)
        return is_read

    def _finish_copies(self) -> None:
        """A cast or a packed copy is its maker's to keep, so those still in use are read now."""
        with plain_torch():
            while self._copies:
                if finish := self._copies.pop()():
                    finish()

    def _close(self) -> None:
        self._snapshot = None
        if self._mapped is not None:
            bridge.post(self._mapped.close)


class _StoredTensor:
    """The `Source` of a lazy tensor."""

    def __init__(self, weights: Weights, held: HeldVersion, path: Path) -> None:
        self._weights, self._held = weights, held
        self._entry: Found = held.contents.entries[path]
        self.name = label(held.manifest.key, path)
        self.shape = self._entry.alike.group.layout.shape
        self.dtype = stored_dtype(self._entry.alike.group)

    def note_copy(self, finish: Callable[[], object]) -> None:
        self._weights._copies.append(weakref.WeakMethod(finish))

    def read(self, views: tuple[View, ...], target: torch.Tensor) -> None:
        if not target.numel():
            return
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
        """Whether a get could. For the rest, torch's own `copy_` decides."""
        is_castable = target.dtype is self.dtype or can_cast(self.dtype, target.dtype)
        return is_castable and (target.is_cpu or target.is_cuda) and not has_repeats(target)

    def _cut_from_whole(self, views: tuple[View, ...]) -> torch.Tensor:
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
    """Pin a version of a state dict, and give its tensors to an engine's own loader.

    Each pair is a dotted name and a tensor with the whole shape, of which nothing has been read.
    The loader cuts it as it would any tensor: by `narrow`, slices, `split`, `chunk`, `unbind`,
    `select`, transposes, reshapes and casts. Its `copy_` into a parameter then reads just those
    elements, straight into place, and returns once they are there. Any other operation reads the
    tensor first and goes on. The "meshstore" logger names each such at the debug level.

    It uses no collective. For ranks to read the same version, pass them its number.

    Args:
        version: By default the newest.
        entry: A subtree, such as "model" of a training state. Names are relative to it.

    Yields:
        The pairs, as an iterable that also has `version` and `read_bytes`. Entries that are no
        tensors are left out, and so is what `torch.compile` and other wrappers add to a name.
        The tensors and their views can be read only inside the block; keep a `clone()`.

    Raises:
        NotFoundError: There is no such key, version or entry, or it was lost with a volume.

    Example::

        with ts.weights("policy") as weights:
            for name, tensor in weights:
                shards[name].copy_(tensor.chunk(world_size)[rank])
    """
    key = check_key(key)
    if not HAS_LAZY_TENSORS:
        raise InvalidTypeError(
            f"this release of meshstore cannot make lazy tensors on torch {torch.__version__} "
            "(`meshstore doctor` says why); upgrade it, or use get_state_dict"
        )
    with ExitStack() as stack:
        with NamingErrors([key]):
            pinned = bridge.block(bridge.run(pin(store_name, key, check_version(version))))
            stack.callback(pinned.release_now)
            snapshot = Snapshot(store_name, [key], pinned.mark.version)
            stack.callback(snapshot.close)
            bridge.block(snapshot.__aenter__())
            held = snapshot.candidates[0][0]
            root = () if entry is None else find_entry([(held, entry)], key)[1]
            found = Weights(snapshot, held, root, pinned.mark)
            stack.callback(found._close)
            bridge.block(bridge.run(found._open(snapshot)))
        yield found
        found._finish_copies()
