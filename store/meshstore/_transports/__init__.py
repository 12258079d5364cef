"""Run copy plans between tensors and a volume. Nothing here knows of keys or meshes."""
