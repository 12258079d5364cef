"""The controller wraps the catalog. No tensor bytes pass through it."""
