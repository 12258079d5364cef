"""Compiles the copy kernel. Everything else about the build is in pyproject.toml."""

import os

from setuptools import Extension, setup

kernel = Extension(
    "meshstore_core.copying._kernel",
    ["store/meshstore_core/copying/_kernel.c"],
    extra_compile_args=["-std=c11", "-O2"],
    py_limited_api=True,  # one build serves every Python from 3.11 on
    # With no compiler, NumPy runs the same plans. A wheel that is published must have the kernel.
    optional=not os.environ.get("MESHSTORE_REQUIRE_KERNEL"),
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
