"""A volume holds the shards of its writers in a pooled shared-memory arena."""
