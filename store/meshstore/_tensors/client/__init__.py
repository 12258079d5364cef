"""This process's connections to its stores, and the event loop that they run on.

- `bridge.py`: the client's own event loop, and how to run work on it from any thread.
- `stores.py`: finds a store by its name, and keeps one `Connection` for each.
- `connection.py`: the session with a store's controller, which reconnects when a link breaks.
- `shortcut.py`: a second socket to the controller, for small values from the calling thread.
- `volumes.py`: the connections to a store's volumes. It picks where a put goes, and whether a read
  goes through this host's cache.
- `joined.py`: follows another job's store through its restarts.
- `following.py`: waits for new versions, and pins them.
- `queries.py`: the calls that move no tensor, such as `exists`, `keys` and `delete`.
- `forks.py`: separates a forked child's sockets from its parent's.
"""
