"""One reader for each kind of checkpoint. All check their input as if it were hostile."""
