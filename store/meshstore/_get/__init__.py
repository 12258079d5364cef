"""The get path. Start in `get.py`."""
