"""Runs in every process that a test starts, as this folder is on its PYTHONPATH.

The cycle collector takes a third of the time to import torch and to exit, and the suite starts
dozens of such processes.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
