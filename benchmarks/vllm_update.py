"""Times a vLLM update from the store beside vLLM's own reload from safetensors on tmpfs.

    tests/engines/isolated .venv-vllm python benchmarks/vllm_update.py

Both include the trainer's write. The trainer is one rank in this process, which favours the file:
a sharded one would have to gather first. A third row hands vLLM's reload tensors that are in its
worker's memory already, and so shows what it costs with no transfer at all. Then the update is
split into meshstore's work and vLLM's own.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

import meshstore.sync as ts
from meshstore._tensors.dtensor.lazy import LazyTensor

KEY = "policy"
FLIPPED = "model.norm.weight"  # changes its sign before each load, so that a missed one shows
PROMPT = list(range(1, 17))


class Timers:
    """Seconds inside some functions, less those inside others of them that they call."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._inner = [0.0]

    def around(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._inner.append(0.0)
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds = time.perf_counter() - started
                self.seconds[name] += seconds - self._inner.pop()
                self._inner[-1] += seconds

        return timed


def instrument(timers: Timers) -> None:
    from vllm.model_executor.layers import utils
    from vllm.model_executor.model_loader.reload import layerwise

    from meshstore.integrations.vllm import layers
    from meshstore.sync._weights import Weights

    for name, owner, function in [
        ("meshstore: reading into vLLM's tensors", Weights, "_read"),
        ("meshstore: lazy tensors", LazyTensor, "of"),
        ("meshstore: lazy tensors", LazyTensor, "__torch_dispatch__"),
        ("vLLM: repacking", utils, "dispatch_cpu_unquantized_gemm"),
        ("vLLM: copying to its live tensors", layerwise, "_copy_and_restore_kernel_tensors"),
        ("vLLM: its loaders and the reload's bookkeeping", layers, "reload"),
    ]:
        timed = timers.around(name, getattr(owner, function))
        if owner is LazyTensor:  # torch wants a classmethod
            timed = classmethod(lambda _, *args, call=timed, **kwargs: call(*args, **kwargs))
        setattr(owner, function, timed)


class Probe:
    """vLLM mixes this class into its worker."""

    def hold_in_memory(self, file: str) -> None:
        self.held = {name: tensor.clone() for name, tensor in load_file(file).items()}

    def reload_from_memory(self, is_negated: bool) -> None:
        flipped = {FLIPPED: -self.held[FLIPPED]} if is_negated else {}
        self.reload_weights(weights_iterator=iter((self.held | flipped).items()))

    def start_timers(self) -> None:
        self.timers = Timers()
        instrument(self.timers)

    def timed_seconds(self) -> dict[str, float]:
        return dict(self.timers.seconds)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def run(flags: argparse.Namespace, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=getattr(torch, flags.dtype))
    model.config.tie_word_embeddings = False  # or vLLM's own reload would leave the head as it was
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    llm = LLM(
        str(folder),
        weight_transfer_config={"backend": "meshstore"},
        worker_extension_cls="vllm_update.Probe",
        dtype=flags.dtype,
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=128,
        kv_cache_memory_bytes=256 << 20,
        use_tqdm_on_load=False,
    )
    llm.init_weight_transfer_engine({"init_info": {}})
    llm.collective_rpc("hold_in_memory", args=(str(folder / "model.safetensors"),))

    def update() -> None:
        llm.start_weight_update()
        llm.update_weights({"update_info": {"key": KEY}})
        llm.finish_weight_update()

    def answer() -> float:
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        [result] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        return result.outputs[0].cumulative_logprob

    ways = {
        "safetensors on tmpfs": (
            lambda: save_file(state, folder / "model.safetensors"),
            lambda: llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)}),
        ),
        "meshstore": (lambda: ts.put_state_dict(state, KEY), update),
        "no transfer": (
            lambda: None,
            lambda: llm.collective_rpc("reload_from_memory", args=(is_negated,)),
        ),
    }
    times, answers, is_negated = defaultdict(list), defaultdict(set), False
    for _ in range(flags.rounds + 2):  # the first two fault the store's memory in
        for name, (write, load) in ways.items():
            state[FLIPPED].neg_()
            is_negated = not is_negated
            times[name].append((seconds_of(write), seconds_of(load)))
            answers[is_negated].add(answer())
    assert [len(each) for each in answers.values()] == [1, 1] and answers[0] != answers[1], answers

    print(f"\n{flags.model}, {flags.dtype}, {sum(t.nbytes for t in state.values()) / 1e6:.0f} MB")
    print(
        f"{'ms, median of ' + str(flags.rounds):24}{'write':>8}{'load':>8}{'both':>8}{'ratio':>8}"
    )
    baseline = statistics.median(map(sum, times["safetensors on tmpfs"][2:]))
    for name, rounds in times.items():
        write, load = (statistics.median(each) for each in zip(*rounds[2:], strict=True))
        both = statistics.median(map(sum, rounds[2:]))
        print(
            f"{name:24}{write * 1e3:8.0f}{load * 1e3:8.0f}{both * 1e3:8.0f}{both / baseline:8.2f}"
        )

    llm.collective_rpc("start_timers")
    total = sum(seconds_of(update) for _ in range(flags.rounds))
    [parts] = llm.collective_rpc("timed_seconds")
    parts["the rest: pinning, and vLLM's three calls"] = total - sum(parts.values())
    print("\nms of meshstore's load, mean")
    for name, seconds in sorted(parts.items()):
        print(f"{name:50}{seconds / flags.rounds * 1e3:6.0f}")

    def read_into_own_tensors() -> None:
        with ts.weights(KEY) as weights:
            for name, tensor in weights:
                state[name].copy_(tensor)

    warm = statistics.median(seconds_of(read_into_own_tensors) for _ in range(flags.rounds))
    print(f"{'(ts.weights into tensors that exist already)':50}{warm * 1e3:6.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    ts.initialize()
    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            run(flags, Path(folder))
    finally:
        ts.shutdown()


if __name__ == "__main__":
    main()
