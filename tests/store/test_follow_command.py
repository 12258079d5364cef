"""`meshstore follow` against a fake vLLM server, which can fail on demand.

`make test-vllm` runs the command against a real server.
"""

import json
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import meshstore.sync as ts


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        self.reply({"weight_version": server.version, "is_paused": server.is_paused})

    def do_POST(self):
        server, route = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if route == "/update_weights":
            assert server.is_paused
            wanted = body["update_info"]
            if server.faults:
                return self.reply({"error": {"message": server.faults.pop()()}}, 500)
            server.weights = ts.get(
                wanted["key"], store_name=server.store, version=wanted["version"]
            )
        elif route == "/finish_weight_update":
            server.version = body["weight_version"]
        elif route in ("/pause", "/resume"):
            server.is_paused = route == "/pause"
        self.reply({})
        if route == "/resume":
            server.resumed.put((server.version, server.weights))

    def reply(self, data, code=200):
        self.send_response(self.server.code or code)
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(any_store):
    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        vars(server).update(version="default", weights=None, is_paused=False, code=None, faults=[])
        server.store, server.resumed = any_store, queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def follow(server, any_store, key):
    started = []

    def start(*flags):
        url = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "meshstore", "follow", key, "--vllm", url, *flags]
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


def test_it_goes_on_after_a_restart_of_the_server_and_a_version_that_went(
    server, follow, any_store, key
):
    def roll_back_halfway():
        ts.delete(key, store_name=any_store)
        ts.put(key, "again", any_store, version=2)
        return "the weights are now a mix"

    ts.put(key, "first", any_store)
    process = follow()
    assert server.resumed.get(timeout=120) == ("1", "first")
    server.version, server.weights = "default", None
    assert server.resumed.get(timeout=120) == ("1", "first")
    server.faults.append(roll_back_halfway)
    ts.put(key, "second", any_store)
    assert server.resumed.get(timeout=120) == ("2", "again")
    process.terminate()
    assert process.wait(120) == 0 and server.resumed.empty()


def test_it_resumes_a_server_that_refuses_only_if_its_weights_are_whole(
    server, follow, any_store, key
):
    ts.put(key, torch.ones(1), any_store)
    server.faults = [lambda: "unfilled. No weight was changed."]
    assert "refused /update_weights (500): unfilled" in error_of(follow()) and not server.is_paused
    server.faults = [lambda: "unfilled. No weight was changed.", lambda: "out of memory"]
    for _ in range(2):
        assert "The server is left paused" in error_of(follow()) and server.is_paused


def test_an_ambiguous_entry_is_not_taken_for_a_rollback(server, follow, any_store, key):
    def read_the_entry():
        with pytest.raises(ts.InvalidValueError) as caught:
            ts.get(key, store_name=any_store, entry="a.b")
        return str(caught.value)

    ts.put(key, {"a": {"b": {"w": torch.ones(1)}}, "a.b": {"w": torch.ones(1)}}, any_store)
    server.faults = [read_the_entry]
    assert "the name is ambiguous" in error_of(follow("--entry", "a.b"))


def test_it_gives_up_on_a_server_that_lacks_the_routes_or_is_down(server, follow):
    server.code = 404
    assert "VLLM_SERVER_DEV_MODE=1" in error_of(follow())
    assert follow("--vllm", "localhost:8000").wait(120) == 2
    server.shutdown()
    server.server_close()
    assert "does not answer" in error_of(follow("--timeout", "0.2"))
