"""A simulation: the real catalog, journal and planner, fed the metadata of very large jobs.

No sockets are used, and no tensor bytes move but with --layer. Times are CPU time. The
controller's includes decoding each request, journaling it and encoding its reply.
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

import numpy as np
from msgspec import Raw, msgpack
from rich.console import Console
from rich.table import Table

from meshstore_actors.controller.journal import Journal
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.methods import Method
from meshstore_core.copying.plan import BUFFERS, Buffers, Span
from meshstore_core.memory import scratch
from meshstore_core.messages.records import (
    Endpoint,
    ExtentRef,
    MeshRanks,
    StoredBytes,
    VersionInfo,
    VolumeInfo,
    Writer,
)
from meshstore_core.messages.to_controller import (
    Begin,
    Commit,
    ControllerRequest,
    Done,
    Hello,
    Join,
    Lookup,
    Put,
    PutItem,
)
from meshstore_core.messages.to_volume import Free
from meshstore_core.planner.contents import Contents
from meshstore_core.planner.reads import RegionRead, Route, plan_reads
from meshstore_core.regions import (
    Layout,
    Step,
    box_region,
    local_shape,
    packed_strides,
    whole_region,
)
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


class SimulatedController:
    def __init__(self, schema, writers, readers):
        self.schema, self.writers, self.readers = schema, writers, readers
        self.files = [os.memfd_create("simulated-journal") for _ in range(2)]
        self.journal = Journal([f"/proc/self/fd/{fd}" for fd in self.files])
        self.steps = 0
        for rank in range(writers):
            volume = VolumeInfo(rank, rank, "", "", 0, Endpoint("", ""), 0)
            self.journal.apply("", Join(volume))
        for rank in range(writers + readers):
            self.journal.apply(str(rank), Hello(str(rank)))

    def put(self, rank):
        meshes = (MeshRanks((self.writers,), 0, (1,)),)
        item = PutItem("model", self.schema.digest, ((rank,),), meshes)
        put = Put(Writer("job", rank), [item], ((self.writers,),))
        put.definitions = [self.schema.encoded] if (self.steps, rank) == (1, 0) else []
        return put

    def requests(self):
        self.steps += 1
        found = [(str(rank), Begin(self.steps, self.put(rank))) for rank in range(self.writers)]
        for rank in range(self.writers):
            stored = [StoredBytes(1, (ExtentRef(rank, self.steps),))]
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
                    manifest = version.manifest(state.catalog.extent_table.revision)
                    reply = [[Raw(manifest)]]
                case Done(ticket):
                    reply = state.sessions[session].end_read(ticket)
                case _:
                    reply = self.journal.apply(session, request, encoded)
            msgpack.encode(reply)
            for extents in state.catalog.extent_table.take_freed().values():
                msgpack.encode(Free(extents))
        return manifest


class SliceController(SimulatedController):
    """Each writer puts a `TensorSlice` of one matrix, and so has a schema of its own."""

    def __init__(self, box_of, writers):
        super().__init__(None, writers, max(writers // 4, 1))
        self.box_of = box_of

    def put_schema(self, rank):
        shape, offsets, sizes = self.box_of(rank, self.writers)
        layout = Layout(shape, box=box_region(offsets, sizes))
        return Schema([Entry((), 0, 0)], [Group("bfloat16", 2, layout, None, 1)])

    def put(self, rank):
        schema = self.put_schema(rank)
        put = Put(Writer("job", rank), [PutItem("model", schema.digest)], ((),))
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


class SimulatedReader:
    """Plans as a get does, from the manifest and the schema that the controller sends."""

    def __init__(self, regions, encoded_manifest, encoded_schemas):
        manifest = msgpack.decode(encoded_manifest, type=VersionInfo)
        schemas = {each.digest: each for each in map(Schema.decode, encoded_schemas)}
        self.contents = contents = Contents(manifest.sources, schemas)
        places = tuple((0, stored.locations[0].volume) for stored in manifest.stored)
        self.reads = [
            RegionRead(0, contents.entries[path], region, packed_strides(local_shape(region)))
            for path, region in regions.items()
        ]
        self.plan = plan_reads([Route(contents, places, 0)], self.reads)

    def count(self):
        """The plan's rows, and the pieces that they stand for."""
        sides = [each.plan.target for each in self.plan.volumes]
        tables = [np.frombuffer(each.cells, np.int64).reshape(-1, each.columns) for each in sides]
        return sum(map(len, tables)), sum(int(table[:, BUFFERS].sum()) for table in tables)


def timed(function, *args):
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


def traced(function, *args):
    """The bytes that the call left allocated, and the most that it had."""
    forget_cached_geometry()
    tracemalloc.start()
    kept = function(*args)
    memory = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del kept
    return memory


def forget_cached_geometry():
    """In a real job the reader shares no cache with the controller."""
    for each in gc.get_objects():
        if type(each).__name__ == "_lru_cache_wrapper" and "meshstore" in (each.__module__ or ""):
            each.cache_clear()


async def simulate(shapes, writers):
    schema, readers = fsdp_schema(shapes, writers), max(writers // 4, 1)
    forget_cached_geometry()
    controller = SimulatedController(schema, writers, readers)
    steps = [timed(controller.serve, controller.requests()) for _ in range(STEPS + 1)]

    def serve_twice():
        fresh = SimulatedController(schema, writers, readers)
        for _ in range(2):
            fresh.serve(fresh.requests())
        return fresh

    wanted = reader_regions(shapes), steps[0][1], [schema.encoded]
    forget_cached_geometry()
    cold, reader = timed(SimulatedReader, *wanted)
    step = statistics.median(seconds for seconds, _ in steps[1:])
    return [
        f"{writers} to {readers}",
        f"{steps[0][0] * 1e3:.0f} ms",
        f"{step * 1e3:.1f} ms",
        f"{traced(serve_twice)[0] / 1e6:.1f} MB",
        f"{3 * writers + 2 * readers:,}",
        f"{cold * 1e3:.0f} ms",
        f"{traced(SimulatedReader, *wanted)[1] / 1e6:.0f} MB",
        *(f"{each:,}" for each in reader.count()),
    ]


async def run_one_layer(writers):
    """Runs the MoE's plan for one layer, on memory that stands for the writers' extents."""
    shapes = {name: s for name, s in trillion_moe().items() if name.startswith("layers.0.")}
    schema, regions = fsdp_schema(shapes, writers), reader_regions(shapes)
    controller = SimulatedController(schema, writers, 1)
    reader = SimulatedReader(regions, controller.serve(controller.requests()), [schema.encoded])
    extents = [scratch(schema.packing(((rank,),)).tensor_bytes) for rank in range(writers)]
    tensors = [np.empty(local_shape(read.region), np.uint16) for read in reader.reads]
    ordered = [tensors[index] for index in reader.plan.order]
    memory = Buffers([n for each in ordered for n in (each.ctypes.data, each.nbytes)], tensors)
    copies = [
        (Span(source, Span.of(extents[part]).buffers), Span(target, memory))
        for _, [(_, part)], (source, target) in reader.plan.volumes
    ]
    threads, samples = len(os.sched_getaffinity(0)), []
    for number, tensor in enumerate(tensors):
        tensor[...] = np.arange(tensor.size, dtype=np.uint16).reshape(tensor.shape) + number
    for source, target in copies:  # backwards, so that only what the reader wants takes memory
        copy_now(target, source, Method.BEST, threads)
    for _ in range(3):
        for tensor in tensors:
            tensor.fill(0)
        start = time.perf_counter()
        for source, target in copies:
            copy_now(source, target, Method.BEST, threads)
        samples.append(time.perf_counter() - start)
    for number, tensor in enumerate(tensors):
        assert np.array_equal(tensor.ravel(), np.arange(tensor.size, dtype=np.uint16) + number)
    seconds, nbytes = statistics.median(samples), sum(each.nbytes for each in tensors)
    rows, pieces = reader.count()
    print(
        f"One layer from {writers:,} writers: {nbytes / 1e9:.1f} GB in {pieces:,} pieces and "
        f"{rows:,} rows took {seconds:.2f} s. That is {nbytes / seconds / 1e9:.1f} GB/s, and "
        f"{seconds / pieces * 1e6:.2f} us for each piece of {nbytes / pieces / 1e3:.1f} kB."
    )


def slice_plan(box_of, writers):
    controller = SliceController(box_of, writers)
    schemas = [controller.put_schema(rank).encoded for rank in range(writers)]
    whole = {(): whole_region(box_of(0, writers)[0])}
    manifest = controller.serve(controller.requests())
    forget_cached_geometry()
    return f"{timed(SimulatedReader, whole, manifest, schemas)[0] * 1e3:.0f} ms"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", type=int, nargs="+", default=[64, 256, 1024, 4096])
    parser.add_argument(
        "--layer", type=int, metavar="WRITERS", help="Run one layer of the MoE's plan. Needs 20 GB."
    )
    arguments = parser.parse_args()
    if arguments.layer:
        return await run_one_layer(arguments.layer)
    gc.collect()
    gc.freeze()  # what the imports left is not the controller's to scan
    for name, shapes in (("Llama-70B", llama_70b()), ("1T MoE", trillion_moe())):
        table = Table(
            *("Ranks", "Controller: first step", "later step", "memory", "messages"),
            *("Reader: cold plan", "peak memory", "rows", "pieces"),
            title=f"Simulated: {name}, {len(shapes):,} tensors, FSDP to tensor parallel",
        )
        for writers in arguments.writers:
            table.add_row(*await simulate(shapes, writers))
        Console().print(table)
    for what, measure in (
        ("the controller's step", slice_step),
        ("a reader's cold plan", slice_plan),
    ):
        table = Table("Writers", *SLICINGS, title=f"Simulated: {what} of TensorSlices")
        for writers in arguments.writers:
            table.add_row(str(writers), *(measure(each, writers) for each in SLICINGS.values()))
        Console().print(table)


if __name__ == "__main__":
    asyncio.run(main())
