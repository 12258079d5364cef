"""SIGTERM to every process of a job, as Slurm and Kubernetes send it.

`MESHSTORE_TEST_TRIES=20` repeats the tests that send it at a random moment.
"""

import contextlib
import os
import random
import re
import signal
import socket
import sys
import time
import types
from functools import partial

import psutil
import pytest
import torch

import meshstore.sync as ts
from meshstore._tensors.checkpoint_files.run_folder import RunFolder
from meshstore_core.storage import location_of
from support.buckets import bucket, s3_server
from support.forked import Script
from support.network import hosts

__all__ = ["bucket", "s3_server"]  # fixtures

TRIES = range(int(os.environ.get("MESHSTORE_TEST_TRIES", "1")))
SIZE = 1 << 22

TRAINER = f"""
import itertools, json, os, signal, sys, time
import torch, torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Shard, zeros
import meshstore.sync as ts

def say(text):
    os.write(1, text.encode() + b"\\n")

torch.set_num_threads(1)
dist.init_process_group("gloo")
mesh = DeviceMesh("cpu", list(range(dist.get_world_size())))
state = {{"weight": zeros({SIZE}, device_mesh=mesh, placements=[Shard(0)])}}
options = json.loads(sys.argv[2])
if "store_name" in options:
    ts.initialize_spmd(store_name=options["store_name"])
with ts.Checkpointer(sys.argv[1], keep=2, **options) as checkpoints:
    done = checkpoints.restore(state) or 0
    assert (state["weight"].to_local() == done).all()
    say(f"restored {{done}}")
    for step in itertools.count(done + 1):
        state["weight"].to_local().fill_(step)
        is_due = checkpoints.should_save()
        checkpoints.save(step, state)
        say(f"saved {{step}}")
        if is_due:
            say(f"preempted {{step}}")
            break
if "store_name" in options:
    ts.shutdown(options["store_name"])
dist.destroy_process_group()
"""


def until(is_done, explain, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.005)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    """Scripts that a test has started, and every process under them."""

    def __init__(self, scripts):
        self.scripts, self._processes = scripts, set()

    @property
    def output(self):
        return "".join(script.output for script in self.scripts)

    def numbers(self, word):
        return [int(number) for number in re.findall(rf"^{word} (\d+)\n", self.output, re.M)]

    def until_printed(self, text):
        def is_printed():
            was_running = self.processes()
            assert was_running or text in self.output, self.output
            return text in self.output

        until(is_printed, lambda: self.output)

    def processes(self):
        for script in self.scripts:
            if script.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    root = psutil.Process(script.pid)
                    self._processes.update([root, *root.children(recursive=True)])
        return list(filter(is_alive, self._processes))

    def signal(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def finish(self):
        """Wait until no process is left, and return the scripts' exit codes."""
        until(lambda: not self.processes(), lambda: (self.processes(), self.output))
        return [script.wait() for script in self.scripts]


@pytest.fixture
def start(tmp_path):
    """Starts a program as a job, with one process for each of `places`."""
    jobs = []

    def start(program, *argv, places=({},)):
        path = tmp_path / f"job-{len(jobs)}.py"
        path.write_text(program)
        logs = (path.with_suffix(f".{rank}.log") for rank in range(len(places)))
        scripts = [
            Script(path, *argv, log=log, **place) for log, place in zip(logs, places, strict=True)
        ]
        jobs.append(Job(scripts))
        return jobs[-1]

    yield start
    for job in jobs:
        job.signal(signal.SIGKILL)


def two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [{"env": job | {"RANK": rank, "LOCAL_RANK": rank}} for rank in "01"]


def preempt(job, seed):
    """Signal a `TRAINER` at a random moment, and return the exit codes."""
    job.until_printed("restored")
    job.until_printed(f"saved {job.numbers('restored')[0] + 2}\n")
    time.sleep(random.Random(seed).random() / 4)  # any value must pass
    job.signal(signal.SIGTERM)
    return job.finish()


def newest_step(folder, store_name):
    """Check that the run is tidy and that its newest step is whole, and return that step."""
    state = {"weight": torch.zeros(SIZE)}
    with ts.Checkpointer(folder, store_name=store_name) as checkpoints:
        step = checkpoints.restore(state)
    assert (state["weight"] == step).all()
    assert {path.name for path in folder.iterdir()} == {f"step-{step - 1}", f"step-{step}"}
    return step


@pytest.mark.parametrize("seed", TRIES)
@pytest.mark.parametrize("store", ["", ', "store_name": "spmd"'], ids=["own", "spmd"])
def test_ranks_that_handle_it_write_their_final_save(start, tmp_path, any_store, store, seed):
    job = start(TRAINER, tmp_path / "run", f'{{"signals": [15]{store}}}', places=two_ranks())
    assert preempt(job, seed) == [0, 0], job.output
    assert job.numbers("preempted") == [newest_step(tmp_path / "run", any_store)] * 2


@pytest.mark.parametrize("seed", TRIES)
def test_ranks_that_die_of_it_lose_no_save_that_has_returned(start, tmp_path, any_store, seed):
    job = start(TRAINER, tmp_path / "run", "{}", places=two_ranks())
    assert 0 not in preempt(job, seed)
    assert newest_step(tmp_path / "run", any_store) - max(job.numbers("saved")) in (0, 1)


def test_a_job_on_two_hosts_dies_of_it_resumes_and_handles_the_next(start, tmp_path, any_store):
    folder = tmp_path / "run"
    with hosts(2) as both:
        places = two_ranks()
        for place, host in zip(places, both, strict=True):
            place["netns"] = host.name
            place["env"] |= {"MASTER_ADDR": both[0].ip, "GLOO_SOCKET_IFNAME": "eth0"}
        first = start(TRAINER, folder, "{}", places=places)
        assert 0 not in preempt(first, "first")
        second = start(TRAINER, folder, '{"signals": [15]}', places=places)
        assert preempt(second, "second") == [0, 0], second.output
    assert min(second.numbers("restored")) >= max(first.numbers("saved"))
    assert second.numbers("preempted") == [newest_step(folder, any_store)] * 2


# Rolls a run back and saves two steps, which its own thread never writes. The keeper can import
# neither class, and started before the cloud's settings were right.
STUCK = """
import os, socket, sys, time, types
import torch
import meshstore.sync as ts
from meshstore._jobs.checkpoints import writer

class InScript:
    def __init__(self):
        self.tokens = 7

plug_in = sys.modules["plug_in"] = types.ModuleType("plug_in")
exec("class Schedule: pass", vars(plug_in))
writer.Writer._write = lambda *_: time.sleep(200)
deaf, endpoint = socket.socket(), os.environ["AWS_ENDPOINT_URL"]
deaf.bind(("127.0.0.1", 0))
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
listing, writer.RunFolder.numbers = writer.RunFolder.numbers, lambda _: []
checkpoints = ts.Checkpointer(sys.argv[1], keep=2, address=sys.argv[2], allow_pickle=True)
os.environ["AWS_ENDPOINT_URL"], writer.RunFolder.numbers = endpoint, listing
checkpoints.restore({"weight": torch.zeros(3)}, step=2)
for step in 4, 5:
    objects = {"own": InScript(), "schedule": plug_in.Schedule()}
    checkpoints.save(step, {"weight": torch.full((3,), float(step)), **objects})
if not os.fork():  # as a DataLoader does; it has the keeper's pipe too
    time.sleep(200)
print("saved", flush=True)
time.sleep(200)
"""


def test_the_keeper_writes_as_rank_0_would_and_a_restart_waits_for_it(
    start, bucket, any_store, monkeypatch
):
    opened = partial(ts.Checkpointer, f"{bucket}/run", store_name=any_store, allow_pickle=True)
    with opened() as checkpoints:
        for step in 2, 3:
            checkpoints.save(step, {"weight": torch.full((3,), float(step))})
    job = start(STUCK, f"{bucket}/run", ts.address(store_name=any_store))
    job.until_printed("saved")
    [keeper] = [process for process in job.processes() if "-c" in process.cmdline()]
    assert not any("libtorch" in mapping.path for mapping in keeper.memory_maps())
    job.scripts[0].terminate()
    job.until_printed("its keeper writes")

    plug_in = types.ModuleType("plug_in")
    plug_in.Schedule = type("Schedule", (), {})
    monkeypatch.setitem(sys.modules, "plug_in", plug_in)
    state = {"weight": torch.zeros(3), "own": None, "schedule": None}
    with opened() as checkpoints:
        assert checkpoints.restore({"weight": torch.zeros(3)}) == 5
        ts.delete_batch(ts.keys(store_name=any_store), store_name=any_store)
        assert checkpoints.restore(state) == 5
    assert (state["weight"].tolist(), state["own"].tokens) == ([5, 5, 5], 7)
    assert isinstance(state["schedule"], plug_in.Schedule)
    assert checkpoints.steps() == [4, 5]
    assert [saved.step for saved in checkpoints.set_aside()] == [3]
    until(lambda: not is_alive(keeper), lambda: job.output)


def test_a_keeper_cannot_have_a_lease_that_its_rank_has_lost(tmp_path):
    folder = RunFolder(location_of(tmp_path))
    lost, successor = folder.new_lease(), folder.new_lease()
    successor.acquire()
    (tmp_path / ".meshstore" / ".meshstore-0.partial").touch()  # as a killed holder leaves it
    successor.release()
    with pytest.raises(ts.CheckpointError, match="has passed to another job"):
        folder.new_lease().inherit(lost.token)
    assert list(tmp_path.iterdir()) == []


def test_a_store_lives_through_signals_from_its_start_and_ends_with_its_driver(start):
    program = """
import os, signal, sys, time
import meshstore.sync as ts

for number in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda *_: None)
print("handling", flush=True)
ts.initialize(2)
for count in range(20):
    ts.put(f"key-{count}", count)
    time.sleep(0.01)
print("total", sum(ts.get(f"key-{count}") for count in range(20)), flush=True)
time.sleep(200)
"""
    job = start(program)
    job.until_printed("handling")
    driver = psutil.Process(job.scripts[0].pid)

    def is_done():
        for process in job.processes():
            # Nothing can shield a process between its fork and its first instructions.
            if process == driver or process.cmdline()[1:2] == ["-m"]:
                process.send_signal(signal.SIGTERM)
                process.send_signal(signal.SIGUSR1)
        return job.numbers("total") or job.scripts[0].poll() is not None

    until(is_done, lambda: job.output)
    assert job.numbers("total") == [190], job.output
    assert len(job.processes()) == 4
    driver.kill()
    job.finish()
