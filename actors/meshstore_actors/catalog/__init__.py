"""What the store holds, as plain classes with no I/O."""
