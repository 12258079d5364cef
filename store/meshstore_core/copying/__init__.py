"""The one way that tensor bytes are copied. Start in `plan.py`.

Nothing here needs more than the standard library and NumPy, and NumPy only to make large plans or
to run them where the kernel was not compiled.
"""
