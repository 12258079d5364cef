"""The get path: from a stored version to the caller's tensors.

Start in `get.py`, which lists the steps of a get in order. `_put/__init__.py` defines the terms
*part*, *extent*, *lease*, *layout*, *region* and *schema*.

Every get uses these files:

- `get.py`: the entry point, `get_values`. It runs the steps, and remembers gets that repeat.
- `snapshot.py`: looks a version up at the controller, plans the copies, and has
  `_client/volumes.py` run them against the volumes.
- `reads.py`: checks each destination tensor against the stored one, and collects the reads.

A get into a state dict or another container adds these:

- `matching.py`: pairs the destination's entries with the stored ones, and applies `strict`.
- `names.py`: looks up names, applies `mapping=`, and writes the report of a mismatch.
- `stateful.py`: optimizers and other objects with `load_state_dict` as destinations.
- `modules.py`: an `nn.Module` as a destination, with its load hooks.

Two other ways to read build on `snapshot.py`:

- `views.py`: `ts.view`, whose tensors lie in a volume's memory and are not copied.
- `mapped.py`: the many small reads of `ts.weights`, made on the caller's own thread.
"""
