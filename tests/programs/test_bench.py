"""The benchmark's rows and checks. Nothing here depends on how fast the machine is."""

import json
import sys
from types import ModuleType

import pytest
import typer
from typer.testing import CliRunner

from meshstore_bench.command import bench
from meshstore_bench.groups import measure_group
from meshstore_bench.rows import Reference, Row, WrongValuesError
from meshstore_bench.setup import MIB, Setup
from meshstore_bench.timing import Yardstick, interleave

# bf16 at width 48: 28 layers of matrices and norms, then the embedding, the head and a norm.
STATE_DICT_BYTES = 2 * (28 * (15 * 48**2 + 2 * 48 + 2 * 6) + 2 * 32 * 48**2 + 48)

# The other groups start too many processes for the suite, at any size. Each of these is listed with
# the bytes that its rows move, from which their GB/s is worked out.
BYTES_MOVED = {
    "tensor": {MIB},
    "kernel": {MIB},
    "first_put": {MIB},
    "view": set(),
    "reshard": {MIB},
    "state_dict": {STATE_DICT_BYTES},
    "small": {4096},
    "batch": {2000 * 4096},
    "sizes": {4096, MIB // 4, 4 * MIB},
    "transports": {MIB // 4},
    "responsive": {4 * MIB},
    "checkpoint": {MIB},
    "startup": set(),
}


@pytest.fixture
def plain_store(monkeypatch):
    """An importable module with the least of TorchStore's API, over a dict."""
    module, held = ModuleType("plain_store"), {}

    async def initialize(num_storage_volumes, strategy, store_name):
        pass

    async def shutdown(store_name):
        held.clear()

    async def put(key, value, store_name):
        if module.overwrites or key not in held:
            held[key] = value.clone()

    async def get(key, inplace_tensor=None, *, store_name):
        return held[key].clone() if inplace_tensor is None else inplace_tensor.copy_(held[key])

    vars(module).update(initialize=initialize, shutdown=shutdown, put=put, get=get)
    module.LocalRankStrategy, module.overwrites = object, True
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def run_command(*flags):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, ["--mib=1", "--rounds=1", *flags], env={"LOCAL_RANK": "0"})


@pytest.mark.parametrize("group", BYTES_MOVED)
async def test_each_group_measures_all_its_rows(group):
    rows = await measure_group(group, Setup(nbytes=MIB, rounds=1))
    assert {type(row) for row in rows} == {Row}
    assert {row.nbytes for row in rows} - {0} == BYTES_MOVED[group]
    for row in rows:
        assert min(row.samples) > 0
        assert row.reference is None or len(row.reference.samples) == len(row.samples)


async def test_the_network_group_is_skipped_without_namespaces(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    [skipped] = await measure_group("network", Setup(nbytes=MIB, rounds=1))
    assert "need root and iproute2" in skipped.reason


def test_another_module_is_measured_and_what_it_lacks_is_skipped(plain_store):
    done = run_command("--module=plain_store", "--only=first_put,batch,state_dict,view,checkpoint")
    assert done.exit_code == 0, done.output
    assert "First put of 1 MiB" in done.stdout
    assert "plain_store.initialize takes no reserve=" in done.stdout
    assert "plain_store has no put_batch" in done.stdout
    assert "plain_store has no put_state_dict" in done.stdout
    assert "plain_store has no view" in done.stdout
    assert "plain_store has no save" in done.stdout
    assert "same key again" not in done.stdout


async def test_stale_values_end_the_run(plain_store):
    plain_store.overwrites = False
    with pytest.raises(WrongValuesError):
        await measure_group("tensor", Setup("plain_store", MIB, rounds=1))


@pytest.mark.parametrize("flag", ["--only=nonesuch", "--module=nonesuch"])
def test_an_unknown_name_is_a_usage_error(flag):
    done = run_command(flag)
    assert done.exit_code == 2
    assert "nonesuch" in done.output


async def test_samples_alternate_and_leave_out_the_warm_up():
    ticks = iter(range(6))

    async def trial():
        return next(ticks)

    samples, reference = await interleave(trial, Yardstick("tick", trial), 2, warm_ups=1)
    assert (samples, reference.samples) == ([3, 5], [2, 4])


def test_a_row_is_judged_by_its_medians():
    copy = Reference("copy", [1, 1, 50])
    row = Row("put", [2, 2, 90], 4_000_000_000, copy, target=1.5)
    assert (row.median, row.gb_per_second, row.ratio, row.met) == (2, 2, 2, False)
    assert Row("put", [2], reference=copy, target=2).met
    assert Row("put", [2], reference=copy).met is None
    assert Row("memory", [751], target=750, unit="MB").met is False


def test_json_has_every_sample_and_the_plot_is_drawn(plain_store, tmp_path):
    plot = tmp_path / "plot.svg"
    result = run_command("--module=plain_store", "--only=sizes", "--json", f"--plot={plot}")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["rows"]
    assert [row["workload"] for row in rows[:3]] == ["Put 4 KiB", "Get 4 KiB", "its first put"]
    assert all(row["p99"] == max(row["samples"]) >= row["median"] for row in rows)
    assert "plain_store put" in plot.read_text()
