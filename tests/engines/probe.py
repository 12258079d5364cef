"""Methods that vLLM mixes into the workers of the checks' servers."""

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


class Probe:
    def save_weights(self, folder):
        """A matrix is packed for the CPU's kernels, so it is read by multiplying it by one."""
        weights = {}
        for name, layer in self.get_model().named_modules():
            if isinstance(layer, LinearBase | ParallelLMHead):
                size = layer.input_size if isinstance(layer, LinearBase) else layer.embedding_dim
                weights[f"{name}.weight"] = layer.quant_method.apply(layer, torch.eye(size)).T
            elif hasattr(layer, "weight"):
                weights[f"{name}.weight"] = layer.weight.data
        torch.save(weights, f"{folder}/engine-{self.parallel_config.data_parallel_index}.pt")

    def refuse_update(self, engine, passes):
        """Have one data-parallel engine refuse once, after it has passed so many checks."""
        model, answers = self.get_model(), [None] * int(passes)

        def validate_weight_reload():
            if not answers:
                del model.validate_weight_reload
                raise RuntimeError("this engine refuses")
            answers.pop()

        if self.parallel_config.data_parallel_index == int(engine):
            model.validate_weight_reload = validate_weight_reload
