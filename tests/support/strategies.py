"""A user's own strategy. The processes that name its volumes import this module, so it is light."""

from monarch.actor import context

import meshstore as ts


class Mirrored(ts.TorchStoreStrategy):
    """Even ranks put to volume 1, and odd ones to volume 0."""

    @classmethod
    def get_volume_id(cls):
        return f"volume-{context().actor_instance.rank.rank}"

    @classmethod
    def get_client_id(cls):
        return f"volume-{1 - context().actor_instance.rank.rank % 2}"
