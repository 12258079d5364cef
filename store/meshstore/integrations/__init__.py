"""One module for each framework. Each imports its framework, so none is imported here.

A new one is a thin layer over one of these:

| The framework                         | Build on           | As does        |
|---------------------------------------|--------------------|----------------|
| Names and deletes its own checkpoints | `PathCheckpointer` | `lightning/`   |
| Only saves and resumes                | `Checkpointer`     |                |
| Trains, and feeds an engine           | `Publisher`        | `trl.py`       |
| Serves, with a loader of its own      | `ts.weights`       | `vllm/`        |

`PathCheckpointer` is in `_jobs/checkpoints/by_path.py`. `_overrides.py` checks, at construction,
that the framework still has the methods that an integration replaces.
"""
