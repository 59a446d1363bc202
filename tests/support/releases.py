"""Loads tests/extensions/probe as built from the last release, or from the working tree."""

import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

NAME = "dlferry_probe"


def load(build):
    """Both builds have one name, so each is loaded from its file and kept out of sys.modules."""
    folders = {"released": [os.environ["RELEASED_BUILD"]], "current": sys.path}[build]
    files = (Path(folder, NAME, NAME + end) for folder in folders for end in EXTENSION_SUFFIXES)
    spec = importlib.util.spec_from_file_location(NAME, next(filter(Path.exists, files)))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
