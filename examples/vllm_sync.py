"""Train under FSDP2 in one job while vLLM, in another, starts from the store and follows.

    python examples/vllm_sync.py
    python examples/vllm_sync.py --model HuggingFaceTB/SmolLM2-135M-Instruct --generators 1

This process is the generator's job. It starts a store, and the trainer's job under torchrun. At
each version vLLM must generate what transformers did in the trainer, and each of its ranks must
have read only its own share. The trainer runs on the CPU, and vLLM wherever it was built for.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

import meshstore.sync as ts

KEY = "policy"
PROMPT, NEW_TOKENS = list(range(1, 17)), 6
TOLERANCE = 0.01  # on a log probability, as the two sides round their sums differently
MOST_READ = 1.05  # a rank may read at most this many times the bytes that it keeps

TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 32}
MODELS = {
    "tied": ("llama", "LlamaForCausalLM", {"tie_word_embeddings": True}),
    "padded": ("qwen2", "Qwen2ForCausalLM", {"vocab_size": 1001}),
    "one-kv-head": ("llama", "LlamaForCausalLM", {"num_key_value_heads": 1}),
    "moe": ("qwen3_moe", "Qwen3MoeForCausalLM", EXPERTS),
}


def config_of(name: str) -> PretrainedConfig:
    if name not in MODELS:
        return AutoConfig.from_pretrained(name)
    kind, architecture, options = MODELS[name]
    return AutoConfig.for_model(kind, architectures=[architecture], **TINY | options)


# The trainer's job


def train(flags: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    ts.connect(flags.train_with)
    torch.manual_seed(0)
    if flags.model in MODELS:
        model = AutoModelForCausalLM.from_config(config_of(flags.model))
    else:
        model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3 if flags.model in MODELS else 3e-4)
    torch.manual_seed(dist.get_rank())

    for step in range(flags.steps + 1):
        if step:
            tokens = torch.randint(model.config.vocab_size, (2, 16))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        expected = greedy(model)
        if dist.get_rank() == 0:
            ts.put(f"expected/{step}", expected)
        if step >= 2:  # stay at most one version ahead, only so that every version is checked
            ts.wait(f"checked/{step - 2}")
        ts.put_state_dict(model.state_dict(), KEY, version=step, keep=2)
    dist.destroy_process_group()


@torch.no_grad()
def greedy(model: torch.nn.Module) -> list[tuple[int, float]]:
    """The new tokens, with their log probabilities."""
    found: list[tuple[int, float]] = []
    for _ in range(NEW_TOKENS):
        tokens = torch.tensor([PROMPT + [token for token, _ in found]])
        best = model(tokens).logits[0, -1].log_softmax(0).max(0)
        found.append((best.indices.item(), best.values.item()))
    return found


# The generator's job


def generate(
    flags: argparse.Namespace, folder: Path, address: Path, trainer: subprocess.Popen
) -> None:
    from vllm import LLM, SamplingParams

    config = config_of(flags.model)
    config.save_pretrained(folder)  # vLLM needs the config from a file, and no weights
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    expected = None
    for version in range(flags.steps + 1):
        wait_for(version, trainer)
        before, started = read_bytes(), time.monotonic()
        if version == 0:
            llm = LLM(
                str(folder),
                load_format="meshstore",
                model_loader_extra_config={"address": str(address), "key": KEY, "version": 0},
                weight_transfer_config={"backend": "meshstore"},
                tensor_parallel_size=flags.generators,
                dtype="float32",
                skip_tokenizer_init=True,
                enforce_eager=True,
                max_model_len=128,
                kv_cache_memory_bytes=256 << 20,
            )
            llm.init_weight_transfer_engine({"init_info": {"address": str(address)}})
        else:
            llm.start_weight_update()
            llm.update_weights({"update_info": {"key": KEY, "version": version}})
            llm.finish_weight_update()
            llm.reset_prefix_cache()  # it holds keys and values from the old weights
        seconds = time.monotonic() - started

        [result] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        # Each rank read at least its share. The total less the others' shares bounds any one rank.
        kept = kept_bytes(config, flags.generators)
        ratio = (read_bytes() - before - (flags.generators - 1) * kept) / kept
        output, earlier, expected = result.outputs[0], expected, ts.get(f"expected/{version}")
        found = [
            (t, at[t].logprob) for t, at in zip(output.token_ids, output.logprobs, strict=True)
        ]
        if not is_same(found, expected):
            sys.exit(f"version {version}: vLLM gave {found}, and transformers {expected}")
        if earlier and is_same(earlier, expected):
            sys.exit(f"version {version} is too close to the one before to show that it loaded")
        if not 0.999 <= ratio <= MOST_READ:
            sys.exit(f"version {version}: a rank may have read {ratio:.3f} times its share")
        print(
            f"version {version}: tokens {output.token_ids} match, in {seconds:.2f} s; "
            f"a rank read {ratio:.3f} times the {kept:,} bytes that it keeps"
        )
        ts.put(f"checked/{version}", True)
    print(f"OK: vLLM on {flags.generators} ranks followed {flags.trainers} trainers")


def is_same(found: list[tuple[int, float]], expected: list[tuple[int, float]]) -> bool:
    pairs = zip(found, expected, strict=True)
    return all(a[0] == b[0] and abs(a[1] - b[1]) <= TOLERANCE for a, b in pairs)


def wait_for(version: int, trainer: subprocess.Popen) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            ts.wait(KEY, after=version - 1 if version else None, timeout=1)
            return
        if trainer.poll():
            sys.exit("the trainer has failed")


def read_bytes() -> int:
    """The bytes that all clients have read so far, as the store's volumes count them."""
    return sum(volume.read_bytes for volume in ts.usage().volumes)


def kept_bytes(config: PretrainedConfig, ranks: int) -> int:
    """A tensor-parallel rank's share of the model, in float32 and without padding."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    total = 0
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("mlp.gate.weight"):
            total += 4 * parameter.numel()
        else:
            is_kv = "k_proj" in name or "v_proj" in name
            total += (
                4 * parameter.numel() // min(ranks, config.num_key_value_heads if is_kv else ranks)
            )
    return total


@contextlib.contextmanager
def running(*words: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([sys.executable, "-m", *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="tied", help=f"a pretrained one, or one of {[*MODELS]}")
    parser.add_argument("--trainers", type=int, default=2, help="FSDP2 ranks")
    parser.add_argument("--generators", type=int, default=2, help="vLLM's tensor-parallel ranks")
    parser.add_argument("--steps", type=int, default=3, help="updates after the cold start")
    parser.add_argument("--train-with", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train_with:
        return train(flags)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        serve = "meshstore", "serve", "--name", folder.name, "--address-file", folder / "address"
        stack.enter_context(running(*serve, stdout=subprocess.PIPE)).stdout.readline()
        ts.connect(folder / "address")
        torchrun = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
        script = __file__, *sys.argv[1:], "--train-with", folder / "address"
        trainer = stack.enter_context(
            running(*torchrun, "--nproc-per-node", flags.trainers, *script)
        )
        generate(flags, folder / "model", folder / "address", trainer)
        trainer.wait()


if __name__ == "__main__":
    main()
