"""Compiles the copy kernel. Everything else about the build is in pyproject.toml."""

from setuptools import Extension, setup

kernel = Extension(
    "meshstore_core.copying._kernel",
    ["store/meshstore_core/copying/_kernel.c"],
    extra_compile_args=["-std=c11", "-O2"],
    py_limited_api=True,  # one build serves every Python from 3.11 on
    optional=True,  # with no compiler, NumPy runs the same plans
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
