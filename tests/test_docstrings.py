"""The examples in docstrings give the output that they show."""

import doctest
import importlib
import pkgutil

import pytest

import nbgrad


def modules_with_examples():
    """Found by their source, since some modules are only imported to compile a kernel."""
    for module in pkgutil.walk_packages(nbgrad.__path__, "nbgrad."):
        spec = module.module_finder.find_spec(module.name)
        lines = spec.loader.get_source(module.name).splitlines()
        if any(">>> " in line and "+SKIP" not in line for line in lines):
            yield module.name


@pytest.mark.parametrize("name", list(modules_with_examples()))
@pytest.mark.host
def test_examples(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"nbgrad": nbgrad})
    assert results.attempted and not results.failed
