"""The public async functions. Each checks its arguments, and hands the work to the layers below.

Those are `_state` and `_tensors`. `_jobs` lies above, and calls these functions as a user would.
"""
