"""GRPO with `WeightSyncMixin` against a real vLLM server, whose weights are read back."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from serving import EXAMPLES, Server, has_weights, store_in

from support.grpo import is_equal, merged_weights, save_tiny_model, trainer_for

pytestmark = pytest.mark.timeout(1800)

LOGPROBS = "--logprobs-mode=processed_logprobs"


def train(model, url, folder, lora=False, resume=None, before_generating=None, **options):
    """Train, and return the steps at which the server generated with the trainer's weights."""
    trainer = trainer_for(model, url, folder / "run", lora, **options)
    generation, states = trainer.vllm_generation, {}
    sync, generate = generation.sync_weights, generation.generate

    def check():
        states[trainer.state.global_step] = state = merged_weights(trainer)
        if trainer.accelerator.is_main_process:
            assert has_weights(url, state, folder)

    def checked_sync():
        sync()
        check()
        if before_generating:
            before_generating(trainer.state.global_step)

    def checked_generate(**arguments):
        result = generate(**arguments)
        check()
        return result

    generation.sync_weights, generation.generate = checked_sync, checked_generate
    trainer.train(resume)
    steps = list(states)
    assert not any(is_equal(states[step], states[step + 1]) for step in steps[:-1])
    return steps


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trl")


@pytest.fixture(scope="class")
def server(folder):
    save_tiny_model(folder / "model")
    with store_in(folder), Server(folder / "model", LOGPROBS) as server:
        yield server.ready()


class TestOneServer:
    def test_the_server_and_then_the_trainer_restart(self, server, folder):
        def restart_once(step):
            if step == 2:
                server.kill()
                server.start()

        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}
        steps = train(
            folder / "model", server.url, folder, before_generating=restart_once, **options
        )
        assert steps == [0, 1, 2, 3]
        # Another job, on two ranks, goes on from a step before the server's.
        torchrun = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"MESHSTORE_ADDRESS": str(folder / "address"), "PYTHONPATH": paths}
        subprocess.run([*torchrun, __file__, server.url, folder], env=env, check=True)
        assert server.version() == "2"

    def test_lora(self, server, folder):
        assert train(folder / "model", server.url, folder, lora=True) == [0, 1, 2]


def test_smollm2_and_the_example(tmp_path):
    from huggingface_hub import hf_hub_download

    model = tmp_path / "model"
    model.symlink_to(
        Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).parent
    )
    with store_in(tmp_path, "--capacity=2GiB"), Server(model, LOGPROBS) as server:
        assert train(model, server.ready().url, tmp_path, learning_rate=1e-5) == [0, 1, 2]
        env = os.environ | {"MESHSTORE_ADDRESS": str(tmp_path / "address")}
        command = sys.executable, EXAMPLES / "trl_grpo.py", f"--vllm={server.url}", "--steps=2"
        subprocess.run(command, env=env, cwd=tmp_path, check=True)
        assert server.version() == "1"


if __name__ == "__main__":
    url, run = sys.argv[1], Path(sys.argv[2])
    assert train(run / "model", url, run, resume=str(run / "run/checkpoint-1")) == [1, 2]
