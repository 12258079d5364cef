"""Runs in every process that a test starts, as this folder is on its PYTHONPATH.

The cycle collector slows the import of torch, and the suite starts dozens of such processes.
"""

import gc

gc.set_threshold(200_000)
