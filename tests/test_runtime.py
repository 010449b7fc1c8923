"""Processes, threads and the kernel cache. Each scenario runs in an interpreter of its own."""

import json
import operator
import os
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_all_start_methods, get_context
from pathlib import Path

import pytest
from processes import TIMEOUT, finish, run, start

import nbgrad
from nbgrad.kernels import cache
from nbgrad.kernels.cpu import jit, target

pytestmark = pytest.mark.host
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def compute():
    import sys

    x = nbgrad.ones(500, 500)
    assert (x @ (x * 3)).sum(dtype=nbgrad.float64).item() == 3 * 500**3
    print("compiled" if "numba" in sys.modules else "cached")


@pytest.fixture(scope="module", params=[3, pytest.param(8, marks=pytest.mark.slow)])
def filled_cache(request, tmp_path_factory):
    """A cache that several processes filled at once."""
    folder = tmp_path_factory.mktemp("kernels")
    processes = [start(compute, NBGRAD_CACHE_DIR=folder) for _ in range(request.param)]
    assert "compiled" in [finish(process) for process in processes]
    return folder


def test_a_warm_start_does_not_import_numba(filled_cache):
    assert run(compute, NBGRAD_CACHE_DIR=filled_cache) == "cached"
    assert not list(filled_cache.glob("*.tmp"))


def test_a_damaged_cache_is_repaired(filled_cache, tmp_path):
    folder = shutil.copytree(filled_cache, tmp_path / "kernels")
    files = sorted(folder.iterdir())
    other = files[-1].read_bytes()
    damages = [
        lambda content: other,
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    ]
    assert len(files) > len(damages)
    for file, damage in zip(files, damages):
        file.write_bytes(damage(file.read_bytes()))
    assert run(compute, NBGRAD_CACHE_DIR=folder) == "compiled"
    assert run(compute, NBGRAD_CACHE_DIR=folder) == "cached"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    file = tmp_path / "file"  # stops root too, which permissions would not
    file.touch()
    assert run(compute, NBGRAD_CACHE_DIR=file / "kernels") == "compiled"


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_leaves_no_part_of_a_kernel(tmp_path, monkeypatch):
    import resource

    x, scaled = nbgrad.ones(3), nbgrad.vectorize(lambda x: x * 8191.5)
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = scaled(x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.tolist() == [8191.5] * 3 and not list(tmp_path.iterdir())


def test_the_key_covers_all_that_the_generators_import():
    package = Path(nbgrad.__file__).parent
    assert set(package.glob("kernels/**/*.py")) <= set(cache.SOURCES)
    for source in cache.SOURCES:
        for module in re.findall(r"^\s*(?:from|import) nbgrad\.(\S+)", source.read_text(), re.M):
            path = package.joinpath(*module.split("."))
            found = list(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
            assert set(found) <= set(cache.SOURCES), (source, module)


def test_another_version_or_processor_has_other_keys(tmp_path, monkeypatch):
    source = tmp_path / "generator.py"
    source.write_text("old")
    monkeypatch.setattr(cache, "SOURCES", [source])
    changes = [
        lambda: None,
        lambda: source.write_text("new"),
        lambda: monkeypatch.setattr(target, "DESCRIPTION", "another processor"),
        lambda: monkeypatch.setattr(sys, "version", "another Python"),
        lambda: monkeypatch.setattr(jit.llvmlite, "__version__", "another LLVM"),
        lambda: monkeypatch.setenv("NUMBA_OPT", "1"),
    ]
    assert len({(change(), jit._toolchain.__wrapped__()) for change in changes}) == len(changes)


def test_a_process_that_outlives_an_upgrade_stores_nothing(tmp_path, monkeypatch):
    source = tmp_path / "generator.py"
    source.touch()
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "SOURCES", [source])
    monkeypatch.setattr(cache, "_STAMPS_AT_IMPORT", cache._stamps())
    cache.store("before", b"code")
    os.utime(source, (0, 0))
    cache.store("after", b"code")
    assert (cache.load("before"), cache.load("after")) == (b"code", None)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends a signal to a thread")
def test_ctrl_c_again_and_again_while_numba_and_scipy_are_imported(tmp_path):
    def scenario():
        import signal
        import threading

        def work():
            z = nbgrad.ones(64, 64, dtype=nbgrad.complex64)
            return nbgrad.fft.fft(z @ z)[0, 0].item()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        presses = 0
        while True:
            press = (threading.get_ident(), signal.SIGINT)
            timer = threading.Timer(0.05, signal.pthread_kill, press)
            try:
                timer.start()
                result = work()
                timer.cancel(), timer.join()
                break
            except KeyboardInterrupt:
                presses += 1
                timer.join()
        print(result, presses > 3)

    assert run(scenario, NBGRAD_CACHE_DIR=tmp_path) == "(4096+0j) True"


def test_a_disabled_compiler_is_named():
    def scenario():
        try:
            nbgrad.ones(2) * 2
        except RuntimeError as error:
            print(error)

    assert "unset NUMBA_DISABLE_JIT" in run(scenario, NUMBA_DISABLE_JIT=1)


def test_importing_loads_no_heavy_dependency():
    def scenario():
        import sys

        print(sorted({"numba", "scipy", "threadpoolctl", "torch"} & sys.modules.keys()))

    assert run(scenario) == "[]"


def test_omp_num_threads_is_obeyed():
    def scenario():
        print(nbgrad.get_num_threads())

    assert run(scenario, OMP_NUM_THREADS=3) == "3"


@needs_fork
def test_a_child_forked_while_another_thread_computes_can_compute():
    def scenario():
        import os
        import signal
        import threading

        def work():
            z = nbgrad.ones(200, 200, dtype=nbgrad.complex64)
            assert (nbgrad.rand(2**20) * 0 + 3).sum().item() == 3 * 2**20
            assert (z @ z)[-1, -1].item() == 200

        def keep_working():
            while not done.is_set():
                work()

        nbgrad.set_num_threads(3)
        work()
        done, statuses = threading.Event(), set()
        thread = threading.Thread(target=keep_working)
        thread.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                work()
                os._exit(0)
            statuses.add(os.waitpid(child, 0)[1])
        done.set()
        thread.join()
        work()
        print(statuses)

    assert run(scenario) == "{0}"


@needs_fork
def test_a_child_forked_while_other_threads_import_or_add_to_a_grad():
    def scenario():
        import os
        import signal
        import threading

        def accumulate():
            (leaf * 2).sum().backward()

        def import_scipy():
            z = nbgrad.ones(64, 64, dtype=nbgrad.complex64)
            assert (z @ z)[0, 0].item() == nbgrad.fft.fft(z[0])[0].item() == 64

        def keep_working(work):
            while not done.is_set():
                work()

        leaf, done, statuses = nbgrad.ones(2**20, requires_grad=True), threading.Event(), set()
        accumulate(), accumulate()
        threads = [
            threading.Thread(target=keep_working, args=[work])
            for work in (accumulate, import_scipy)
        ]
        for thread in threads:
            thread.start()
        for _ in range(8):
            done.wait(0.03)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                leaf.grad = None
                accumulate(), import_scipy()
                os._exit(int((leaf.grad != 2).any()))
            statuses.add(os.waitpid(child, 0)[1])
        done.set()
        for thread in threads:
            thread.join()
        print(statuses)

    assert run(scenario) == "{0}"


@pytest.mark.parametrize("method", sorted({*get_all_start_methods()} - {"fork"}))
def test_tensors_go_to_a_fresh_process_and_back(method):
    x = nbgrad.ones(500, 500)
    with ProcessPoolExecutor(1, get_context(method)) as pool:
        assert pool.submit(operator.matmul, x, x * 3).result(TIMEOUT).equal(x @ (x * 3))


def in_eight_threads():
    import sys
    import threading
    from concurrent.futures import ThreadPoolExecutor

    @nbgrad.guvectorize("(n)->()")
    def squares(x, out):
        out[0] = 0.0
        for each in x:
            out[0] += each * each

    def eager(x):
        return (x * x).sum(-1)

    def work(k):
        gate.wait(60)
        for turn in range(12):
            x = nbgrad.full((64, 512), float(k), requires_grad=True)
            y = functions[(k + turn) % 3](x)
            (y * shared).sum().backward()
            assert (y == 512 * k * k).all() and (x.grad == 2 * k).all()
            assert nbgrad.is_grad_enabled() and sys.gettrace() is None

    sys.setswitchinterval(1e-4)
    functions, gate = (eager, nbgrad.compile(eager), squares), threading.Barrier(8)
    shared = nbgrad.ones(64, requires_grad=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    print(set(shared.grad.tolist()))


@pytest.mark.parametrize("layer", ["default", pytest.param("workqueue", marks=pytest.mark.slow)])
def test_eight_threads_start_together(layer):
    """Numba's workqueue layer ends the process if two threads use it at once."""
    settings = {} if layer == "default" else {"NUMBA_THREADING_LAYER": layer}
    assert run(in_eight_threads, **settings) == str({12.0 * 512 * 140})


@pytest.mark.slow
def test_numbas_threading_layers_are_never_started():
    def scenario():
        import os
        import tempfile

        import numba

        nbgrad.set_num_threads(2)
        x = nbgrad.ones(2**20)
        with tempfile.TemporaryDirectory() as os.environ["NBGRAD_CACHE_DIR"]:
            assert nbgrad.vectorize(lambda x: x * 4093.5)(x)[-1].item() == 4093.5
        try:
            numba.threading_layer()
        except ValueError as error:
            print(error)

    assert run(scenario) == "Threading layer is not initialized."


def test_python_threads_share_kernels_blas_and_a_leaf():
    def scenario():
        import sys
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import scipy.linalg  # noqa: F401 - loads the BLAS whose thread count is watched
        import threadpoolctl

        def work(k):
            x = nbgrad.full((2**18,), float(k), dtype=nbgrad.float64)
            z = nbgrad.full((100, 100), k, dtype=nbgrad.complex128)
            gate.wait(60)
            for _ in range(25):
                assert (x * x + 1).sum().item() == 2**18 * (k * k + 1)
                assert (z @ z == 100 * k * k).all()
                (shared * k).sum().backward()
                draws.append(nbgrad.randint(2**62, ()).item())

        sys.setswitchinterval(1e-5)
        nbgrad.set_num_threads(3)
        threadpoolctl.threadpool_limits(2, "blas")
        before = threadpoolctl.threadpool_info()
        gate, shared, draws = threading.Barrier(4), nbgrad.zeros(2**17, requires_grad=True), []
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [1, 2, 3, 4]))
        after = threadpoolctl.threadpool_info()
        assert all(library in after for library in before), (before, after)
        print(set(shared.grad.tolist()), len(set(draws)))

    assert run(scenario) == "{250.0} 100"


def test_the_interpreter_exits_while_a_daemon_thread_computes():
    def scenario():
        import threading

        def work():
            while True:
                (nbgrad.ones(2**20) * 3).sum()
                started.set()

        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        print(started.wait(50))

    assert run(scenario) == "True"


def test_deep_graphs_are_differentiated_and_freed():
    def scenario():
        class Copy(nbgrad.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, g: g)

        def write_through_view(y):
            y[:1].mul_(1)
            return y

        one = nbgrad.ones(1, requires_grad=True)
        for step in (lambda y: y * one, lambda y: y[:], Copy.apply, write_through_view):
            for differentiate in (True, False):
                x = nbgrad.ones(1, requires_grad=True)
                y = x * 2
                for _ in range(20_000):
                    y = step(y)
                if differentiate:
                    y.backward()
                    print(x.grad.item(), end=" ")

    assert run(scenario) == "2.0 2.0 2.0 2.0"


def test_dividing_the_lowest_integer_by_minus_one_does_not_trap():
    def scenario():
        for dtype in (nbgrad.int32, nbgrad.int64):
            lowest = nbgrad.tensor([nbgrad.iinfo(dtype).min], dtype=dtype)
            quotients = lowest // -1, lowest.div(-1, rounding_mode="trunc")
            print(all(q == lowest for q in quotients), (lowest % -1).item(), lowest.fmod(-1).item())

    assert run(scenario).splitlines() == ["True 0 0"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect from the C library")
def test_kernels_do_not_read_past_their_operands():
    def scenario():
        import ctypes
        import mmap

        import numpy as np

        size, page = 64 * mmap.PAGESIZE, mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for edge in (0, page + size):  # touching either outer page ends the process
            address = ctypes.c_void_p(memory.ctypes.data + edge)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        checked = 0
        for dtype in (np.int8, np.float32, np.float64):
            whole = memory[page:-page].view(dtype)
            whole[:] = 1
            for rows, columns in [(1, 1), (3, 5), (37, 67), (1031, 3)]:
                for step in (1, 2):
                    span = (rows * columns - 1) * step + 1
                    for part in (whole[:span:step], whole[-span::step]):
                        x = nbgrad.from_numpy(part).view(rows, columns)
                        for y in (x, x.t()):
                            assert y.mul_(1).contiguous().sum() == y.sum(0).sum() == x.numel()
                            assert y.cumsum(1)[-1, -1] == (y @ y.t())[-1, -1] or dtype is np.int8
                            checked += 1
        print(checked)

    assert run(scenario) == "96"


def test_a_processor_with_no_extensions_converts_every_float16():
    def scenario():
        import numpy as np

        halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
        floats = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
        np.testing.assert_array_equal(
            nbgrad.from_numpy(halves).float().numpy(), halves.astype("f4")
        )
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                nbgrad.from_numpy(floats).half().numpy(), floats.astype("f2")
            )
        print("finished")

    assert run(scenario, NUMBA_CPU_NAME="generic") == "finished"


def sample_of_everything():
    import json
    import math

    @nbgrad.guvectorize("(n)->(n)")
    def decay(x, out):
        level = 0.0
        for t in range(len(x)):
            level = math.tanh(level + x[t]) + math.floor(x[t])
            out[t] = level

    F, results = nbgrad.nn.functional, []
    nbgrad.manual_seed(0)
    for dtype in (nbgrad.float32, nbgrad.float64):
        x = nbgrad.randn(2, 3, 9, 11, dtype=dtype, requires_grad=True)
        weight = nbgrad.randn(5, 3, 3, 3, dtype=dtype)
        for y in (
            F.max_pool2d(F.conv2d(x, weight, padding=1), 2),
            F.avg_pool2d(x, 3),
            x.view(18, 33) @ x.view(33, 18),
            nbgrad.compile(lambda x: (x * 1e6).sin() + x.exp() * x.erf() + x.round() + x % 0.7)(x),
            x.softmax(-1).cumsum(2).transpose(2, 3).contiguous(),
            x.bfloat16().to(dtype) + x.half().to(dtype),
            decay(x),
        ):
            (gradient,) = nbgrad.autograd.grad(y, x, nbgrad.ones_like(y))
            results += [y.flatten().tolist(), gradient.flatten().tolist()]
    print(json.dumps(results))


@pytest.mark.slow
def test_a_processor_with_no_extensions_agrees_with_this_one():
    """The second run links the cached code without Numba, which lends its symbols to the first."""
    expected = json.loads(run(sample_of_everything))
    for _ in range(2):
        found = json.loads(run(sample_of_everything, NUMBA_CPU_NAME="generic"))
        for actual, wanted in zip(found, expected, strict=True):
            nbgrad.testing.assert_close(nbgrad.tensor(actual), nbgrad.tensor(wanted))
