"""`meshstore bench`: times a store against references from the same run.

Machines differ and are noisy, so a row's result is a ratio: its samples alternate with those of a
reference, such as a plain copy of the same bytes. Every row also checks the values that arrive.

`command.py` is the way in, `groups/` has the rows, and `report.py` prints them. The rest is what
the groups share. This package ships in the wheel, and the scripts beside it do not. It uses only a
store's public API, so that `--module` can name another implementation.
"""
