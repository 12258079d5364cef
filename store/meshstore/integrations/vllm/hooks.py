"""The two classes that vLLM calls: `StoreLoader` at a cold start, and `StoreTransfer` later."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from meshstore import sync as ts
from meshstore_core.errors import InvalidValueError

from .engine import CHECK, STORE, Engine, Wanted, connect, same_on_all_ranks


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """The `init_info` of `init_weight_transfer_engine`.

    Attributes:
        address: The path of the store's address file. See `engine.connect` for the default.
        check: An `update_info`. The call then raises if that update would be refused.
    """

    address: str | None = None
    check: dict[str, Any] | None = None


@dataclass
class UpdateInfo(Wanted, WeightTransferUpdateInfo):  # type: ignore[misc]
    """The `update_info` of `update_weights`."""


class StoreLoader(BaseModelLoader):  # type: ignore[misc]
    """The loader for `load_format="meshstore"`.

    Its `model_loader_extra_config` takes `address`, `key`, `version` and `entry`. There,
    `enable_weights_track=False` turns off the rehearsal, for later updates too.
    """

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = dict(load_config.model_loader_extra_config)
        self._address = options.pop("address", None)
        options.pop(CHECK, None)
        if "key" not in options or options.keys() - {"key", "version", "entry"}:
            raise InvalidValueError(
                'load_format="meshstore" needs a "key" in model_loader_extra_config, which may '
                f'also have "address", "version", "entry" and "{CHECK}"; got {sorted(options)}'
            )
        self._wanted = Wanted(**options)

    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch ahead of time."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        connect(self._address)
        Engine.of_caller().load(model, model_config, self._wanted)


class StoreTransfer(WeightTransferEngine):  # type: ignore[misc]
    """The weight-transfer backend "meshstore".

    One `update_weights` does all the work. vLLM's layerwise reload takes the parameters off the
    model, so beginning it in `start_weight_update` would leave a refused update with no model.
    """

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._engine = Engine.of_caller()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        with self._engine.answering(self.model):
            connect(init_info.address)
            if init_info.check is not None:
                self._engine.end_update()  # one whose driver died, or that another engine refused
                wanted = self.parse_update_info(init_info.check)
                self._engine.check(self.model, self.model_config, wanted)

    def start_weight_update(self) -> None:
        """There is nothing to prepare."""

    def finish_weight_update(self) -> None:
        """There is nothing left to do."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        with self._engine.answering(self.model):
            wanted = same_on_all_ranks(lambda: self.parse_update_info(update_info))
            connect()
            self._engine.update(self.model, self.model_config, wanted)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.update_weights(asdict(update_info))

    def shutdown(self) -> None:
        ts.shutdown(STORE)
