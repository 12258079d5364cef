"""Where TorchStore programs import `TensorSlice` from."""

from .._planner.slices import TensorSlice

__all__ = ["TensorSlice"]
