"""What somebody between two hosts sees of a store, and what they can do to it.

Each test makes its own network, and listens or relays only there.
"""

import base64
import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import meshstore as ts
import meshstore.sync
from meshstore_core import addresses
from support.network import MONARCH_WORKER, Client, hosts, monarch_url, on_all

KEY = "a-key-that-nobody-should-see"
MARK = b"sixteen byte run"
PORTS = CONTROLLER_PORT, VOLUME_PORT = 26600, 26601
FAULT_AT = 1 << 20  # bytes into a connection, and so in the middle of a tensor
ALL_PROTOCOLS = socket.htons(3)

# In the listening process. A fault is its kind, its direction, and how often it is yet to come.
tap = SimpleNamespace(packets=[], fault=(None, None, 0), sent=[])


def weights(step=0):
    """4 MiB in which every 32 bytes hold the mark, and no two such runs are equal."""
    rows = torch.arange(4 << 17, dtype=torch.int32).view(-1, 4) + step
    marks = torch.frombuffer(bytearray(MARK), dtype=torch.int32).expand_as(rows)
    return torch.cat([marks, rows], dim=1)


def spellings(secret):
    """A secret as it is, in hex, and in base64 at each of the three offsets."""
    encoders = base64.b64encode, base64.urlsafe_b64encode
    encoded = [encode(secret[start:][:27]) for encode in encoders for start in range(3)]
    return [secret, secret.hex().encode(), *encoded]


def in_background(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


async def record():
    """Keep every packet that this host sends or receives."""
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS)
    wire.setsockopt(socket.SOL_SOCKET, 33, 256 << 20)  # SO_RCVBUFFORCE, so that none is dropped
    wire.bind(("eth0", 0))

    def keep():
        while True:
            tap.packets.append(wire.recv(1 << 17))

    tap.wire = wire
    in_background(keep)


async def seen(secret):
    """Which of the three things have crossed in the clear, and how many bytes crossed in all."""
    with contextlib.suppress(BlockingIOError):
        while tap.wire.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
            time.sleep(0.01)
    packets, tap.packets = b"".join(tap.packets), []
    wanted = {"tensor": [MARK], "key": [KEY.encode()], "secret": spellings(secret)}
    return {name for name, forms in wanted.items() if any(f in packets for f in forms)}, len(
        packets
    )


async def relay(own_ip, far_ip):
    def accept(listener, port):
        while True:
            near, far = listener.accept()[0], socket.create_connection((far_ip, port))
            in_background(forward, near, far, "up")
            in_background(forward, far, near, "down")

    for port in PORTS:
        family = socket.AF_INET6 if ":" in own_ip else socket.AF_INET
        in_background(accept, socket.create_server((own_ip, port), family=family), port)


def forward(source, target, way):
    """Pass whole TLS records on. With a fault set, do that to the first record past `FAULT_AT`."""
    records, passed, earlier, stream = [], 0, None, source.makefile("rb")
    if way == "up":
        tap.sent.append(records)
    with contextlib.suppress(OSError):
        while head := stream.read(5):
            record = head + stream.read(int.from_bytes(head[3:]))
            passed += len(record)
            kind, faulty_way, times = tap.fault
            if times and way == faulty_way and passed > FAULT_AT and len(record) > 1000:
                tap.fault, passed = (kind, way, times - 1), 0
                if kind == "cut":
                    break
                changed = record[:100] + bytes([record[100] ^ 1]) + record[101:]
                record = {"changed": changed, "replayed": earlier, "dropped": b""}[kind]
            target.sendall(record)
            records.append(earlier := record)
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    stream.close()
    source.close()  # which resets a peer that is still sending


async def set_fault(*fault):
    """Returns how often the last fault was still to be made, and the count of connections."""
    left, tap.fault = tap.fault[2], fault
    return left, len(tap.sent)


async def send_again(far_ip):
    """Send all that clients have sent so far to both ports, and wait until they hang up."""
    for records in list(tap.sent):
        for port in PORTS:
            far = socket.create_connection((far_ip, port), 60)
            with far, contextlib.suppress(ConnectionError):
                far.sendall(b"".join(records))
                while far.recv(1 << 16):
                    pass
    return len(tap.sent)


async def put(step, name=ts.DEFAULT_TORCHSTORE_NAME):
    await ts.put(KEY, weights(step), name)


async def has(step, name=ts.DEFAULT_TORCHSTORE_NAME):
    return torch.equal(await ts.get(KEY, store_name=name), weights(step))


async def attempt(call, *args):
    try:
        return await call(*args)
    except (ts.UnavailableError, ts.DeadlineError):
        return "error"


async def secret_of(name=ts.DEFAULT_TORCHSTORE_NAME):
    return addresses.parse(await ts.address(store_name=name)).secret


@pytest.fixture(scope="module")
def site():
    with hosts(3) as (inside, between, outside):
        listener = Client(between)
        listener(record)
        yield SimpleNamespace(inside=inside, between=between, outside=outside, listener=listener)


def serve(host, file, *flags, **options):
    server = host.start("-m", "meshstore", "serve", f"--address-file={file}", *flags, **options)
    assert "is ready" in server.stdout.readline()


@pytest.fixture(scope="module")
def relayed(site, tmp_path_factory):
    """A client that reaches a store with default settings only through the relay."""
    file = tmp_path_factory.mktemp("relayed") / "address"
    flags = f"--advertise={site.between.ip}", f"--port={CONTROLLER_PORT}", f"--ports={VOLUME_PORT}"
    site.listener(relay, site.between.ip, site.inside.ip)
    serve(site.inside, file, f"--bind={site.inside.ip}", "--timeout=3", *flags)
    client = Client(site.outside)
    client(ts.connect, file)
    return client


def test_a_relay_sees_no_tensor_key_or_secret(site, relayed):
    relayed(put, 0)
    assert relayed(has, 0)
    in_clear, nbytes = site.listener(seen, relayed(secret_of))
    assert not in_clear and nbytes > 2 * weights().nbytes


def test_without_encryption_all_but_the_secret_is_seen(site, tmp_path):
    """This shows that the listener would have noticed."""
    file, client = tmp_path / "address", Client(site.outside)
    serve(site.between, file, f"--bind={site.between.ip}", env={"MESHSTORE_ENCRYPT": "0"})
    client(ts.connect, file)
    client(put, 0)
    assert site.listener(seen, client(secret_of))[0] == {"tensor", "key"}


@pytest.mark.parametrize("way", ["down", "up"])
@pytest.mark.parametrize("kind", ["changed", "replayed", "dropped", "cut"])
def test_one_fault_ends_the_connection_and_no_value_is_wrong(site, relayed, kind, way):
    relayed(put, 1)
    _, connections = site.listener(set_fault, kind, way, 1)
    if way == "down":
        assert relayed(attempt, has, 1) in (True, "error")  # a get tries again
        assert relayed(has, 1)
    elif relayed(attempt, put, 2) == "error":
        assert relayed(has, 1)
    else:
        assert relayed(has, 2)
    left, connections_now = site.listener(set_fault, None, None, 0)
    assert left == 0 and connections_now > connections


def test_a_stream_that_is_always_changed_gives_an_error(site, relayed):
    relayed(put, 1)
    site.listener(set_fault, "changed", "down", 10**9)
    outcome = relayed(attempt, has, 1)
    site.listener(set_fault, None, None, 0)
    assert outcome == "error"


def test_a_recorded_put_cannot_be_made_again(site, relayed):
    relayed(put, 3)
    relayed(ts.delete, KEY)
    assert site.listener(send_again, site.inside.ip) >= 2
    assert not relayed(ts.exists, KEY)


async def use_spmd(master, port, rank, size):
    env = ts.spmd.SPMDEnv(rank, 0, size, 1, master, port)
    await ts.initialize_spmd(env=env, rendezvous_timeout=60)
    if rank:
        await put(0)
    await ts.wait(KEY)
    assert await has(0)
    secret = await secret_of()
    await ts.shutdown()
    return secret


def test_the_rendezvous_carries_no_secret(site):
    ranks = [Client(site.between), Client(site.outside)]
    [secret] = set(on_all(ranks, use_spmd, site.between.ip, 29500))
    in_clear, nbytes = site.listener(seen, secret)
    assert not in_clear and nbytes > weights().nbytes


async def start_with_job_secret(master, port, secrets, rank, size):
    with pytest.MonkeyPatch.context() as patch:
        if secrets[rank]:
            patch.setenv("MESHSTORE_SECRET", secrets[rank])
        try:
            return await use_spmd(master, port, rank, size)
        except ts.StoreError as error:
            return str(error)


def test_with_a_job_secret_only_ranks_that_have_it_get_in(site):
    ranks, master = [Client(site.between), Client(site.outside)], site.between.ip
    [secret] = set(on_all(ranks, start_with_job_secret, master, 29501, ["a" * 32] * 2))
    assert not site.listener(seen, secret)[0] and not site.listener(seen, b"a" * 32)[0]
    ranks = [Client(site.between), Client(site.outside)]
    _, refused = on_all(ranks, start_with_job_secret, master, 29502, ["a" * 32, None])
    assert "not sealed for this process" in refused


async def use_checkpointer(master, folder, rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", master)
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
        with meshstore.sync.Checkpointer(folder / "run") as checkpoints:
            return await secret_of(checkpoints._hosting.store_name)


def test_a_checkpointers_process_group_carries_no_secret(site, tmp_path):
    ranks = [Client(site.between), Client(site.outside), Client(site.outside)]
    [secret] = set(on_all(ranks, use_checkpointer, site.between.ip, tmp_path))
    assert not site.listener(seen, secret)[0]


async def use_monarch_job(own_ip, worker):
    from monarch.actor import attach_to_workers, enable_transport

    enable_transport(monarch_url(own_ip, 0))
    from support.ranks import Rank

    mesh = attach_to_workers(ca="trust_all_connections", workers=[worker])
    await ts.initialize(mesh=mesh)
    await put(0)
    actor = mesh.spawn_procs().spawn("rank", Rank)
    assert await actor.run.call_one(has, 0)  # for which it asks the driver for the address
    return await secret_of()


async def start_store_before_workers(own_ip, worker):
    from monarch.actor import attach_to_workers, enable_transport

    enable_transport(monarch_url(own_ip, 0))
    await ts.initialize()
    await put(0)
    from support.ranks import Rank

    mesh = attach_to_workers(ca="trust_all_connections", workers=[worker])
    return await mesh.spawn_procs().spawn("rank", Rank).run.call_one(has, 0)


def test_workers_that_a_monarch_job_attaches_later_reach_its_store(site):
    worker = monarch_url(site.inside.ip, 26701)
    site.inside.start("-c", MONARCH_WORKER, worker, stdout=None)
    assert Client(site.outside)(start_store_before_workers, site.outside.ip, worker)


def test_a_monarch_job_over_tcp_carries_no_secret(site):
    worker = monarch_url(site.inside.ip, 26700)
    site.inside.start("-c", MONARCH_WORKER, worker, stdout=None)
    secret = Client(site.between)(use_monarch_job, site.between.ip, worker)
    in_clear, nbytes = site.listener(seen, secret)
    assert not in_clear and nbytes > weights().nbytes
