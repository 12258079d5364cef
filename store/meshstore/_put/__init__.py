"""The put path. Start in `put.py`."""
