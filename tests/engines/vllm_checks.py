"""The plug-in and `meshstore follow` against a real vLLM, with transformers as the oracle.

`make test-vllm` runs these. Starting an engine takes most of a minute, so one server is shared.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import meshstore.sync as ts
from support.standing import Standing

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES))

from vllm_sync import NEW_TOKENS, PROMPT, config_of, greedy, is_same  # noqa: E402

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("model", "ranks", "steps"),
    [
        ("tied", 2, 3),
        ("padded", 2, 3),
        ("one-kv-head", 2, 3),
        ("moe", 2, 0),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 2),
    ],
)
def test_the_example_matches_transformers_and_reads_only_each_ranks_share(model, ranks, steps):
    flags = f"--model={model}", f"--generators={ranks}", f"--steps={steps}"
    command = [sys.executable, EXAMPLES / "vllm_sync.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    lines = re.findall(
        r"^(version (\d+): tokens .* match.* the ([\d,]+) bytes.*)", done.stdout, re.M
    )
    print(*(line for line, _, _ in lines), sep="\n")
    assert [int(version) for _, version, _ in lines] == list(range(steps + 1))
    read = re.findall(r"Loaded version \d+ of 'policy': read (\d+) bytes", done.stdout)
    assert len(read) == ranks * (steps + 1)
    assert max(map(int, read)) <= 1.05 * int(lines[0][2].replace(",", ""))


def model_at(seed, name="tied"):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config_of(name))


def publish(seed, key="policy", name="tied", **options):
    return ts.put_state_dict(model_at(seed, name).state_dict(), key, **options)


class Server:
    """`vllm serve` of a tiny model, which starts from the key "policy"."""

    def __init__(self, folder, name, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", folder / "vllm.log"
        config_of(name).save_pretrained(folder / "model")
        source = json.dumps({"address": str(folder / "address"), "key": "policy"})
        command = [
            *("vllm", "serve", folder / "model", "--served-model-name=base", *flags),
            *("--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--enforce-eager"),
            *("--dtype=float32", "--max-model-len=128", f"--kv-cache-memory-bytes={256 << 20}"),
            *("--load-format=meshstore", "--model-loader-extra-config", source),
            *("--weight-transfer-config", '{"backend": "meshstore"}'),
        ]
        env = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ready(self):
        while True:
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                self.ask("/weight_info")
                return self
            time.sleep(0.5)

    def ask(self, route, **body):
        """Return the reply's text, even if it is an error."""
        is_get = route in ("/weight_info", "/is_paused")
        data = None if is_get else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        try:
            return urllib.request.urlopen(request, timeout=120).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code}: {error.read().decode()}"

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


@contextlib.contextmanager
def store_in(folder):
    with Standing("--name", folder.name, "--address-file", folder / "address") as store:
        store.ready()
        ts.shutdown()
        ts.connect(folder / "address")
        yield store


@contextlib.contextmanager
def following(server, folder, key="policy"):
    command = ["meshstore", "follow", key, "--vllm", server.url, "--address", folder / "address"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="class")
def server(folder):
    with contextlib.ExitStack() as stack:
        with store_in(folder):
            publish(0)
            flags = "--tensor-parallel-size=2", "--enable-lora"
            server = stack.enter_context(Server(folder, "tied", *flags)).ready()
            assert server.generates_as(model_at(0))
        yield server


class TestOneServer:
    def test_a_refused_update_says_why_and_changes_nothing(self, server, folder):
        state = model_at(2).state_dict()
        k_proj, up_proj = (
            f"model.layers.1.{n}.weight" for n in ("self_attn.k_proj", "mlp.up_proj")
        )
        with store_in(folder):
            info = {"address": "meshstore://"}
            assert "copy the whole" in server.ask("/init_weight_transfer_engine", init_info=info)
            info = {"address": str(folder / "address")}
            assert "initialized" in server.ask("/init_weight_transfer_engine", init_info=info)
            publish(1), publish(1)
            assert "Weights updated" in server.update(key="policy")
            ts.put_state_dict({n: t for n, t in state.items() if n != k_proj}, "no k")
            ts.put_state_dict(state | {"model.extra.weight": torch.ones(1)}, "extra")
            ts.put_state_dict(state | {up_proj: torch.ones(512, 128)}, "wide")
            for wanted, words in [
                ({"key": "absent"}, "is not in the store"),
                ({"key": "policy", "version": 1}, "has no version 1"),
                ({"key": "no k"}, "qkv_proj.base_layer.weight] unfilled"),
                ({"key": "extra"}, "does not fit the model"),
                ({"key": "wide"}, f"changes the shapes of [{up_proj}]"),
                ({"kee": "policy"}, "Invalid update_info"),
            ]:
                reply = server.update(**wanted).replace("'", "")
                assert words in reply and "No weight was changed" in reply, reply
                assert "paused" in server.ask("/pause") and "resumed" in server.ask("/resume")
                assert server.generates_as(model_at(1))

            # Torch cannot cast this dtype, which shows only once some layers have changed.
            ts.put_state_dict(state | {up_proj: state[up_proj].half().view(torch.bits16)}, "bits")
            assert "a mix of two versions" in server.update(key="bits")

            # As from `named_parameters`, with no name for the tied head, and in a training state.
            parameters = {n: p.bfloat16() for n, p in model_at(3).named_parameters()}
            ts.put_state_dict({"model": parameters, "step": 7}, "state")
            assert "Weights updated" in server.update(key="state", entry="model")
            expected = model_at(3)
            for parameter in expected.parameters():
                parameter.data = parameter.bfloat16().float()
            assert server.generates_as(expected)

    def test_follow_survives_a_rollback_and_a_restart_and_stops_at_bad_weights(
        self, server, folder
    ):
        def arrives(seed, version):
            publish(seed, version=version)
            assert f"has version {version} of policy" in follow.stdout.readline()
            assert json.loads(server.ask("/weight_info")) == {"weight_version": str(version)}
            assert server.generates_as(model_at(seed))

        with store_in(folder) as first, following(server, folder) as follow:
            arrives(10, version=1)
            arrives(11, version=5)
            ts.delete("policy")
            arrives(12, version=5)
            first.stop()
            with store_in(folder):
                arrives(13, version=5)
                ts.put_state_dict({"model.norm.weight": torch.ones(128)}, "policy")
                assert follow.wait(120) == 1
                assert "unfilled. No weight was changed" in follow.stderr.read()
        assert json.loads(server.ask("/is_paused")) == {"is_paused": False}
        assert server.generates_as(model_at(13))

    def test_vllm_loads_an_exported_adapter(self, server, folder):
        with store_in(folder):
            info = {"address": str(folder / "address")}
            assert "initialized" in server.ask("/init_weight_transfer_engine", init_info=info)
            publish(20)
            assert "Weights updated" in server.update(key="policy")
            for alpha in (4, 16):
                targets = ["q_proj", "down_proj"]
                config = LoraConfig(
                    lora_alpha=alpha, target_modules=targets, init_lora_weights=False
                )
                model = get_peft_model(model_at(20), config)
                adapter = {n: p for n, p in model.named_parameters() if p.requires_grad}
                ts.put_state_dict(adapter, "adapter")

                with ts.weights("adapter") as weights:
                    names = r"\.(modules_to_save\.)?default\b"
                    tensors = {re.sub(names, "", name): each.clone() for name, each in weights}
                config.save_pretrained(folder / "lora")
                save_file(tensors, folder / "lora" / "adapter_model.safetensors")
                request = {
                    "lora_name": "a",
                    "lora_path": str(folder / "lora"),
                    "load_inplace": True,
                }
                assert "Success" in server.ask("/v1/load_lora_adapter", **request)
                assert "paused" in server.ask("/pause") and "resumed" in server.ask("/resume")
                assert server.generates_as(model, "a") and not server.generates_as(model)


def test_follow_gives_up_on_experts_that_the_cpu_backend_would_not_repack(tmp_path):
    with store_in(tmp_path):
        publish(0, name="moe")
        with Server(tmp_path, "moe") as server, following(server.ready(), tmp_path) as follow:
            assert follow.wait(120) == 1
            assert "does not repack experts" in follow.stderr.read()
            assert server.generates_as(model_at(0, "moe"))


def test_an_engine_does_not_start_from_weights_that_lack_a_part(tmp_path):
    with store_in(tmp_path):
        state = model_at(0).state_dict()
        del state["model.layers.0.mlp.gate_proj.weight"]
        ts.put_state_dict(state, "policy")
        with Server(tmp_path, "tied") as server:
            assert server.process.wait(600) != 0
    assert re.search(r"layers.0.mlp.gate_up_proj.weight'\] unfilled", server.log.read_text())
