"""Bounds on what a store takes, set well above real use. The manual lists them."""

MAX_KEY_BYTES = 4096
MAX_KEYS = 10_000_000
MAX_ENTRIES = 1_000_000
MAX_NESTING = 64
MAX_TENSOR_DIMS = 32
MAX_RUNS = 65_536
MAX_VERSION = 2**62
MAX_PENDING_VERSIONS = 16
