"""Launchers and networks that take too long for `make test`. `make test-clusters` runs them."""

import asyncio
import os
import tempfile

import pytest
import torch

import meshstore as ts
from support.network import MONARCH_WORKER, Client, hosts, monarch_url, on_all
from support.oracle import as_rank
from support.processes import parents, soft_limit, tree_of
from support.tables import get_columns, put_rows, stored_rows
from support.waiting import eventually, wait_until

NAME = ts.DEFAULT_TORCHSTORE_NAME

# Stands in for NAT or a Kubernetes Service: its address is not that of the host behind it.
FORWARDER = """
import asyncio, sys
from functools import partial

async def copy(reader, writer):
    try:
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()

async def forward(port, reader, writer):
    while True:
        try:
            far_reader, far_writer = await asyncio.open_connection(sys.argv[2], port)
            break
        except OSError:
            await asyncio.sleep(0.1)  # and try again, until the host behind it listens
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

async def main():
    servers = [await asyncio.start_server(partial(forward, int(port)), sys.argv[1], port)
               for port in sys.argv[3:]]
    print("forwarding")
    await asyncio.Event().wait()

asyncio.run(main())
"""


def forward(front, back, *ports):
    assert front.start("-c", FORWARDER, front.ip, back.ip, *ports).stdout.readline()


def serve(host, *flags, **options):
    server = host.start("-m", "meshstore", "serve", "--capacity=64MiB", *flags, **options)
    assert "is ready" in server.stdout.readline()
    return server


def test_srun_with_a_service_address_as_its_master():
    with hosts(3) as (first, second, service):
        forward(service, first, 29500)
        job = {"SLURM_NTASKS": "3", "MASTER_ADDR": service.ip, "MASTER_PORT": "29500"}
        clients = [
            Client(node, job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_rank)})
            for rank, (node, local_rank) in enumerate([(first, 0), (second, 0), (second, 1)])
        ]
        for client in [client.send(start_spmd) for client in clients]:
            client.result()
        on_all(clients, put_rows, NAME, 1)
        near, far = "SharedMemory", "Stream"
        assert on_all(clients, get_columns, NAME, 1) == [[near, far, far], *[[far, near, near]] * 2]
        assert clients[0](stored_rows, NAME)[0] == 400
        for client in [client.send(ts.shutdown) for client in clients]:
            client.result()


async def start_spmd():
    await ts.initialize_spmd()


def test_a_store_behind_nat_needs_only_its_fixed_ports(tmp_path):
    file = tmp_path / "address"
    with hosts(3) as (inside, gateway, outside):
        forward(gateway, inside, 26600, 26601, 26602)
        flags = [f"--advertise={gateway.ip}", "--ports=26600-26602", f"--address-file={file}"]
        serve(inside, "--bind=::" if ":" in inside.ip else "--bind=0.0.0.0", "--volumes=2", *flags)
        client, before = Client(outside), gateway.wire_bytes()[0]
        client(ts.connect, file)
        client(put_rows, NAME, 1, 0, 1)
        assert client(get_columns, NAME, 1, 0, 1) == ["Stream"] * 2
        assert gateway.wire_bytes()[0] - before > 2 * 1200 * 4000


async def put_until_told(told):
    """Two ranks' steps, with no `version=`. Every version that appears must be of one step."""
    step, refusals = 0, 0
    while not told.exists():
        step, version = step + 1, (10_000 * refusals + step + 1 if refusals else None)
        try:
            for rank in range(2):
                box = ts.TensorSlice((rank * 1000,), (rank,), (2000,), (1000,), (2,))
                with as_rank(rank, 2):
                    value = torch.full((1000,), float(step))
                    await ts.put("steps", value, tensor_slice_spec=box, version=version)
            assert (await ts.get("steps")).unique().tolist() == [step]
        except ts.ConflictError:  # the restart fell between the two ranks
            refusals += 1
        except KeyError:  # or after both
            pass
    return step


async def wait_through_a_restart(key):
    with pytest.raises(ts.NotFoundError, match="has restarted"):
        await ts.wait(key)
    return await ts.wait(key)


async def until_volumes(count):
    async def has_them():
        return len((await ts.usage()).volumes) == count

    await eventually(has_them, 60)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_serve_restarts_on_its_port_under_workers_and_a_busy_client(tmp_path, ending):
    file, told = tmp_path / "address", tmp_path / "told"
    # Real hosts do not see each other's temporary folder, where stores list themselves.
    with tempfile.TemporaryDirectory() as folder, hosts(2) as (a, b):
        flags = [f"--bind={a.ip}", "--port=26600", f"--address-file={file}"]
        server, env = serve(a, *flags), {"TMPDIR": folder}
        by_file, by_text = (
            b.start("-m", "meshstore", "worker", env=env | {"MESHSTORE_ADDRESS": address})
            for address in (str(file), file.read_text().strip())
        )
        assert all("Joined" in worker.stdout.readline() for worker in (by_file, by_text))
        writer, reader = Client(b, env), Client(b, env)
        for client in (writer, reader):
            client(ts.connect, file)
        old_volumes = {volume.pid for volume in reader(ts.usage).volumes}
        writer.send(put_until_told, told)
        reader(ts.wait, "steps")

        old = tree_of(server.pid)
        getattr(server, ending)()
        server.wait(60)
        wait_until(lambda: not parents().keys() & old)
        reader.send(wait_through_a_restart, "steps")
        serve(a, *flags)
        assert reader.result() >= 1
        assert "Joined" in by_file.stdout.readline()
        assert by_text.wait(60) == 0
        reader(until_volumes, 2)
        assert not parents().keys() & old_volumes
        told.touch()
        assert writer.result() >= 1


async def use_as_many_clients(file, count):
    """Each name has a session and connections of its own, and all are open at the end."""
    names = [f"client-{number}" for number in range(count)]
    await asyncio.gather(*(ts.connect(file, store_name=name) for name in names))
    await asyncio.gather(*(ts.put(name, number, name) for number, name in enumerate(names)))
    reads = (ts.get(names[at - 1], store_name=name) for at, name in enumerate(names))
    assert await asyncio.gather(*reads) == [count - 1, *range(count - 1)]
    return (await ts.usage(store_name=names[0])).volumes[0].pid


def test_two_thousand_clients_under_a_soft_limit_of_1024_files(tmp_path):
    """Half are on the store's host. Each half arrives all at once."""
    file = tmp_path / "address"
    with soft_limit(1024), hosts(2) as (a, b):
        serve(a, f"--bind={a.ip}", f"--address-file={file}")
        clients = [Client(host).send(use_as_many_clients, file, 1000) for host in (a, b)]
        [pid] = {client.result() for client in clients}
        assert len(os.listdir(f"/proc/{pid}/fd")) > 2000


async def attach_and_start(gateway):
    from monarch.actor import attach, attach_to_workers

    attach(gateway)
    mesh = attach_to_workers(ca="trust_all_connections", workers=[gateway])
    try:
        await ts.initialize(mesh=mesh)
    except ts.InvalidValueError as error:
        return str(error)
    await put_rows(NAME, 1, 0, 1)
    return await get_columns(NAME, 1, 0, 1)


def test_an_attached_driver_is_told_what_to_do_and_that_works():
    with hosts(2) as (outside, inside):
        gateways = [monarch_url(inside.ip, port) for port in (26601, 26602)]
        for gateway in gateways:
            inside.start("-c", MONARCH_WORKER, gateway, stdout=None)
        untold, told = Client(outside), Client(outside, {"MESHSTORE_BIND": outside.ip})
        advice = untold(attach_and_start, gateways[0])
        assert "attach()" in advice and "meshstore serve" in advice and "MESHSTORE_BIND" in advice
        assert told(attach_and_start, gateways[1]) == ["Stream"]
