"""The benchmark: `python -m meshstore._bench`. It uses a store's public API only."""
