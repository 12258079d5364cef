"""The get path: from a stored version to the caller's tensors.

Start in `get.py`, which lists the steps of a get in order. `put/__init__.py` defines the terms
*part*, *extent*, *lease*, *layout*, *region* and *schema*.

- `get.py`: the entry point, `get_values`. It runs the steps, or skips some for a repeated get.
- `reads.py`: checks each destination tensor against the stored one and against those that share
  its memory, and collects the reads.
- `source.py`: what the bytes come from. `snapshot.py` is the source for a store, and
  `checkpoint_files/reading.py` that for files.
- `names.py`: looks up names and applies `mapping=`. `mismatch.py` reports those that differ.
- `mapped.py`: `ts.view` and `ts.weights`, which use the memory of this host's volumes in place.

Nothing here knows a module or an optimizer. `_state` presents those as a `Container` of tensors.
"""
