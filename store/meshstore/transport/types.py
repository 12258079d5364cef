"""Where TorchStore programs import `TensorSlice` from."""

from meshstore_core.planner.slices import TensorSlice

__all__ = ["TensorSlice"]
