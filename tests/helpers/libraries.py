"""Imports of libraries that are built on JAX, which a new release of JAX can break.

With the versions in `constraints.txt`, a library that cannot be imported is an error. Where
`SKIP_BROKEN_LIBRARIES=1` is set, as it is for the newest JAX, it skips the tests that need it.
"""

import importlib
import os
import re

import jax
import pytest

BUILT_ON_JAX = {"diffrax", "equinox", "flax", "lineax", "optax", "optimistix"}


def require(name):
    """The module `name`. Call this inside a test, so that a failure affects no other test."""
    __tracebackhide__ = True
    try:
        return importlib.import_module(name)
    except Exception as error:
        # `pytest.importorskip` would not do: a library that uses a name which JAX has removed
        # raises AttributeError or TypeError as often as ImportError.
        if os.environ.get("SKIP_BROKEN_LIBRARIES") != "1":
            raise
        pytest.skip(f"`{name}` cannot be imported with JAX {jax.__version__}: {error!r}")


def require_imports_of(source):
    """Requires each library built on JAX that an example, a page or a notebook imports."""
    __tracebackhide__ = True
    for line in source.splitlines():
        statement = re.match(r"\s*(?:import|from) ((\w+)[\w.]*)(?: import ([\w, ]+))?", line)
        if statement is None or statement[2] not in BUILT_ON_JAX:
            continue
        name, _, imported = statement.groups("")
        module = require(name)
        # In `from flax import nnx`, the name is a submodule that `flax` alone does not load.
        for item in filter(str.strip, imported.split(",")):
            attribute = item.split()[0]
            if not hasattr(module, attribute):
                require(f"{name}.{attribute}")
