"""A store in a job that its scheduler has confined: to some CPUs, and to some address space."""

import json
import os
import subprocess
import sys

import pytest

from meshstore_core import host

GB = 10**9

JOB = """
import json, os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
import torch
import meshstore.sync as ts

try:
    ts.initialize(capacity=4 * 10**9, store_name="large")
except ts.StoreError as error:
    refusal = str(error)
ts.initialize(2)
ts.put("w", torch.arange(10**7))
volumes = ts.usage().volumes
cpus = [sorted(os.sched_getaffinity(volume.pid)) for volume in volumes]
is_right = torch.equal(ts.get("w"), torch.arange(10**7))
print(json.dumps([refusal, is_right, cpus, sorted(os.sched_getaffinity(0))]))
ts.shutdown()
"""


@pytest.mark.skipif(host.total_memory() < 4 * GB, reason="a store is never larger than the host")
@pytest.mark.skipif(bool(os.path.exists("/dev/nvidiactl")), reason="CUDA needs more addresses")
def test_under_srun_and_ulimit():
    first, *others = sorted(os.sched_getaffinity(0))[:2]
    masks = ",".join(hex(1 << cpu) for cpu in (first, *others))
    srun = {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": masks}
    limited = ["sh", "-c", f'ulimit -v {12 * GB // 1024}; exec "$@"', "sh"]
    job = subprocess.run(
        [*limited, sys.executable, "-c", JOB, str(first)],
        env=os.environ | srun,
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    refusal, is_right, volumes_cpus, ranks_cpus = json.loads(job.stdout)
    assert "`ulimit -v` limits" in refusal and "internal error" not in refusal
    assert is_right
    assert volumes_cpus == [[first, *others]] * 2
    assert ranks_cpus == [first]


@pytest.mark.parametrize(
    ("kind", "listed", "expected"),
    [
        ("mask_cpu:", "0x03,0x100000000000000000", {0, 1, 68}),
        ("mask_cpu:", "f0*2,1", {0, 4, 5, 6, 7}),
        ("map_cpu:", "2,0x10*3", {2, 16}),
        ("mask_ldom:", "0x3", set()),
        ("none", "", set()),
    ],
)
def test_reading_sruns_bindings(monkeypatch, kind, listed, expected):
    monkeypatch.setenv("SLURM_CPU_BIND_TYPE", kind)
    monkeypatch.setenv("SLURM_CPU_BIND_LIST", listed)
    assert host._cpus_bound_by_srun() == expected
