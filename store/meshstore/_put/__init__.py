"""The put path. Start in `values.py`."""
