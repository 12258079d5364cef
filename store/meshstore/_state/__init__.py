"""The state adapter: the one place that knows what a module or an optimizer is.

It turns objects into flat entries for a put, and back for a get. Put, get, publish, follow, save,
restore and export all use it, so they agree on names, ties, wrappers and optimizers.
"""
