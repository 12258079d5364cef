"""Reading a container's memory limit and use from the files of cgroup v1 and v2."""

import pytest

from meshstore_core import host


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
