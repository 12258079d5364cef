"""A stand-in for the routes of `vllm serve`, which reads from a real store and fails on demand.

`make test-vllm` shows that a real server behaves so.
"""

import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import meshstore.sync as ts


class FakeVllm(HTTPServer):
    """`faults` has, for a route, functions that run before it. One that returns text refuses."""

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.url, self.store = f"http://127.0.0.1:{self.server_port}", store
        self.code, self.faults, self.requests = None, {}, []
        self.resumed, self.generated_with = queue.Queue(), []
        self.restart()

    def restart(self):
        self.version, self.weights, self.is_paused = "default", None, False

    def answer(self, route, body):
        if route == "/update_weights":
            assert self.is_paused
            wanted = body["update_info"]
            self.weights = ts.get(wanted["key"], store_name=self.store, version=wanted["version"])
        elif route in ("/finish_weight_update", "/update_weight_version"):
            [self.version] = body.values()
        elif route in ("/pause", "/resume"):
            self.is_paused = route == "/pause"
            if not self.is_paused:
                self.resumed.put((self.version, self.weights))
        elif route == "/v1/completions":
            self.generated_with.append(self.weights)
            prompts = [prompt for prompt in body["prompt"] for _ in range(body["n"])]
            return {"choices": [_choice(prompt, 2 + at % 5) for at, prompt in enumerate(prompts)]}
        return {
            "weight_version": self.version,
            "is_sleeping": self.is_paused,
            "data": [{"id": "base"}],
            "vllm_config": {
                "weight_transfer_config": {"backend": "meshstore"},
                "model_config": {
                    "dtype": "torch.bfloat16",
                    "logprobs_mode": "processed_logprobs",
                    "return_sampling_mask": False,
                },
            },
        }


def _choice(prompt, token):
    logprobs = {"tokens": [f"token_id:{token}"], "token_logprobs": [-3.0], "top_logprobs": [{}]}
    return {"prompt_token_ids": prompt, "token_ids": [token], "logprobs": logprobs}


class _Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server, self.path.partition("?")[0]
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        server.requests.append(f"{self.path} {self.headers} {text}")
        refusal = server.faults[route].pop()() if server.faults.get(route) else None
        if refusal:
            code, reply = 500, {"error": {"message": refusal}}
        else:
            code, reply = 200, server.answer(route, json.loads(text or "null"))
        self.send_response(server.code or code)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def fake_vllm(store):
    with FakeVllm(store) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
