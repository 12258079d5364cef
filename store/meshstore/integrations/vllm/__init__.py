"""The vLLM plug-in, which vLLM finds through the entry point `vllm.general_plugins`.

`hooks.py` has the classes that vLLM calls, and `layers.py` runs a model's own loader for them. This
file imports vLLM only inside `register`, so `meshstore follow` can import it where vLLM is absent.
"""

NAME = "meshstore"

# `meshstore follow` looks for these words in an error, to tell whether it may resume the server.
UNCHANGED = "No weight was changed."

_is_registered = False


def register() -> None:
    """Add the load format and the weight-transfer backend. vLLM calls it in each process."""
    global _is_registered
    if not _is_registered:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from .hooks import StoreLoader, StoreTransfer

        register_model_loader(NAME)(StoreLoader)
        WeightTransferEngineFactory.register_engine(NAME, StoreTransfer)
        _is_registered = True
