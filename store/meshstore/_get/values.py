"""From a caller's destinations to the client's get. Every get of the API comes through here."""

from typing import Any

from meshstore_core.errors import StoreError

from .._arguments import check_version
from .._dtensor.modes import plain_torch, profiler_range
from .._dtensor.tensors import Unwrapper, simulated_ranks
from .._transports.staging import Streams
from .._values.naming import NamingErrors
from .filling import Filling
from .incoming import Want, destination_tensors
from .snapshot import OvertakenError, Snapshot


async def get_values(
    store_name: str, wants: list[Want], version: int | None, view: bool = False
) -> list[Any]:
    with NamingErrors([want.key for want in wants]), profiler_range("meshstore::get"):
        return await _get(store_name, wants, check_version(version), view)


async def _get(store_name: str, wants: list[Want], version: int | None, view: bool) -> list[Any]:
    unwrappers = [Unwrapper(rank) for rank in simulated_ranks(destination_tensors(wants))]
    with plain_torch():
        for want in wants:
            want.unwrap(unwrappers)
    if all(want.is_outside_mesh for want in wants):
        return [want.nodes and want.nodes[0].value for want in wants]

    streams, has_written = Streams(tensor for want in wants for tensor in want.tensors()), False
    while True:
        snapshot = Snapshot(store_name, [want.key for want in wants], version)
        try:
            async with snapshot:
                filling = Filling(snapshot)
                if view:
                    await filling.use_views(*wants[0].locate(snapshot.candidates[0]))
                results = []
                with plain_torch():  # no comprehension: before 3.12 it shifts warnings by a frame
                    for want, candidates in zip(wants, snapshot.candidates, strict=True):
                        results.append(want.bind(candidates, filling))
                await filling.run(streams)
            return [result() for result in results]
        except StoreError as error:
            has_written |= snapshot.has_written and any(want.nodes for want in wants)
            if isinstance(error, OvertakenError) and version is None:
                continue
            if not has_written:
                raise
            message = f"{error} (The copy had begun, so the destination is undefined.)"
            raise type(error)(message) from error
