"""Weight sync: a trainer's `Publisher`, and a generator's `Follower`."""
