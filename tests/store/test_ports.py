"""What an operator sets on a host: its addresses, its ports, and its limit on open files."""

import asyncio
import os
import resource
import subprocess
import sys

import monarch.actor
import monarch.config
import pytest
import torch
from msgspec import msgpack

import meshstore as ts
from meshstore_core import addresses
from support.processes import file_limit, soft_limit
from support.standing import Standing, free_ports, open_link, welcome


@pytest.fixture(scope="module")
def fixed():
    ports = free_ports(2)
    flags = ["--bind=127.0.0.1", "--advertise=localhost", f"--ports={ports[0]}-{ports[1]}"]
    limit = file_limit(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    with Standing("--name=fixed", *flags, f"--port={ports[0]}", preexec_fn=limit) as store:
        store.ports = ports
        yield store.ready()


async def test_the_controller_and_the_volume_take_the_ports_that_are_given(fixed):
    [volume] = (await welcome(fixed.address)).volumes
    found = [fixed.address.controller.tcp, volume.endpoint.tcp]
    assert found == [("localhost", port) for port in fixed.ports]


async def test_the_reply_to_a_new_client_takes_few_bytes_for_each_volume(fixed):
    [volume] = (await welcome(fixed.address)).volumes
    assert len(msgpack.encode(volume)) < 400  # a Monarch reference alone takes kilobytes


async def test_the_soft_limit_on_open_files_is_raised_at_both_ends(fixed):
    [volume], links = (await welcome(fixed.address)).volumes, []
    with soft_limit(1024):
        try:
            for endpoint in (fixed.address.controller, volume.endpoint):
                links += await asyncio.gather(
                    *(open_link(fixed.address, endpoint) for _ in range(1100))
                )
            assert not any(link.closed for link in links)
        finally:
            for link in links:
                link.close()


async def test_a_store_at_its_hard_limit_says_so_and_serves_on(key):
    with Standing("--name", key, preexec_fn=file_limit(200, 200)) as store:
        await ts.connect(store.ready().text, store_name=key)
        links = []
        with pytest.raises(ts.UnavailableError, match="hard limit of open files"):
            for _ in range(200):
                links.append(await open_link(store.address))
        assert await ts.put(key, torch.ones(3), key) == 1
        for link in links:
            link.close()
        await ts.shutdown(key)


async def test_a_jobs_store_takes_its_addresses_from_the_environment(key):
    """In a job of its own, whose processes all inherit that environment."""
    program = (
        "import asyncio, meshstore as ts\n"
        "asyncio.run(ts.initialize())\n"
        "print(asyncio.run(ts.address()), flush=True)\n"
        "try: asyncio.run(ts.initialize(store_name='second'))\n"
        "except ts.InvalidValueError as error: print(error, flush=True)\n"
        "input()"
    )
    ports = free_ports(2)
    env = {"MESHSTORE_BIND": "127.0.0.1", "MESHSTORE_PORTS": f"{ports[0]}-{ports[1]}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | env, **pipes) as job:
        try:
            address = addresses.parse(job.stdout.readline())
            [volume] = (await welcome(address)).volumes
            found = {address.controller.tcp, volume.endpoint.tcp}
            assert found == {("127.0.0.1", port) for port in ports}
            assert f"no port from {ports[0]} to {ports[1]} is free" in job.stdout.readline()
        finally:
            job.communicate("\n")


async def test_monarch_is_told_to_outlast_a_stopped_driver(new_store):
    """meshstore replaces only Monarch's default, so this fails if Monarch changes that default.

    `benchmarks/stopped_driver.py` stops a real driver, which takes minutes.
    """
    await new_store(mesh=monarch.actor.this_host())
    assert monarch.config.get_global_config()["mesh_orphan_timeout"] == "1year"
