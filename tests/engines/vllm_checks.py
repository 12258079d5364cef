"""The plug-in and `meshstore follow` against a real vLLM, with transformers as the oracle.

`make test-vllm` runs these. Starting an engine takes most of a minute, so one server is shared.
"""

import contextlib
import re
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from serving import EXAMPLES, Server, has_weights, model_at, publish, store_in

import meshstore.sync as ts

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
            server = stack.enter_context(Server.from_store(folder, "tied", *flags)).ready()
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
            assert "path of an address file" in server.ask(
                "/init_weight_transfer_engine", init_info=info
            )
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
            assert server.version() == str(version)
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
        assert not server.is_paused()
        assert server.generates_as(model_at(13))

    def test_follow_leaves_a_paused_or_sleeping_server_so_and_updates_it_later(
        self, server, folder
    ):
        with store_in(folder) as store, following(server, folder) as follow:
            publish(30, version=30)
            assert "has version 30" in follow.stdout.readline()
            for version, hold, release in (31, "/pause", "/resume"), (32, "/sleep", "/wake_up"):
                server.ask(hold)
                publish(version, version=version)
                assert "is paused or asleep" in follow.stdout.readline()
                assert server.is_paused() and server.version() == str(version - 1)
                server.ask(release)
                assert f"has version {version}" in follow.stdout.readline()
                assert server.generates_as(model_at(version))
            assert "results" in server.ask("/collective_rpc", method="reload_weights")
            assert server.generates_as(model_at(32))
        assert store.text not in server.log.read_text()

    def test_a_head_that_differs_from_its_embedding_is_used(self, server, folder):
        model = model_at(40)
        head = model.lm_head.weight.detach().clone()
        head[128:] *= -1  # only in the second rank's share
        model.lm_head.weight = torch.nn.Parameter(head)
        with store_in(folder):
            ts.put_state_dict(model.state_dict(), "policy")
            assert "Weights updated" in server.update(key="policy")
        assert server.generates_as(model) and not server.generates_as(model_at(40))

    def test_vllm_loads_an_exported_adapter(self, server, folder):
        with store_in(folder):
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


def test_data_parallel_engines_all_take_a_version_or_none_generates(tmp_path):
    def all_have(seed):
        state = model_at(seed).state_dict()
        return [has_weights(server.url, state, tmp_path, engine) for engine in (0, 1)]

    def error_of_follow(passes):
        server.ask("/collective_rpc", method="refuse_update", args=["1", str(passes)])
        with following(server, tmp_path) as follow:
            assert follow.wait(300) == 1
            return follow.stderr.read()

    with store_in(tmp_path):
        publish(0)
        with Server.from_store(tmp_path, "tied", "--data-parallel-size=2") as server:
            server.ready()
            publish(1)
            assert "this engine refuses" in error_of_follow(passes=0)
            assert all_have(0) == [True, True] and not server.is_paused()
            assert "left paused" in error_of_follow(passes=1)
            assert all_have(1) == [True, False] and server.is_paused()
            with following(server, tmp_path) as follow:
                assert "has version 2" in follow.stdout.readline()
            assert all_have(1) == [True, True] and not server.is_paused()


def test_follow_gives_up_on_experts_that_the_cpu_backend_would_not_repack(tmp_path):
    with store_in(tmp_path):
        publish(0, name="moe")
        with (
            Server.from_store(tmp_path, "moe") as server,
            following(server.ready(), tmp_path) as follow,
        ):
            assert follow.wait(120) == 1
            assert "does not repack experts" in follow.stderr.read()
            assert server.generates_as(model_at(0, "moe"))


def test_an_engine_does_not_start_from_weights_that_lack_a_part(tmp_path):
    with store_in(tmp_path):
        state = model_at(0).state_dict()
        del state["model.layers.0.mlp.gate_proj.weight"]
        ts.put_state_dict(state, "policy")
        with Server.from_store(tmp_path, "tied") as server:
            assert server.process.wait(600) != 0
    assert re.search(r"layers.0.mlp.gate_up_proj.weight'\] unfilled", server.log.read_text())
