"""Full volumes, full hosts, and how much memory a container has."""

import subprocess
import sys

import pytest
import torch

import meshstore as ts
from meshstore_actors.volume.pool import HEADROOM, Pool
from meshstore_core import host
from support.victims import uses

MIB = 1 << 20


def filled(mib, byte):
    return torch.full((mib * MIB,), byte, dtype=torch.uint8)


async def test_full_volume_says_the_sizes_and_the_fix_and_keeps_its_values(new_store):
    store = await new_store(1, capacity=16 * MIB)
    await ts.put("kept", filled(10, 1), store)
    for batch in [{"kept": filled(10, 2)}, {"small": filled(1, 2), "new": filled(9, 2)}]:
        with pytest.raises(ts.StoreFullError) as raised:
            await ts.put_batch(batch, store)
        for words in (f"{10 * MIB:,}", f"{16 * MIB:,}", "capacity", "keep"):
            assert words in str(raised.value)
        assert await ts.keys(store_name=store) == ["kept"]
        assert torch.equal(await ts.get("kept", store_name=store), filled(10, 1))
        await uses(store, 10 * MIB)
    await ts.delete("kept", store_name=store)
    await ts.put("new", filled(16, 3), store)
    assert torch.equal(await ts.get("new", store_name=store), filled(16, 3))


async def test_puts_at_one_moment_cannot_share_the_hosts_last_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: HEADROOM + 24 * MIB)
    pool = Pool(64 * MIB, 0, lambda _: False)
    _, cold = pool.allocate([16 * MIB])
    with pytest.raises(ts.StoreFullError, match="its host has"):
        pool.allocate([16 * MIB])
    assert pool.arena.used == 16 * MIB
    await pool.fault_in(cold)  # from here on, the host's own figure includes them
    pool.allocate([16 * MIB])
    assert pool.arena.used == 32 * MIB


ROUND_TRIP = """
import asyncio, shutil, torch, meshstore as ts
async def main():
    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    await ts.initialize()
    value = torch.arange(24 << 20, dtype=torch.int32)
    await ts.put("key", value)
    assert torch.equal(await ts.get("key"), value)
    assert (await ts.usage()).volumes[0].transport == "SharedMemory"
    await ts.shutdown()
asyncio.run(main())
"""


def test_values_larger_than_dev_shm():
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    small_shm = ["unshare", "-m", "sh", "-c", script, "sh"]
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    assert subprocess.run([*small_shm, sys.executable, "-c", ROUND_TRIP]).returncode == 0


def v2(folder, limit, used):
    stat = "anon 1\nshmem 50\nactive_file 10\ninactive_file 20"
    files = {"max": limit, "current": used, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def v1(folder, limit, used):
    stat = "active_file 1\ntotal_active_file 10\ntotal_inactive_file 20"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", v2(".", 1000, 300), [(1000, 270)]),
        ("0::/", v2(".", "max", 300), []),
        ("0::/pod/box", v2("pod/box", "max", 100) | v2("pod", 900, 400), [(900, 370)]),
        ("0::/a:b/c", v2("a:b/c", 500, 100) | v2("a:b", 900, 400), [(500, 70), (900, 370)]),
        ("3:cpu:/x\n2:blkio,memory:/job\n0::/", v1("job", 800, 200), [(800, 170)]),
        ("2:memory:/named/as/the/host/sees/it", v1(".", 800, 200), [(800, 170)]),
        ("0::/", {"memory.max": 1000, "memory.current": 300}, [(1000, 300)]),
        (None, {}, []),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if membership is not None:
        (tmp_path / "membership").write_text(membership + "\n")
    assert list(host._cgroup_memory(tmp_path, tmp_path / "membership")) == expected
