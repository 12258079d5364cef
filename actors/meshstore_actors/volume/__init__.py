"""A volume holds the shards of its writers in a pooled shared-memory arena.

NumPy is imported on first use, as it would double a volume's start-up.
"""
