"""`TensorSlice`, in the module from which TorchStore's programs import it."""

from meshstore_core.planner.slices import TensorSlice

__all__ = ["TensorSlice"]
