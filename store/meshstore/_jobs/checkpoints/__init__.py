"""`Checkpointer`, the calls that a training loop makes. Start reading at `checkpointer.py`."""
