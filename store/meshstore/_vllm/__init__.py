"""The vLLM plug-in, which vLLM finds through the entry point `vllm.general_plugins`.

Nothing else of meshstore imports this package, so it costs nothing where vLLM is absent.
"""

NAME = "meshstore"

# `meshstore follow` looks for these words in an error, to tell whether the server may go on.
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
