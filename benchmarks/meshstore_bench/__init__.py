"""The benchmark: `meshstore bench`. It uses a store's public API only."""
