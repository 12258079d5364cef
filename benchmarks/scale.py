"""A simulation: the real catalog, journal and planner, fed the metadata of very large jobs.

No tensor bytes move and no sockets are used. Times are CPU time. The controller's includes
decoding each request, journaling it and encoding its reply.
"""

import argparse
import asyncio
import gc
import math
import os
import statistics
import time
import tracemalloc
from collections import Counter

from msgspec import Raw, msgpack
from rich.console import Console
from rich.table import Table

from meshstore._get import contents as reading
from meshstore_actors.controller.journal import Journal
from meshstore_core.messages.records import (
    Endpoint,
    Location,
    Manifest,
    MeshRanks,
    Stored,
    VolumeInfo,
    Writer,
)
from meshstore_core.messages.to_controller import (
    Begin,
    Commit,
    ControllerRequest,
    Done,
    Hello,
    Item,
    Join,
    Lookup,
    Put,
)
from meshstore_core.messages.to_volume import Free
from meshstore_core.regions import Layout, Step, box_region
from meshstore_core.schema import Entry, Group, Kind, Schema

STEPS = 5
TENSOR_PARALLEL = 8
COLUMN_SHARDED = ("o_proj", "down_proj")

decode_request = msgpack.Decoder(ControllerRequest).decode


def llama_70b():
    shapes = {"embed": (128_256, 8192), "head": (128_256, 8192), "norm": (8192,)}
    for layer in range(80):
        parts = {"q_proj": (8192, 8192), "k_proj": (1024, 8192), "v_proj": (1024, 8192)}
        parts |= {"o_proj": (8192, 8192), "gate_proj": (28_672, 8192), "up_proj": (28_672, 8192)}
        parts |= {"down_proj": (8192, 28_672), "norm1": (8192,), "norm2": (8192,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    return shapes


def trillion_moe():
    shapes = {"embed": (163_840, 7168), "head": (163_840, 7168), "norm": (7168,)}
    expert = {"gate_proj": (2048, 7168), "up_proj": (2048, 7168), "down_proj": (7168, 2048)}
    for layer in range(61):
        parts = {"q_a": (1536, 7168), "q_b": (12_288, 1536), "kv_a": (576, 7168)}
        parts |= {"kv_b": (16_384, 512), "o_proj": (7168, 8192), "router": (384, 7168)}
        parts |= {"norm1": (7168,), "norm2": (7168,)}
        parts |= {f"experts.{e}.{name}": s for e in range(384) for name, s in expert.items()}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    return shapes


def fsdp_schema(shapes, ranks):
    groups, counts, entries = {}, Counter(), [Entry((), int(Kind.DICT), 0)]
    for name, shape in shapes.items():
        entries.append(Entry((name,), groups.setdefault(shape, len(groups)), counts[shape]))
        counts[shape] += 1
    layouts = [Layout(shape, (ranks,), (Step(0, 0),)) for shape in groups]
    return Schema(entries, [Group("bfloat16", 2, each, 0, counts[each.shape]) for each in layouts])


def reader_regions(shapes):
    """What the last rank of a tensor-parallel group wants of every tensor."""
    regions = {}
    for name, shape in shapes.items():
        steps = (Step(0, int(name.endswith(COLUMN_SHARDED))),) if len(shape) > 1 else ()
        regions[name,] = Layout(shape, (TENSOR_PARALLEL,), steps).region((TENSOR_PARALLEL - 1,))
    return regions


class Controller:
    def __init__(self, schema, writers, readers):
        self.schema, self.writers, self.readers = schema, writers, readers
        self.files = [os.memfd_create("simulated-journal") for _ in range(2)]
        self.journal = Journal([f"/proc/self/fd/{fd}" for fd in self.files])
        self.steps = 0
        for rank in range(writers):
            volume = VolumeInfo(rank, rank, "", "", 0, Endpoint("", ""), 0, b"")
            self.journal.apply("", Join(volume))
        for rank in range(writers + readers):
            self.journal.apply(str(rank), Hello(str(rank)))

    def put(self, rank):
        meshes = (MeshRanks((self.writers,), 0, (1,)),)
        item = Item("model", self.schema.digest, ((rank,),), meshes)
        put = Put(Writer("job", rank), [item], ((self.writers,),))
        put.definitions = [self.schema.encoded] if (self.steps, rank) == (1, 0) else []
        return put

    def requests(self):
        self.steps += 1
        found = [(str(rank), Begin(self.steps, self.put(rank))) for rank in range(self.writers)]
        for rank in range(self.writers):
            stored = [Stored(1, (Location(rank, self.steps),))]
            found.append((str(rank), Commit(self.steps, stored, None, [self.steps - 1])))
        for request in (
            Lookup(self.steps, ["model"], None),
            Done(self.steps),
        ):
            found += [(str(self.writers + rank), request) for rank in range(self.readers)]
        return [(session, msgpack.encode(request)) for session, request in found]

    def serve(self, requests):
        """Returns the manifest that readers are sent."""
        state = self.journal.state
        for session, encoded in requests:
            match request := decode_request(encoded):
                case Lookup():
                    [[version]] = state.sessions[session].read(request)
                    manifest = version.manifest(state.catalog.placement.revision)
                    reply = [[Raw(manifest)]]
                case Done(ticket):
                    reply = state.sessions[session].end_read(ticket)
                case _:
                    reply = self.journal.apply(session, request, encoded)
            msgpack.encode(reply)
            for extents in state.catalog.placement.take_freed().values():
                msgpack.encode(Free(extents))
        return manifest


class SliceController(Controller):
    """Each writer puts a `TensorSlice` of one matrix, and so has a schema of its own."""

    def __init__(self, box_of, writers):
        super().__init__(None, writers, max(writers // 4, 1))
        self.box_of = box_of

    def put(self, rank):
        shape, offsets, sizes = self.box_of(rank, self.writers)
        layout = Layout(shape, box=box_region(offsets, sizes))
        schema = Schema([Entry((), 0, 0)], [Group("bfloat16", 2, layout, None, 1)])
        put = Put(Writer("job", rank), [Item("model", schema.digest)], ((),))
        put.definitions = [schema.encoded] if self.steps == 1 else []
        return put


def row_box(rank, ranks):
    return (64 * ranks, 64), (64 * rank, 0), (64, 64)


def grid_box(rank, ranks, is_ragged=False):
    """If ragged, each column of the grid has its rows cut in other places."""
    columns = math.gcd(ranks, 1 << ranks.bit_length() // 2)
    rows, (row, column) = ranks // columns, divmod(rank, columns)
    shift = column * is_ragged
    start, stop = (at * columns - shift * (0 < at < rows) for at in (row, row + 1))
    return (rows * columns, 64 * columns), (start, 64 * column), (stop - start, 64)


SLICINGS = {
    "Rows": row_box,
    "Grid": grid_box,
    "Ragged grid": lambda rank, ranks: grid_box(rank, ranks, is_ragged=True),
    "Rows, half of them late replicas": lambda rank, ranks: row_box(
        rank % (ranks // 2), ranks // 2
    ),
}


def slice_step(box_of, writers):
    controller = SliceController(box_of, writers)
    steps = [timed(controller.serve, controller.requests())[0] for _ in range(STEPS + 1)]
    return f"{statistics.median(steps[1:]) * 1e3:.1f} ms (first {steps[0] * 1e3:.0f})"


class Reader:
    def __init__(self, regions, encoded_schema):
        self.regions, self.encoded_schema = regions, encoded_schema
        self.cache = reading.ContentsCache()

    def plan(self, encoded_manifest):
        """Returns how many copies the plans hold."""
        sources = msgpack.decode(encoded_manifest, type=Manifest).sources
        contents = self.cache.get(sources)
        if contents is None:
            schema = Schema.decode(self.encoded_schema)
            contents = self.cache.add(reading.Contents(sources, {schema.digest: schema}))
        entries = contents.entries
        return sum(len(entries[path].cohort.plan(want)[0]) for path, want in self.regions.items())


def timed(function, *args):
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


def count_plans(function, *args):
    planner, calls = reading.plan_copies, []
    reading.plan_copies = lambda *each: calls.append(each) or planner(*each)
    try:
        return timed(function, *args)[0], len(calls)
    finally:
        reading.plan_copies = planner


def forget_cached_geometry():
    """In a real job the reader shares no cache with the controller."""
    for each in gc.get_objects():
        if type(each).__name__ == "_lru_cache_wrapper" and "meshstore" in (each.__module__ or ""):
            each.cache_clear()


async def simulate(shapes, writers):
    schema, readers = fsdp_schema(shapes, writers), max(writers // 4, 1)
    forget_cached_geometry()
    controller = Controller(schema, writers, readers)
    steps = [timed(controller.serve, controller.requests()) for _ in range(STEPS + 1)]
    forget_cached_geometry()
    reader = Reader(reader_regions(shapes), schema.encoded)
    cold, copies = timed(reader.plan, steps[0][1])
    warm, new_plans = count_plans(reader.plan, steps[-1][1])

    forget_cached_geometry()
    tracemalloc.start()
    traced = Controller(schema, writers, readers)
    for _ in range(2):
        traced.serve(traced.requests())
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    step = statistics.median(seconds for seconds, _ in steps[1:])
    return [
        f"{writers} to {readers}",
        f"{steps[0][0] * 1e3:.0f} ms",
        f"{step * 1e3:.1f} ms",
        f"{memory / 1e6:.1f} MB",
        f"{3 * writers + 2 * readers:,}",
        f"{cold * 1e3:.0f} ms",
        f"{warm * 1e3:.0f} ms, {new_plans} plans",
        f"{copies:,}",
    ]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", type=int, nargs="+", default=[64, 256, 1024, 4096])
    arguments = parser.parse_args()
    gc.collect()
    gc.freeze()  # what importing torch left is not the controller's to scan
    for name, shapes in (("Llama-70B", llama_70b()), ("1T MoE", trillion_moe())):
        table = Table(
            *("Ranks", "Controller: first step", "later step", "memory", "messages"),
            *("Reader: cold plan", "warm", "copies"),
            title=f"Simulated: {name}, {len(shapes):,} tensors, FSDP to tensor parallel",
        )
        for writers in arguments.writers:
            table.add_row(*await simulate(shapes, writers))
        Console().print(table)
    table = Table("Writers", *SLICINGS, title="Simulated: the controller's step of TensorSlices")
    for writers in arguments.writers:
        table.add_row(str(writers), *(slice_step(each, writers) for each in SLICINGS.values()))
    Console().print(table)


if __name__ == "__main__":
    asyncio.run(main())
