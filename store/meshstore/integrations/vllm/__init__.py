"""The vLLM plug-in, which vLLM finds through the entry point `vllm.general_plugins`.

Inside vLLM, `hooks.py` has the classes that it calls, `engine.py` keeps an engine's ranks in step,
`rehearsal.py` tries a version out, and `layers.py` loads it. Outside, `server.py` drives an update
over HTTP. That one and this file work where vLLM is absent.
"""

NAME = "meshstore"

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
