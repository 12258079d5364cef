"""`WeightSyncMixin` in a real `GRPOTrainer`, against a fake vLLM. `make test-vllm` has vLLM."""

import pytest
from transformers import TrainerCallback
from trl.generation import vllm_client, vllm_generation

import meshstore.sync as ts
from support.fake_vllm import fake_vllm
from support.grpo import is_equal, merged_weights, save_tiny_model, trainer_for


@pytest.fixture
def server(any_store, tmp_path, monkeypatch):
    for module in vllm_client, vllm_generation:  # TRL insists, though a client needs only HTTP
        monkeypatch.setattr(module, "is_vllm_available", lambda: True)
    save_tiny_model(tmp_path)
    ts.connect(ts.address(store_name=any_store))
    with fake_vllm(any_store) as server:
        yield server
    ts.shutdown()


@pytest.mark.parametrize("lora", [False, True])
def test_each_step_generates_from_its_own_weights_though_the_server_restarts(
    server, tmp_path, lora
):
    expected = []

    class Record(TrainerCallback):
        def on_step_begin(self, *_, **__):
            expected.append({name: t.bfloat16() for name, t in merged_weights(trainer).items()})
            if len(expected) == 2:
                server.faults["/v1/completions"] = [server.restart]

    trainer = trainer_for(tmp_path, server.url, tmp_path / "run", lora)
    trainer.add_callback(Record())
    frozen = {n: p.clone() for n, p in trainer.model.named_parameters() if not p.requires_grad}
    trainer.train()
    assert server.generated_with.pop(1) is None  # that reply was thrown away
    assert all(is_equal(*pair) for pair in zip(server.generated_with, expected, strict=True))
    assert not is_equal(expected[0], expected[1]) and not is_equal(expected[1], expected[2])
    assert is_equal(frozen, {name: trainer.model.get_parameter(name) for name in frozen})


def test_an_evaluation_after_training_uses_the_weights_that_the_trainer_has_then(server, tmp_path):
    trainer = trainer_for(tmp_path, server.url, tmp_path / "run", max_steps=1)
    trainer.train()
    for _ in range(2):  # as when checkpoints are compared, or the best one is loaded
        trainer.model.lm_head.weight.data += 0.25
        trainer.evaluate(trainer.train_dataset.select(range(2)))
        expected = {name: tensor.bfloat16() for name, tensor in merged_weights(trainer).items()}
        assert is_equal(server.generated_with[-1], expected)


def test_what_cannot_work_is_refused_as_the_trainer_is_made(server, tmp_path, monkeypatch):
    with pytest.raises(ts.InvalidValueError, match="use_vllm=True"):
        trainer_for(tmp_path, server.url, tmp_path / "run", use_vllm=False)
    monkeypatch.delattr(vllm_generation.VLLMGeneration, "sync_weights")
    with pytest.raises(ts.InvalidValueError, match="sync_weights is gone"):
        trainer_for(tmp_path, server.url, tmp_path / "run")
