"""The layer that knows ranks, steps and time: the calls that all ranks of a job make together.

- `weight_sync/`: the trainer's and the generator's halves of weight sync.
- `checkpoints/`: saving and restoring a training run.
- `ranks.py`: how the ranks agree. No other module uses the process group, but for its helpers:
  `gathering.py`, which is the collective, and `waiting.py`, for ranks that may be hours apart.
- `replicas.py`: which entries the ranks hold alike.

They see objects only through `_state`, and move bytes only through the put and the get.
"""
