"""The meshstore service. It runs in processes of its own and never imports torch."""
