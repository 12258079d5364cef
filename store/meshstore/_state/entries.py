"""Turns a state, with the objects in it, into the flat entries that a put stores."""

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Kind, label

from .._values.objects import dumps
from .._values.tree import Flat, Node, flatten, flatten_state, is_stateful, module_state


def entries_of(key: str, state: object) -> Flat:
    """Flatten a state dict. An object that cannot be pickled is stored as its state dict."""
    nodes = []
    for node in flatten(key, state, is_state_dict=True):
        if node.kind is not Kind.OBJECT or not is_stateful(node.value):
            nodes.append(node)
            continue
        try:
            dumps(node.value, label(key, node.path))
            nodes.append(node)
        except InvalidTypeError:
            is_module = isinstance(node.value, torch.nn.Module)
            own = module_state(node.value) if is_module else node.value.state_dict()
            nodes += (Node(node.path + path, *rest) for path, *rest in flatten_state(key, own))
    return Flat(nodes)
