"""Copy plans, and the code that runs them. Start with `plan.py`.

    plan.py           The format: two tables that say which bytes go where.
    arrays.py         Builds and takes apart large tables with NumPy.
    engine.py         Runs a copy, on the calling thread or on a worker.
    methods.py        The kernel's ways to move bytes, and how a host finds its fastest.
    _kernel.c         The loop that moves the bytes. `_kernel.pyi` describes its functions.
    numpy_runner.py   A slower stand-in for the kernel, for installs that had no C compiler.

Nothing here needs more than the standard library and NumPy, and NumPy only to make large plans or
to run them where the kernel was not compiled.
"""
