"""`meshstore follow` against a fake vLLM server, which can fail on demand.

`make test-vllm` runs the command against a real server.
"""

import subprocess
import sys

import pytest
import torch

import meshstore.sync as ts
from meshstore.integrations.vllm.server import Server
from meshstore_core import addresses
from support.fake_vllm import fake_vllm

CHECK, UPDATE = "/init_weight_transfer_engine", "/update_weights"


@pytest.fixture
def server(any_store):
    with fake_vllm(any_store) as server:
        yield server


@pytest.fixture
def follow(server, any_store, key):
    started = []

    def start(*flags):
        command = [sys.executable, "-m", "meshstore", "follow", key, "--vllm", server.url, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*command, "--store", any_store], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def error_of(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1 and "Traceback" not in errors
    return errors


def test_it_goes_on_after_a_restart_a_version_that_went_and_a_pause(server, follow, any_store, key):
    def roll_back_halfway():
        ts.delete(key, store_name=any_store)
        ts.put(key, "again", any_store, version=2)
        return "the weights are now a mix"

    ts.put(key, "first", any_store)
    process = follow()
    assert server.resumed.get(timeout=120) == ("1", "first")
    server.restart()
    assert server.resumed.get(timeout=120) == ("1", "first")
    server.faults[UPDATE] = [roll_back_halfway]
    ts.put(key, "second", any_store)
    assert server.resumed.get(timeout=120) == ("2", "again")

    server.is_paused = True  # by its operator
    ts.put(key, "third", any_store)
    assert any("paused or asleep" in line for line in process.stdout)
    assert server.is_paused and server.weights == "again"
    server.is_paused = False
    assert server.resumed.get(timeout=120) == ("3", "third")
    process.terminate()
    assert process.wait(120) == 0 and server.resumed.empty()
    sent, address = "".join(server.requests), ts.address(store_name=any_store)
    assert addresses.SCHEME not in sent and addresses.parse(address).secret.hex() not in sent


def test_a_server_is_left_paused_only_while_its_weights_may_be_mixed(
    server, follow, any_store, key
):
    ts.put(key, torch.ones(1), any_store)
    server.faults[CHECK] = [lambda: "unfilled"]
    assert "(500): unfilled" in error_of(follow()) and not server.is_paused
    # One data-parallel engine may say this while the others have taken the version.
    server.faults[UPDATE] = [lambda: "No weight was changed."]
    assert "The server is left paused" in error_of(follow()) and server.is_paused
    follow()
    assert server.resumed.get(timeout=120)[0] == "1"


def test_an_ambiguous_entry_is_not_taken_for_a_rollback(server, follow, any_store, key):
    def read_the_entry():
        with pytest.raises(ts.InvalidValueError) as caught:
            ts.get(key, store_name=any_store, entry="a.b")
        return str(caught.value)

    ts.put(key, {"a": {"b": {"w": torch.ones(1)}}, "a.b": {"w": torch.ones(1)}}, any_store)
    server.faults[CHECK] = [read_the_entry]
    assert "the name is ambiguous" in error_of(follow("--entry", "a.b"))


def test_the_timeout_may_be_endless(server):
    assert not Server(server.url, float("inf")).is_held()


def test_it_gives_up_on_a_server_that_lacks_the_routes_or_is_down(server, follow):
    server.code = 404
    assert "VLLM_SERVER_DEV_MODE=1" in error_of(follow())
    assert follow("--vllm", "localhost:8000").wait(120) == 2
    server.shutdown()
    server.server_close()
    assert "does not answer" in error_of(follow("--timeout", "0.2"))
