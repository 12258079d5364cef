"""Torch's tensors, meshes and modes as plain data. The only code that uses private torch APIs."""
