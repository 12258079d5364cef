"""Another user of the host gets nothing from a job's stores, its keeper or a standing store.

The test lists what its own processes listen on and have open, and a probe tries just those, once
as the owner and once as `nobody`. The owner's turn shows that the probe can find something.
"""

import base64
import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from meshstore_core import addresses
from support.forked import Script
from support.processes import kill_together, tree_of
from support.standing import Standing

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

NOBODY = 65534
KEY, WEIGHTS = "a-confidential-key", b"confidential weights"
LISTENING = "00010000"  # in /proc/net/unix

JOB = f"""
import logging, sys, time, torch
import meshstore.sync as ts

logging.basicConfig()
logging.getLogger("meshstore").setLevel(logging.DEBUG)
state = {{"w": torch.tensor(list({WEIGHTS!r} * 1000), dtype=torch.uint8)}}
ts.initialize(store_name="own")
ts.connect(sys.argv[1], store_name="standing")
for store in "own", "standing":
    ts.put_state_dict(state, {KEY!r}, store)
    ts.Follower({KEY!r}, store_name=store).update(state)
checkpoints = ts.Checkpointer(sys.argv[2])
checkpoints.save(1, state)
checkpoints.wait()
print("the job is ready", flush=True)
time.sleep(600)
"""

PROBE = """
import contextlib, os, pickle, socket, sys

user, sockets, files = pickle.load(sys.stdin.buffer)
os.setgroups([])
os.setgid(user)
os.setuid(user)
admitted, contents = set(), {}
for name in sockets:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(2 if user else 0.05)
        peer.connect("\\0" + name[1:] if name[0] == "@" else name)
        admitted.add(name)
        if not peer.recv(1):  # after a timeout it stays admitted: the server awaits a request
            admitted.remove(name)
for path in files:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        contents[path] = b""
        contents[path] = file.read(1 << 22)
pickle.dump((admitted, contents), sys.stdout.buffer)
"""


def descriptors(pids):
    """What each descriptor of these processes leads to, by its path under /proc."""
    targets = {}
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            targets[str(link)] = os.readlink(link)
    return targets


def unix_listeners(targets):
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(targets.values())))
    rows = [line.split(None, 7) for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {row[7] for row in rows if row[3] == LISTENING and row[6] in inodes}


def probe(user, sockets, files):
    request = pickle.dumps((user, sockets, files))
    reply = subprocess.check_output([sys.executable, "-I", "-c", PROBE], input=request, timeout=120)
    admitted, contents = pickle.loads(reply)
    return SimpleNamespace(admitted=admitted, contents=contents)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """What the owner and another user get, while the stores run with a TMPDIR like /tmp."""
    private = tmp_path_factory.mktemp("owner")
    (private / "job.py").write_text(JOB)
    with contextlib.ExitStack() as stack:
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        shared.chmod(0o1777)
        stack.callback(os.umask, os.umask(0o022))
        env = {"TMPDIR": str(shared)}
        address_file = shared / "address"
        log = stack.enter_context(open(shared / "serve.log", "w"))
        standing = stack.enter_context(
            Standing("--address-file", address_file, env=env, stderr=log)
        )
        standing.ready()
        job = Script(
            private / "job.py", address_file, private / "run", log=private / "log", env=env
        )
        stack.callback(lambda: (kill_together(tree_of(job.pid)), job.wait()))
        while "the job is ready" not in job.output:
            assert job.poll() is None, job.output
            time.sleep(0.1)

        pids = tree_of(job.pid) + tree_of(standing.process.pid)
        targets = descriptors(pids)
        memory = [link for link, target in targets.items() if target.startswith("/memfd:")]
        memory += [f"/proc/{pid}/{name}" for pid in pids for name in ("mem", "environ", "maps")]
        files = {str(path) for path in shared.rglob("*") if path.is_file()}
        files |= {target for target in targets.values() if target.startswith("/dev/shm/")}
        files |= {f"/proc/{pid}/cmdline" for pid in pids}
        sockets = unix_listeners(targets)
        yield SimpleNamespace(
            owner=probe(0, sockets, [*memory, *files]),
            other=probe(NOBODY, sockets, [*memory, *files]),
            memory=memory,
            addresses=[addresses.parse(str(path)) for path in shared.glob("*/*.address")],
            logs=job.output.encode() + (shared / "serve.log").read_bytes(),
        )


def spellings_of_secrets(host):
    assert len(host.addresses) == 3  # the job's, the keeper's and the standing store's
    for address in host.addresses:
        secret = address.secret
        yield from (secret, secret.hex().encode(), repr(secret)[2:-1].encode())
        yield from (base64.b64encode(secret)[:40], str(list(secret))[1:-1].encode())
        yield addresses.to_text(address).encode()


def test_no_socket_admits_another_user(host):
    """Monarch's would, so this also shows that none of these stores has started Monarch."""
    assert len(host.owner.admitted) == 9  # each store's controller, volume and memory
    assert not host.other.admitted


def test_no_memory_opens_for_another_user(host):
    assert any(WEIGHTS in host.owner.contents.get(path, b"") for path in host.memory)
    assert not host.other.contents.keys() & set(host.memory)


def test_no_file_or_command_line_shows_another_user_a_secret_a_key_or_a_weight(host):
    confidential = [*spellings_of_secrets(host), KEY.encode(), WEIGHTS]

    def telling(contents):
        return {path for path, data in contents.items() if any(c in data for c in confidential)}

    assert len([path for path in telling(host.owner.contents) if path.endswith("address")]) == 4
    assert any(b"keeper" in data for data in host.other.contents.values())  # its command line
    assert telling(host.other.contents) == set()


def test_no_log_has_a_secret(host):
    assert b"DEBUG:meshstore" in host.logs
    assert not any(spelling in host.logs for spelling in spellings_of_secrets(host))
