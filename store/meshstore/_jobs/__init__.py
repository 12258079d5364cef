"""The layer that knows ranks, steps and time: the calls that all ranks of a job make together.

- `weight_sync/`: the trainer's and the generator's halves of weight sync.
- `checkpoints/`: saving and restoring a training run.
- `ranks.py`: how the ranks agree. No other module uses the process group.

They see objects only through `_state`, and move bytes only through the put and the get.
"""
