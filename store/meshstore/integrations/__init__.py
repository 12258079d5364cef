"""One module for each framework: a thin layer over a `Checkpointer`, a `Publisher` or a follower.

Each imports its framework, so none is imported here.
"""
