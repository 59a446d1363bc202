"""The conformance checker behind `python -m dlferry`.

`check` and `matrix` run in the user's process and never import a library under test. They send
the names of jobs through a `sandbox` to a `worker`, which does. Descriptors are written and read
with ctypes alone, so that no verdict on another library depends on dlferry's native code.
"""
