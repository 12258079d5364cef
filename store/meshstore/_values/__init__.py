"""Users' values as schemas and shards on the way in, and as reads on the way out."""
