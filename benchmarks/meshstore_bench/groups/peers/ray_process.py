"""Ray's object store, in a process of its own. Answers each command with its seconds.

NumPy arrays take Ray's zero-copy path, and its store is large enough never to spill.
"""

import os
import sys
from importlib import import_module
from typing import Any

import torch

from ...timing import Stopwatch
from ...values import check, distinct_values


def serve(large_bytes: int) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    ray = import_module("ray")
    sources = {"large": distinct_values(large_bytes), "small": distinct_values(4096)}
    destination = torch.zeros_like(sources["large"])
    stored: dict[str, Any] = {}
    for verb, size in map(str.split, sys.stdin):
        source = sources[size]
        if verb == "start":
            stored.clear()
            ray.shutdown()
            ray.init(
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                num_cpus=0,
                object_store_memory=max(4 * large_bytes, 100 << 20),
                logging_level="ERROR",
            )
        if verb == "put":
            source.add_(1)
        if verb == "fill":
            destination.zero_()
        with Stopwatch() as watch:
            if verb == "put":
                stored[size] = ray.put(source.numpy())  # which also frees the last one
            elif verb != "start":
                arrived = torch.from_numpy(ray.get(stored[size]))
                arrived = destination.copy_(arrived) if verb == "fill" else arrived
        if verb in ("view", "fill"):
            check(arrived, source, "Ray's object")
            del arrived
        print(watch.seconds, file=replies)
    ray.shutdown()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
