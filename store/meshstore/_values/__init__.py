"""Users' values as schemas and blocks on the way in, and as reads on the way out."""
