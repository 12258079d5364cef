"""`ts.connect`, and the commands `meshstore serve` and `meshstore worker`."""

import asyncio
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from msgspec.structs import replace
from typer.testing import CliRunner

import meshstore as ts
from meshstore._cli.app import app
from meshstore_core import addresses
from support.standing import Standing

NAME = f"standing-{os.getpid()}"


@pytest.fixture(scope="module")
def standing():
    with Standing("--name", NAME) as store:
        yield store.ready()


@pytest.fixture(autouse=True)
async def disconnected(key):
    yield
    for name in (NAME, key):
        await ts.shutdown(name)


async def test_by_name_and_shutdown_only_disconnects(standing, key):
    await ts.connect(store_name=NAME)
    await ts.connect(store_name=NAME)
    await ts.put(key, torch.arange(5), NAME)
    assert await ts.address(store_name=NAME) == standing.text
    await ts.shutdown(NAME)
    with pytest.raises(ts.UnavailableError):
        await ts.exists(key, NAME)
    await ts.connect(store_name=NAME)
    assert (await ts.get(key, store_name=NAME)).tolist() == [0, 1, 2, 3, 4]


async def test_an_unknown_name_lists_the_known(standing):
    with pytest.raises(ts.UnavailableError, match=NAME):
        await ts.connect(store_name="unheard-of")


@pytest.mark.parametrize("form", ["{}", "\ufeff{}\r\n", "  {}\n\n"])
async def test_by_text_and_by_path(standing, form, key, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text, file = form.format(standing.text), tmp_path / "my address"
    file.write_bytes(text.encode())
    for count, address in enumerate([text, file, str(file), "~/my address", Path("~/my address")]):
        await ts.connect(address, store_name=key)
        assert await ts.put(key, count, key) == count + 1
        await ts.shutdown(key)


async def test_an_address_that_is_truncated_or_missing(standing, key, tmp_path):
    (tmp_path / "short").write_text(standing.text[:-1])
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "empty").touch()
    starts = [standing.text[:size] for size in range(len(standing.text))]
    for address in [*starts, *tmp_path.iterdir(), tmp_path, tmp_path / "none", "a\0b"]:
        with pytest.raises(ts.InvalidValueError, match="meshstore://"):
            await ts.connect(address, store_name=key)
    with pytest.raises(ts.InvalidTypeError):
        await ts.connect(5)


async def test_an_error_never_repeats_the_secret(standing, key):
    text = standing.text
    for address in [f'"{text}"', text[1:], text.removeprefix("meshstore://"), Path(text)]:
        with pytest.raises(ts.InvalidValueError) as caught:
            await ts.connect(address, store_name=key)
        assert text[50:70] not in str(caught.value)


OUTSIDER = """
import asyncio, sys
import meshstore as ts

async def main(name, key, folder):
    await ts.connect(store_name=name)
    print(await ts.get(key, store_name=name))
    await ts.put(key, "from outside", name)
    async with ts.pin(key, store_name=name) as version:
        assert await ts.wait(key, store_name=name) == version
    await ts.usage(store_name=name)
    await ts.save(key, folder, store_name=name)
    await ts.load(folder, key + "-loaded", store_name=name)
    import meshstore._cli.app, meshstore.dcp
    await ts.shutdown(name)
    assert not [module for module in sys.modules if module.startswith(("monarch", "meshstore_a"))]

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_process_outside_the_job_uses_its_store_without_monarch(new_store, key, tmp_path):
    name = await new_store()
    await ts.put(key, "from the job", name)
    command = [sys.executable, "-c", OUTSIDER, name, key, tmp_path / "saved"]
    assert await asyncio.to_thread(subprocess.check_output, command) == b"from the job\n"
    assert await ts.get(key, store_name=name) == "from outside"


async def test_two_stores_of_one_name(standing, key, tmp_path):
    file = tmp_path / "address"
    file.write_text("\ufeff" + standing.text)  # an earlier store's, as an editor saved it
    with Standing("--name", NAME, "--address-file", file) as twin:
        twin.ready()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        with pytest.raises(ts.InvalidValueError, match="several stores") as caught:
            await ts.connect(store_name=NAME)
        assert str(standing.file) in str(caught.value)
        await ts.connect(standing.file, store_name=NAME)
        with pytest.raises(ts.InvalidValueError, match="another store_name"):
            await ts.connect(file, store_name=NAME)
        await ts.connect(file, store_name=key)
        await ts.put(key, 1, key)
        assert not await ts.exists(key, NAME)
        file.write_text(standing.text)  # as a successor that started meanwhile would
        assert twin.stop() == 0
    assert file.read_text() == standing.text


def refusal(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    if result.exit_code == typer.BadParameter.exit_code:
        return result.output
    assert isinstance(result.exception, ts.StoreError)
    return str(result.exception)


@pytest.fixture
def nothing_starts(monkeypatch):
    monkeypatch.setattr("meshstore_actors.launch.place", lambda *_: pytest.fail("it started"))
    for part in ("CA", "CERT", "KEY"):
        monkeypatch.delenv(f"HYPERACTOR_TLS_{part}", raising=False)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve --volumes 0", "--volumes"),
        ("serve --replicas 0", "--replicas"),
        ("serve --capacity lots", "capacity"),
        ("serve --capacity 0", "capacity"),
        ("serve --reserve -1", "reserve"),
        ("serve --timeout 0", "timeout"),
        ("serve --timeout nan", "timeout"),
        ("serve --transport pigeon", "--transport"),
        ("serve --port 5000", "needs --bind"),
        ("serve --bind 127.0.0.1 --port 65536", "--port"),
        ("serve --bind 0.0.0.0", "give this host's own address"),
        ("serve --bind a..b", "is not a known address"),
        ("serve --bind ::", "give this host's own address"),
        ("serve --advertise store.example", "--advertise needs --bind"),
        ("serve --bind 127.0.0.1 --advertise 0.0.0.0", "give this host's own address"),
        ("serve --bind 127.0.0.1 --advertise localhost:80", "with no port"),
        ("serve --ports 26600", "--ports needs --bind"),
        ("serve --bind 127.0.0.1 --ports 9-8", "a port or a range"),
        ("serve --bind 127.0.0.1 --ports 0-8", "a port or a range"),
        ("serve --bind 127.0.0.1 --ports 1-65536", "a port or a range"),
        ("serve --bind 127.0.0.1 --ports 1,2", "a port or a range"),
        ("serve --monarch tcp", "needs --bind"),
        ("serve --bind 127.0.0.1 --monarch tls", "HYPERACTOR_TLS_CA"),
        ("worker", "MESHSTORE_ADDRESS"),
        ("worker meshstore://abc", "secret"),
        ("worker no-such-file", "no-such-file"),
        ("worker ADDRESS --volumes 0", "--volumes"),
        ("worker ADDRESS --bind 0.0.0.0", "give this host's own address"),
        ("worker ADDRESS --monarch tcp", "needs --bind"),
    ],
)
def test_bad_flags(standing, nothing_starts, line, complaint):
    assert complaint in refusal(*line.replace("ADDRESS", str(standing.file)).split())


async def test_a_store_of_another_protocol_is_refused_as_such(
    standing, nothing_starts, key, monkeypatch
):
    newer = addresses.to_text(replace(standing.address, protocol=standing.address.protocol + 1))
    with pytest.raises(ts.UnavailableError, match="a newer meshstore"):
        await ts.connect(newer, store_name=key)
    monkeypatch.setenv("MESHSTORE_ADDRESS", newer)
    assert "a newer meshstore" in refusal("worker")


def test_a_port_that_is_taken(nothing_starts):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", "--bind", "127.0.0.1", "--port", taken.getsockname()[1])


def test_the_address_file_replaces_nothing_else(nothing_starts, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ("notes", "folder", "pipe"):
        assert "is not an address file" in refusal("serve", "--address-file", tmp_path / name)
    assert "cannot write" in refusal("serve", "--address-file", tmp_path / "none" / "address")
    assert (tmp_path / "notes").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 3
