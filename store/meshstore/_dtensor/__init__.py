"""Torch's tensors, meshes and modes as plain data.

This is the only code that uses private torch APIs. `private.py` finds them, or does without.
"""
