"""The get path: from a stored version to the caller's tensors.

Start in `get.py`, which lists the steps of a get in order. `put/__init__.py` defines the terms
*part*, *extent*, *lease*, *layout*, *region* and *schema*.

- `get.py`: the entry point, `get_values`. It runs the steps, and `repeats.py` skips some.
- `reads.py`: checks each destination tensor against the stored one, and collects the reads.
  `aliases.py` checks those that share memory.
- `source.py`: what the bytes come from. `snapshot.py` is the source for a store, and `mapped.py`
  its form for the many small reads of `ts.weights`. `checkpoint_files/reading.py` is that for
  files.
- `names.py`: looks up names and applies `mapping=`. `mismatch.py` reports those that differ.
- `views.py`: `ts.view`, whose tensors lie in a volume's memory and are not copied.

Nothing here knows a module or an optimizer. `_state` presents those as a `Container` of tensors.
"""
