"""Training jobs on real ranks, which tell a test what they did."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from support.forked import Script
from support.waiting import wait_until


class Job:
    """Runs a script to its end on some ranks. It gets `settings` as JSON."""

    def __init__(self, script, preload, folder, size, **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "HF_HUB_OFFLINE": "1"}
        job |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        argument = json.dumps(settings, default=str)
        logs, ranks = tempfile.mkdtemp(), []
        try:
            for rank in range(size):
                env = job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                log = f"{logs}/{rank}"
                ranks.append(
                    Script(script, argument, log=log, env=env, cwd=folder, preload=preload)
                )
            deadline = time.monotonic() + 200
            # One that has raised may leave the others in a collective.
            while None in (codes := [rank.poll() for rank in ranks]) and 1 not in codes:
                assert time.monotonic() < deadline, ranks[0].output
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        self.outputs = [rank.output for rank in ranks]
        expected = -signal.SIGKILL if "kill_at" in settings else 0
        assert set(codes) == {expected}, "\n".join(self.outputs)
        for pids in self.said("keepers"):
            wait_until(partial(_have_ended, pids), 100)

    def said(self, topic, rank=0):
        """Return the values that a rank passed to `say`."""
        prefix = f"@{topic} "
        lines = [line for line in self.outputs[rank].splitlines() if line.startswith(prefix)]
        return [json.loads(line.removeprefix(prefix)) for line in lines]

    def examples(self):
        """Return the numbers of the examples that the ranks trained on, in the sampler's turns."""
        by_rank = [self.said("batch", rank) for rank in range(len(self.outputs))]
        return [n for batches in zip(*by_rank, strict=True) for batch in batches for n in batch]


def _have_ended(pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


# For the scripts

_is_holding = threading.Event()


def settings():
    return json.loads(sys.argv[1])


def say(topic, value):
    os.write(1, f"\n@{topic} {json.dumps(value)}\n".encode())


def digest(model, *others):
    """Return a digest of every bit of some objects' states, as torch gathers them."""

    def bits(tensor):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return whole.dtype, whole.shape, whole.detach().numpy().tobytes()

    def in_order(value):
        if isinstance(value, dict):
            return sorted((str(name), in_order(inner)) for name, inner in value.items())
        return list(map(in_order, value)) if isinstance(value, list | tuple) else value

    states = [dict(model.state_dict()), *(other.state_dict() for other in others)]
    plain = tree_map_only(torch.Tensor, bits, in_order(states))
    return hashlib.sha1(repr(plain).encode()).hexdigest()


def kill_all_ranks(checkpoints):
    """With the setting `at_once`, the last save is left to the keeper, which takes seconds."""
    if "hold_from" in settings():
        assert os.environ["RANK"] != "0" or _is_holding.wait(100)
    elif checkpoints is not None and not settings().get("at_once"):
        checkpoints.wait()
    say("keepers", [child.pid for child in psutil.Process().children()])
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def hold_writes_from(step):
    """Let no write of this step or a later one ever finish, as on storage that hangs."""
    from meshstore._jobs.checkpoints import hosting, writer

    def hanging(self, save, *others):
        if save.step >= step:
            _is_holding.set()
            time.sleep(200)
        write(self, save, *others)

    write, writer.Writer._write = writer.Writer._write, hanging
    hosting.Hosting.tell_keeper = lambda *_: None
