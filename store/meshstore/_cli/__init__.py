"""The `meshstore` command. `app.py` lists its subcommands.

A subcommand's docstring is its `--help` text, whose first sentence must fit on one line of
`meshstore --help`. Importing torch takes seconds, so only the subcommands that handle tensors
import it, and they do so inside their functions.
"""
