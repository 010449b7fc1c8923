"""Fixtures for the whole suite."""

import zlib

import numpy as np
import pytest

import nbgrad

pytest.register_assert_rewrite("helpers", "processes")


@pytest.fixture(params=["cpu"])
def device(request):
    return request.param


@pytest.fixture
def torch():
    """PyTorch as the reference. The test is skipped where it is not installed."""
    module = pytest.importorskip("torch")
    module.set_num_threads(1)  # its idle threads spin, which slows the other test processes
    return module


@pytest.fixture
def rng(request):
    """Random numbers that depend on the test's name alone, so that any failure repeats."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def isolated_settings():
    threads = nbgrad.get_num_threads()
    nbgrad.manual_seed(0)
    yield
    nbgrad.set_num_threads(threads)
    nbgrad.set_default_dtype(nbgrad.float32)
    nbgrad.set_default_device(None)
    assert nbgrad.is_grad_enabled()
