"""The get path. Start in `values.py`."""
