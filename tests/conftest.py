"""Fixtures for the whole suite, which runs on the device that ``--device`` names."""

import zlib

import numpy as np
import pytest

import nbgrad
from nbgrad.backends.cuda import memory as cuda_memory

pytest.register_assert_rewrite("helpers", "processes")

CHOSEN = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="where the tests put tensors: cpu (default), cuda or mock"
    )
    parser.addoption(
        "--exact-blocks",
        action="store_true",
        help="do not round GPU allocations up, so that a memory checker sees every overrun",
    )
    parser.addoption("--slow", action="store_true", help="also run the tests at full scale")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("runs with --slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes or gigabytes, so runs only with --slow")
    config.addinivalue_line("markers", "host: is about the CPU, so runs there whatever --device is")
    config.addinivalue_line("markers", "alone: needs the GPU to itself, so is skipped under -n")
    if config.getoption("exact_blocks"):
        cuda_memory.block_size = lambda nbytes: max(4, nbytes + -nbytes % 4)  # atomics take words
    nbgrad.testing.register_mock_device("mock", count=2)
    name = config.getoption("device")
    try:
        config.stash[CHOSEN] = str(nbgrad.empty(0, device=name).device)
    except Exception as error:
        raise pytest.UsageError(f"--device {name} cannot be used: {error}") from error


def pytest_report_header(config):
    return f"device: {config.stash[CHOSEN]}"


@pytest.fixture
def device(request):
    """This test's default device, spelled as its tensors spell it."""
    return "cpu" if request.node.get_closest_marker("host") else request.config.stash[CHOSEN]


@pytest.fixture
def accel(pytestconfig):
    """An accelerator, for crossing to and from the CPU: ``--device`` if it is one, or a mock."""
    chosen = pytestconfig.stash[CHOSEN]
    return "mock:0" if chosen == "cpu" else chosen


@pytest.fixture
def last_accel(accel):
    """`accel2` if there is one, else `accel`: a second index shows up code that drops the index."""
    first = nbgrad.device(accel)
    try:
        return str(nbgrad.empty(0, device=f"{first.type}:{0 if first.index else 1}").device)
    except RuntimeError:
        return accel


@pytest.fixture
def accel2(accel, last_accel):
    """Another device of the type of `accel`. The test is skipped where there is only one."""
    if last_accel == accel:
        pytest.skip(f"needs another device like {accel}")
    return last_accel


@pytest.fixture
def gpu(accel, request):
    """``--device``, for a test that is about CUDA. It may be the simulator."""
    if not accel.startswith("cuda"):
        pytest.skip("runs with --device cuda")
    if request.node.get_closest_marker("alone") and hasattr(request.config, "workerinput"):
        pytest.skip("needs the GPU to itself")
    return accel


@pytest.fixture
def real_gpu(gpu):
    if "simulator" in nbgrad.cuda.get_device_name(gpu):
        pytest.skip("needs a real GPU")
    return gpu


def named_device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture
def home(request):
    """Parametrize this indirectly, with "cpu" or the name of one of the fixtures above."""
    return named_device(request)


@pytest.fixture
def away(request):
    """Like `home`, for a test that takes a pair."""
    return named_device(request)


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
def isolated_settings(device):
    threads = nbgrad.get_num_threads()
    nbgrad.manual_seed(0)
    nbgrad.set_default_device(device)
    yield
    nbgrad.set_num_threads(threads)
    nbgrad.set_default_dtype(nbgrad.float32)
    nbgrad.set_default_device(None)
    assert nbgrad.is_grad_enabled()


@pytest.fixture
def traces(monkeypatch):
    """A list that gains the tracer of each call that is traced."""
    from nbgrad.jit.tracer import Tracer

    seen, run = [], Tracer.run
    monkeypatch.setattr(Tracer, "run", lambda self, *args: seen.append(self) or run(self, *args))
    return seen
