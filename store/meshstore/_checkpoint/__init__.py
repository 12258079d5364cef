"""Checkpoints. docs/checkpoint-format.md has the format."""
