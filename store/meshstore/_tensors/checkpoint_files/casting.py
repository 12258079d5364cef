"""The rules of `dtype=`: which tensors a cast changes. `rewriting` does the cast itself."""

import re
from collections.abc import Iterable, Mapping

from meshstore_core.errors import InvalidTypeError, InvalidValueError

from .model import SavedTensor

FLOATS = ("bfloat16", "float16", "float32", "float64")
# A layer counts as quantized if it has a tensor whose dtype starts with one of these.
_QUANTIZED_DTYPES = ("int8", "uint8", "int32", "float8", "float4")
_HALVES = ("bfloat16", "float16")
# The biases that balance a mixture of experts, as transformers, torchtitan and Megatron name them.
# They differ by less than 16 bits can tell, and those differences choose the experts.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def check_dtype(dtype: object) -> str | None:
    """Validate a `dtype=` argument, and return its name, such as "bfloat16", or None."""
    if dtype is None:
        return None
    if not isinstance(dtype, str) and type(dtype).__module__ != "torch":
        raise InvalidTypeError(f"dtype must be a torch.dtype or its name, got {dtype!r:.80}")
    name = str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        raise InvalidValueError(
            f"dtype must be one of {', '.join(FLOATS)}, got {dtype!r:.80}. A checkpoint cannot "
            "be quantized by a cast; for that, quantize the tensors before you save them."
        )
    return name


def kept_in_float32(
    tensors: Mapping[str, tuple[str, int]], dtype: str, patterns: Iterable[str], is_one_model: bool
) -> set[str]:
    """Return the names that a cast to 16 bits must leave alone.

    Args:
        tensors: The dtype and the number of elements of each tensor, by name.
        dtype: The dtype of the cast.
        patterns: What transformers keeps in float32, as it writes that: parts of names, with `*`.
        is_one_model: The tensors are one model's. If most of it has 16 bits already, then whatever
            is still in float32 is so on purpose.
    """
    if dtype not in _HALVES:
        return set()
    kept = set(filter(float32_pattern(patterns).search, tensors))
    if is_one_model and main_dtype(tensors) in _HALVES:
        kept |= {name for name, (own, _) in tensors.items() if own == "float32"}
    return kept


def float32_pattern(patterns: Iterable[str]) -> re.Pattern[str]:
    """Compile transformers' patterns, together with the known names of router biases."""
    return re.compile("|".join([*_ROUTER_BIASES, *patterns]).replace("*", ".*"))


def main_dtype(tensors: Mapping[str, tuple[str, int]]) -> str | None:
    """Return the one of `FLOATS` that most elements have, apart from quantization scales."""
    counts: dict[str, int] = {}
    for name, (dtype, count) in tensors.items():
        if dtype in FLOATS and "scale" not in name.rpartition(".")[2]:
            counts[dtype] = counts.get(dtype, 0) + count
    return max(counts, key=counts.__getitem__, default=None)


def castable(tensors: list[tuple[str, SavedTensor]]) -> set[SavedTensor]:
    """Return the floating-point tensors that a cast may change, given each with its name.

    Those exclude scalars, such as a step count, which bfloat16 would round, and the scales of
    quantized weights. Beside "fc.weight" those are names like "fc.weight_scale", and all like
    "fc.weight.absmax".
    """
    quantized = {name for name, tensor in tensors if tensor.dtype.startswith(_QUANTIZED_DTYPES)}
    quantized_layers = {name.rpartition(".")[0] for name in quantized}
    chosen = set()
    for name, tensor in tensors:
        layer, _, leaf = name.rpartition(".")
        is_scale = layer in quantized or ("scale" in leaf and layer in quantized_layers)
        if tensor.dtype in FLOATS and tensor.shape and not is_scale:
            chosen.add(tensor)
    return chosen
