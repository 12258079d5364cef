"""A `vllm serve` and a store for the checks, and a way to look at the server's weights."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import meshstore.sync as ts
from support.standing import Standing

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES))

from vllm_sync import NEW_TOKENS, PROMPT, config_of, greedy, is_same  # noqa: E402


def model_at(seed, name="tied"):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config_of(name))


def publish(seed, key="policy", name="tied", **options):
    return ts.put_state_dict(model_at(seed, name).state_dict(), key, **options)


@contextlib.contextmanager
def store_in(folder, *flags):
    with Standing("--name", folder.name, "--address-file", folder / "address", *flags) as store:
        store.ready()
        ts.shutdown()
        ts.connect(folder / "address")
        yield store


def ask(url, route, **body):
    """Return the reply's text, even if it is an error."""
    is_get = route in ("/weight_info", "/is_paused", "/is_sleeping")
    data = None if is_get else json.dumps(body).encode()
    request = urllib.request.Request(url + route, data, {"Content-Type": "application/json"})
    try:
        return urllib.request.urlopen(request, timeout=300).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code}: {error.read().decode()}"


class Server:
    """`vllm serve` of the model in a folder. It finds the store by the file "address" beside it."""

    def __init__(self, model, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", model.parent / "vllm.log"
        self._command = [
            *("vllm", "serve", model, "--served-model-name=base", *flags),
            *("--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--dtype=float32"),
            *("--max-model-len=128", f"--kv-cache-memory-bytes={256 << 20}"),
            *("--weight-transfer-config", '{"backend": "meshstore"}'),
            "--worker-extension-cls=probe.Probe",
        ]
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._env = os.environ | {
            "MESHSTORE_ADDRESS": str(model.parent / "address"),
            "PYTHONPATH": os.pathsep.join(paths),
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int("--enable-lora" in flags)),
        }
        self.start()

    @classmethod
    def from_store(cls, folder, name, *flags):
        """Serve a tiny model, which starts from the key "policy"."""
        config_of(name).save_pretrained(folder / "model")
        source = "--load-format=meshstore", '--model-loader-extra-config={"key": "policy"}'
        return cls(folder / "model", "--skip-tokenizer-init", *source, *flags)

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()

    def ready(self):
        while True:
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                self.ask("/weight_info")
                return self
            time.sleep(0.5)

    def ask(self, route, **body):
        return ask(self.url, route, **body)

    def version(self):
        return json.loads(self.ask("/weight_info"))["weight_version"]

    def is_paused(self):
        return json.loads(self.ask("/is_paused"))["is_paused"]

    def update(self, **wanted):
        assert "started" in self.ask("/start_weight_update")
        if "Weights updated" in (reply := self.ask("/update_weights", update_info=wanted)):
            assert "finished" in self.ask("/finish_weight_update")
            assert "paused" in self.ask("/pause") and "resumed" in self.ask("/resume")
        return reply

    def generates_as(self, model, name="base"):
        sampling = {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": 0, "ignore_eos": True}
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self.ask("/v1/completions", model=name, prompt=PROMPT, **sampling, **ids)
        assert reply.startswith("{"), reply
        [choice] = json.loads(reply)["choices"]
        found = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        return is_same(list(found), greedy(model))


def has_weights(url, state, folder, engine=0):
    """Whether an engine of one rank holds exactly a Llama's state dict."""
    assert "results" in ask(url, "/collective_rpc", method="save_weights", args=[str(folder)])
    served = torch.load(folder / f"engine-{engine}.pt")
    fused = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    compared = set()
    for name, tensor in served.items():
        layer = name.split(".")[-2]
        names = [name.replace(layer, part) for part in fused.get(layer, [layer])]
        compared.update(names)
        if not torch.equal(tensor, torch.cat([state[part] for part in names])):
            return False
    return compared == state.keys()
