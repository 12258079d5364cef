"""`examples/train.py`, killed at random moments and resumed on other numbers of ranks."""

import random
import re
import socket
import time
from pathlib import Path

import pytest

import meshstore.sync as ts
from support.buckets import bucket, s3_server
from support.forked import Script

__all__ = ["bucket", "s3_server"]  # fixtures

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
STEPS = 60

# Runs the example as it is, and logs a digest of the whole state, as torch gathers it.
WATCHED = """
import hashlib, logging, os, runpy, sys
import torch, torch.distributed as dist
import meshstore.sync as ts
from torch.utils._pytree import tree_map_only

def digest(state):
    def bits(tensor):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return whole.dtype, whole.shape, whole.numpy().tobytes()
    plain = tree_map_only(torch.Tensor, bits, [each.state_dict() for each in state.values()])
    return hashlib.sha1(repr(plain).encode()).hexdigest()

def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)

class Watched(ts.Checkpointer):
    def save(self, step, state, **options):
        say(f"saving {step} {digest(state)}")
        super().save(step, state, **options)
        say(f"saved {step}")

    def restore(self, state):
        step = super().restore(state)
        say(f"restored {step or 0} {digest(state)}")
        return step

ts.Checkpointer = Watched
torch.set_num_threads(1)
logging.basicConfig()
logging.getLogger("meshstore").setLevel("INFO")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Job:
    def __init__(self, scratch, ranks, folder, *flags):
        scratch.mkdir()
        (scratch / "watched.py").write_text(WATCHED)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        argv = scratch / "watched.py", EXAMPLE, folder, *flags
        self.ranks = [
            Script(*argv, log=scratch / f"{rank}.log", env=env | {"RANK": str(rank)})
            for rank in range(ranks)
        ]

    def found(self, pattern):
        return re.findall(f"^{pattern}\n", self.ranks[0].output, re.MULTILINE)

    def kill_after(self, is_due, seconds):
        try:
            deadline = time.monotonic() + 200
            while not is_due():
                assert self.ranks[0].poll() is None, self.ranks[0].output
                assert time.monotonic() < deadline
                time.sleep(0.002)
            time.sleep(seconds)  # the random moment of the kill; any value must pass
        finally:
            for rank in self.ranks:
                rank.kill()
            for rank in self.ranks:
                rank.wait()

    def finish(self):
        assert [rank.wait() for rank in self.ranks] == [0] * len(self.ranks), self.ranks[0].output

    @property
    def losses(self):
        return {int(step): float(loss) for step, loss in self.found(r"step (\d+): loss (.*)")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = Job(folder / "job", 1, folder / "run", f"--steps={STEPS}", "--save-every=100")
    job.finish()
    assert len(set(job.losses.values())) == STEPS
    return job.losses


@pytest.mark.parametrize("source", ["memory", "disk", "s3"])
def test_a_killed_run_resumes_bit_for_bit_and_goes_on_as_an_unbroken_one(
    request, tmp_path, any_store, unbroken, source
):
    folder = request.getfixturevalue("bucket") + "/run" if source == "s3" else tmp_path / "run"
    flags = ["--save-every=1"]  # so that nearly every moment is in the middle of a write
    if source != "disk":  # there, each job starts a store of its own
        flags.append(f"--address={ts.address(store_name=any_store)}")
    chance, digests, least = random.Random(source), {}, 0
    for attempt, ranks in enumerate([2, 3, 1, 2]):
        last = STEPS if attempt < 3 else max(map(int, digests)) + 3
        job = Job(tmp_path / f"job-{attempt}", ranks, folder, f"--steps={last}", *flags)
        if attempt < 3:
            count = chance.randint(3, 4)
            # Right as a save begins, or some time after one.
            line, seconds = (
                ("saving", chance.random() / 200)
                if attempt % 2
                else ("saved", chance.random() / 20)
            )
            job.kill_after(lambda: len(job.found(f"{line} .*")) >= count, seconds)  # noqa: B023
        else:
            job.finish()
        [(step, digest)] = job.found(r"restored (\d+) (\w+)")
        assert int(step) >= least
        if attempt:
            assert digest == digests[step]
            assert source == "memory" or "from the store's memory" not in job.ranks[0].output
        assert min(job.losses) == int(step) + 1
        assert job.losses == pytest.approx({n: unbroken[n] for n in job.losses}, rel=1e-4)
        digests |= dict(job.found(r"saving (\d+) (\w+)"))
        # A save returns only once the step two before it is durable.
        least = int(job.found(r"saved (\d+)")[-1]) - 2
        if source == "s3":
            ts.delete_batch(ts.keys("checkpoints", store_name=any_store), store_name=any_store)
    kept = sorted({min(range(1, last + 1), key=unbroken.get), last - 2, last - 1, last})
    with ts.Checkpointer(folder, store_name=any_store) as checkpoints:
        assert checkpoints.steps() == kept
    if source != "s3":
        assert {each.name for each in folder.iterdir()} == {f"step-{step}" for step in kept}
