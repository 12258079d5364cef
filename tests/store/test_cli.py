"""The commands, against real stores. Those for checkpoints on disk are with the checkpoints."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
import xml.etree.ElementTree as ElementTree
from importlib import metadata
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch.distributed.tensor import Shard
from typer.testing import CliRunner

import meshstore as ts
from meshstore._cli.app import app
from meshstore._tensors.client import bridge, following
from support.oracle import as_rank, numbered, place

DOCS = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
HOSTILE = "[red]x[/red] :smile: \x1b[2J\n"


async def command(*words, exit_code=0):
    result = await asyncio.to_thread(CliRunner().invoke, app, list(map(str, words)))
    assert result.exit_code == exit_code, (result.output, result.exception)
    return json.loads(result.stdout) if "--json" in words and not exit_code else result.output


def in_a_process(*words):
    """Also fails if the command imports torch."""
    program = (
        "import sys\nfrom meshstore._cli.app import main\n"
        "try: main()\nfinally: assert 'torch' not in sys.modules"
    )
    return subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)


async def put_ranks(store, key, ranks):
    for rank in ranks:
        with as_rank(rank, 4):
            await ts.put(key, place(numbered((8, 2)), (4,), [Shard(0)]), store)


async def test_ls_and_stat_show_versions_layouts_and_who_is_missing(any_store, key):
    await put_ranks(any_store, f"{key}.whole", [0, 1, 2, 3, 0])
    await put_ranks(any_store, f"{key}.half", [1])
    assert await command("ls", key, "--store", any_store, "--json") == {
        "keys": [
            {"key": f"{key}.half", "version": None, "nbytes": 0, "pending_count": 1},
            {"key": f"{key}.whole", "version": 1, "nbytes": 64, "pending_count": 1},
        ]
    }
    found = await command("stat", f"{key}.whole", "--store", any_store, "--json")
    shards = [{"rank": rank, "volume": rank % 2, "nbytes": 16, "replicas": []} for rank in range(4)]
    assert found == {
        "shards": shards,
        "holders": [],
        "key": f"{key}.whole",
        "kind": "tensor",
        "version": 1,
        "versions": [1],
        "nbytes": 64,
        "writers": [0, 1, 2, 3],
        "lost": False,
        "layouts": ["4:S0"],
        "pending": [{"version": 2, "writers": [0], "missing": [1, 2, 3], "nbytes": 16}],
        "entries": [{"name": "", "dtype": "float32", "shape": [8, 2], "layout": "4:S0"}],
    }
    shown = await command("stat", f"{key}.whole", "--version", 1, "--store", any_store)
    assert ["3", "1", "16", "bytes"] in map(str.split, shown.splitlines())
    assert "waits for ranks 0, 2-3" in await command("stat", f"{key}.half", "--store", any_store)
    await command("rm", f"{key}.half", "--store", any_store)


async def test_keys_are_shown_as_text_without_importing_torch(any_store):
    await ts.put_state_dict({HOSTILE: torch.ones(2)}, HOSTILE, any_store)
    for words, exit_code in [(["ls"], 0), (["stat", HOSTILE], 0), (["rm", HOSTILE + "?"], 1)]:
        done = in_a_process(*words, "--store", any_store)
        output = done.stdout + done.stderr
        assert (done.returncode, "Traceback" in output) == (exit_code, False), output
        assert "[red]x[/red] :smile: \\x1b[2J\\n" in output
        assert "\x1b" not in output


async def test_rm_deletes_all_or_nothing(any_store, key):
    await ts.put(key, 1, any_store)
    await command("rm", key, "missing", "--store", any_store, exit_code=1)
    assert await ts.exists(key, any_store)
    forced = await command("rm", "-f", "missing", key, "--store", any_store, "--json")
    assert forced == {"deleted": [key]}
    assert not await ts.exists(key, any_store)


async def test_a_command_never_guesses_between_stores(any_store, shared_stores, key, monkeypatch):
    other = shared_stores("Stream")
    await ts.put(key, 1, any_store)
    address = await ts.address(store_name=any_store)
    assert other in await command("rm", key, exit_code=2)
    await command("rm", key, "--store", other, "--address", "store.txt", exit_code=2)
    assert "holds" in await command("rm", key, "--address", address, exit_code=2)
    monkeypatch.setenv("MESHSTORE_ADDRESS", address)
    await command("rm", key, "--store", other, exit_code=1)
    assert await ts.exists(key, any_store)
    assert (await command("top", "--once", "--interval", 0.05)).startswith(any_store)


async def test_the_address_may_come_through_a_pipe(any_store):
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write(await ts.address(store_name=any_store))
        assert await command("ls", "--address", f"/dev/fd/{reading}", "--json") == {"keys": []}


async def test_save_and_load_round_trip(any_store, key, tmp_path):
    await ts.put_state_dict({"w": numbered((3, 2)), "step": 7}, key, any_store)
    saved = await command("save", key, tmp_path / "saved", "--store", any_store, "--json")
    assert saved["version"] == 1
    await command("load", tmp_path / "saved", key + "2", "--store", any_store)
    loaded = await ts.get_state_dict(key + "2", store_name=any_store)
    assert (loaded["w"].tolist(), loaded["step"]) == (numbered((3, 2)).tolist(), 7)


async def test_top_shows_memory_and_throughput(any_store, key):
    watching = asyncio.create_task(
        command("top", "--interval", 0.3, "--store", any_store, "--json")
    )
    while not watching.done():
        await ts.put(key, torch.ones(1024), any_store)
        await ts.get(key, store_name=any_store)
    busiest = max((await watching)["volumes"], key=lambda each: each["read_bytes_per_second"])
    assert min(busiest["written_bytes_per_second"], busiest["read_bytes_per_second"]) > 4096
    done = in_a_process("top", "--once", "--interval", "0.05", "--store", any_store)
    assert (done.returncode, "2 volumes" in done.stdout) == (0, True), done.stderr


def test_a_missing_store_exits_1_and_a_wrong_flag_2():
    done = in_a_process("ls", "--store", "no-such-store")
    assert (done.returncode, "no-such-store" in done.stderr) == (1, True)
    assert in_a_process("ls", "--colour").returncode == 2


@pytest.mark.parametrize("line", ["plan --shape 4 --from 8:X --to 1:R", "serve --capacity lots"])
async def test_a_value_that_the_library_refuses_exits_2(line):
    assert "Invalid value" in await command(*line.split(), exit_code=2)


async def test_a_long_listing_is_whole(any_store):
    await ts.put_batch({f"{at:04}\t": at for at in range(1001)}, any_store)
    lines = (await command("ls", "--store", any_store)).splitlines()
    assert [line.split("\t")[0] for line in lines] == [
        "Key",
        *(f"{at:04}\\t" for at in range(1001)),
    ]


async def test_json_has_the_fields_that_the_docs_list(any_store, key, tmp_path):
    await ts.put_state_dict({"w": torch.ones(2), "step": 7}, key, any_store)
    await put_ranks(any_store, key, [0])
    torch.save({}, tmp_path / "empty")
    store, saved = ["--store", any_store], tmp_path / "saved"
    documented = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", DOCS.partition("## JSON")[2], re.M))

    def fields(value):
        if isinstance(value, dict):
            return {*value, *fields(list(value.values()))}
        return set().union(*map(fields, value)) if isinstance(value, list) else set()

    pinned = await bridge.run(following.pin(any_store, key, None))
    for name, *words in [
        ["ls", *store],
        ["stat", key, *store],
        ["top", "--interval", 0.05, *store],
        ["save", key, saved, *store],
        ["load", saved, key, *store],
        ["rm", key, *store],
        ["inspect", saved],
        ["verify", saved],
        ["convert", saved, tmp_path / "copy"],
        ["diff", saved, tmp_path / "empty"],
        ["plan", "--shape", 4, "--from", "2:S0", "--to", "1:R"],
        ["doctor"],
    ]:
        result = await asyncio.to_thread(
            CliRunner().invoke, app, [name, *map(str, words), "--json"]
        )
        assert fields(json.loads(result.stdout)) == set(
            re.findall(r"`(\w+)`", documented.pop(name))
        )
    await bridge.run(pinned.release())
    assert not documented


async def test_plan_counts_bytes_and_draws_each_transfer(tmp_path):
    words = ["plan", "--shape", "4096,1024", "--from", "8:S0", "--to", "2x4:R,S1"]
    found = await command(*words, "--svg", tmp_path / "plan.svg", "--json")
    assert found["copied_bytes"] == found["minimum_bytes"] == 2 * 4096 * 1024 * 2
    assert found["remote_bytes"] == found["copied_bytes"] * 7 // 8
    fills = [
        each.get("fill") for each in ElementTree.parse(tmp_path / "plan.svg").iterfind("{*}rect")
    ]
    assert sorted(map(fills.count, set(fills) - {"white", "#f3f3f3"})) == [1 + 8] * 8
    done = in_a_process(*words)
    assert " 5 5 . . . . . .   . . 5 5 . . . ." in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ("7", "3:S0", "2:R"),
        ("", "2:P", "1:R"),
        ("0,4", "2:S0", "2:S1"),
        ("4x6x8", "2x2:S0,S1", "20:S2"),
    ],
)
async def test_plan_draws_any_shape(shape, source, target, tmp_path):
    svg = tmp_path / "plan.svg"
    assert "writers" in await command(
        "plan", "--shape", shape, "--from", source, "--to", target, "--svg", svg
    )
    assert ElementTree.parse(svg).getroot().tag.endswith("svg")


def test_doctor_finds_the_running_store_and_no_error(any_store):
    done = in_a_process("doctor", "--json")
    findings = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
    assert (done.returncode, findings["SharedMemory"]["status"]) == (0, "ok")
    assert torch.__version__.startswith(findings["torch"]["found"])
    assert any_store in findings["Running stores"]["found"]


async def test_the_version_is_the_installed_one_and_no_summary_is_cut_short():
    assert await command("--version") == f"meshstore {metadata.version('meshstore')}\n"
    summaries = (await command("--help")).partition("Commands:")[2]
    assert "doctor" in summaries and "..." not in summaries


def test_demo_is_the_resharding_example():
    done = in_a_process("demo", "--help")
    assert (done.returncode, "--writers" in done.stdout) == (0, True), done.stderr


async def test_metrics_count_what_happened(new_store, key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValueError, match="metrics_port"):
            await new_store(metrics_port=port)
    store = await new_store(metrics_port=port)
    for _ in range(3):
        await ts.put(key, torch.ones(256), store, keep=2)
    await ts.get(key, store_name=store)
    await ts.usage(store_name=store)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    async with ts.pin(key, store_name=store):
        text = direct.open(f"http://127.0.0.1:{port}").read().decode()
    assert key not in text
    families = text_string_to_metric_families(text)
    found = {(s.name, s.labels.get("call")): s.value for each in families for s in each.samples}
    expected = {
        ("versions", None): 2,
        ("pin_version", None): 3,
        ("versions_published_total", None): 3,
        ("volume_used_bytes", None): 2048,
        ("volume_written_bytes_total", None): 3072,
        ("volume_read_bytes_total", None): 1024,
        ("call_seconds_count", "put"): 3,
        ("call_seconds_count", "get"): 1,
        ("volumes_lost_total", None): 0,
    }
    assert {(name, call): found["meshstore_" + name, call] for name, call in expected} == expected
    memory = [f"volume_{each}_bytes" for each in ("capacity", "cached", "reserved")]
    counters = ["volume_sent_bytes", "volume_received_bytes", "controller_restarts", "puts_failed"]
    others = ["keys", "pending_versions", "volumes_up", "volumes_down"]
    for name in (*memory, *(f"{each}_total" for each in counters), *others):
        assert ("meshstore_" + name, None) in found


async def test_the_profiler_sees_transfers(any_store, key):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        await ts.put(key, torch.ones(4), any_store)
        await ts.get(key, store_name=any_store)
    assert {"meshstore::put", "meshstore::get"} <= {event.name for event in profile.events()}
