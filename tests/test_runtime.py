"""Processes, threads and the kernel cache. Each scenario runs in an interpreter of its own."""

import os
import shutil
import sys

import pytest
from processes import finish, run, start

import nbgrad

pytestmark = pytest.mark.host
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def compute():
    import sys

    x = nbgrad.ones(500, 500)
    assert (x @ (x * 3)).sum(dtype=nbgrad.float64).item() == 3 * 500**3
    print("compiled" if "numba" in sys.modules else "cached")


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    """A cache that three processes filled at once."""
    folder = tmp_path_factory.mktemp("kernels")
    processes = [start(compute, NBGRAD_CACHE_DIR=folder) for _ in range(3)]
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
