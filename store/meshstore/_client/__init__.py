"""A process's connections to its stores, and the event loop that they live on."""
