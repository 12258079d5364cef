"""What puts, gets and checkpoints all need to know about the values that users pass.

- `tree.py`: flattens nested containers into entries, and rebuilds them.
- `dtypes.py`: which casts and reductions torch can do.
- `plain.py`: takes ordinary training state apart, so that it needs no pickle.
- `objects.py`: the values that are not tensors, as a store keeps them.
- `naming.py`: makes errors name the caller's key, and warnings the caller's line.
"""
