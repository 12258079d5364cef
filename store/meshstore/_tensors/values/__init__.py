"""What puts, gets and checkpoints all need to know about the values that users pass.

- `tree.py`: flattens nested containers into entries, and rebuilds them.
- `shares.py`: a rank's local data of a tensor, and its memory as a copy plan needs it.
- `dtypes.py`: which casts and reductions torch can do.
- `objects.py`: pickles the values that are not tensors.
- `naming.py`: makes errors name the caller's key, and warnings the caller's line.
"""
