"""Teach a model to answer briefly with GRPO, while a vLLM server generates from its weights.

    meshstore serve &
    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --weight-transfer-config '{"backend": "meshstore"}' --logprobs-mode processed_logprobs &
    python examples/trl_grpo.py
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from meshstore.integrations.trl import WeightSyncMixin


class Trainer(WeightSyncMixin, GRPOTrainer):
    pass


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=10)
    flags = parser.parse_args()
    has_gpu = torch.accelerator.is_available()
    config = GRPOConfig(
        "grpo-run",
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=flags.vllm,
        max_steps=flags.steps,
        max_completion_length=16,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    prompts = Dataset.from_dict({"prompt": [f"What is {n} plus {n}?" for n in range(64)]})
    Trainer("HuggingFaceTB/SmolLM2-135M-Instruct", brevity, config, prompts).train()


if __name__ == "__main__":
    main()
