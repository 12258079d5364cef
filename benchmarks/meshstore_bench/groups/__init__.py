"""One module for each group of rows. Each has a `measure(setup)` that `registry` lists."""
