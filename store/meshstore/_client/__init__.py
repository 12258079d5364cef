"""One put path and one get path. All but the entry points run on the bridge's event loop."""
