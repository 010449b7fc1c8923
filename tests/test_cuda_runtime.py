"""Devices, memory, errors and events on CUDA, and sharing memory with other libraries."""

import gc
import importlib.util
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import processes
import pytest
from helpers import DTYPES, assert_equal, cases, make

import nbgrad
from nbgrad import cuda

pytestmark = pytest.mark.host


def test_importing_nbgrad_imports_nothing_of_cuda():
    def scenario():
        import sys

        print([name for name in ("numba", "cuda.bindings.driver") if name in sys.modules])

    assert processes.run(scenario) == "[]"


def test_a_missing_extra_is_named():
    def scenario():
        import sys

        sys.modules["numba_cuda"] = None
        try:
            nbgrad.ones(1, device="cuda")
        except RuntimeError as error:
            print(nbgrad.cuda.is_available(), nbgrad.cuda.device_count(), error)

    output = processes.run(scenario, NUMBA_ENABLE_CUDASIM=0)
    assert output.startswith("False 0 CUDA needs the package numba-cuda")


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs the extra 'cuda'")
def test_a_missing_driver_or_gpu_is_named():
    def scenario():
        nbgrad.cuda.manual_seed(1), nbgrad.cuda.manual_seed_all(1), nbgrad.cuda.empty_cache()
        try:
            nbgrad.ones(1).cuda()
        except RuntimeError as error:
            print(nbgrad.cuda.is_available(), nbgrad.cuda.memory_allocated(), error)

    output = processes.run(scenario, NUMBA_ENABLE_CUDASIM=0, CUDA_VISIBLE_DEVICES="")
    assert output.startswith(("False 0 Found no NVIDIA driver", "False 0 No CUDA GPUs"))


def test_ways_to_name_a_gpu(gpu):
    x, where = nbgrad.ones(2), nbgrad.device("cuda", 0)
    assert cuda.is_available()
    assert cuda.current_device() == 0
    for moved in (x.cuda(), x.cuda(0), x.to(0), x.to("cuda"), x.type("torch.cuda.FloatTensor")):
        assert (moved.device, moved.is_cuda, moved.get_device()) == (where, True, 0)
        assert isinstance(moved, cuda.FloatTensor)
        assert moved.cuda() is moved
    assert nbgrad.zeros_like(x, device=0).device == x.new_tensor(1, device=0).device == where
    assert nbgrad.nn.Linear(1, 1).cuda().weight.device == where
    assert repr(x.cuda()) == "tensor([1., 1.], device='cuda:0')"
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        cuda.set_device(cuda.device_count())
    with pytest.raises(RuntimeError, match="must be cuda"):
        x.cuda("cpu")


def test_the_current_device_is_per_thread(gpu, accel2):
    x = nbgrad.ones(2)
    nbgrad.set_default_device("cuda")
    assert x.to("cuda").get_device() == 0
    with cuda.device(1):
        assert x.to("cuda").get_device() == nbgrad.ones(1).get_device() == 1
        assert ((x.cuda(0) + 1).get_device(), x.cuda(0).cuda().get_device()) == (0, 1)
        with cuda.device(-1):  # as `get_device` gives for a CPU tensor
            assert cuda.current_device() == 1
        assert ThreadPoolExecutor(1).submit(cuda.current_device).result() == 0
    assert cuda.current_device() == 0


def test_each_gpu_has_its_own_generator(gpu):
    nbgrad.manual_seed(3)
    first, state = nbgrad.rand(3, device=gpu), cuda.get_rng_state()
    second = nbgrad.rand(3, device=gpu)
    cuda.manual_seed(3)
    assert_equal(nbgrad.rand(3), first)  # the CPU's has not moved
    assert_equal(nbgrad.rand(3, device=gpu), first)
    cuda.manual_seed_all(4)
    cuda.set_rng_state(state)
    assert_equal(nbgrad.rand(3, device=gpu), second)


def test_memory_is_counted_reused_and_returned(gpu):
    gc.collect()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    x = nbgrad.empty(2**20, device=gpu)
    address, view = x.data_ptr(), x[1:]
    del x
    assert (view.data_ptr(), cuda.memory_allocated()) == (address + 4, before + 2**22)
    del view
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (before, before + 2**22)
    assert nbgrad.empty(2**20, device=gpu).data_ptr() == address


def test_memory_from_a_reference_cycle_is_safe_to_reuse(gpu):
    cycle = [nbgrad.ones(999, device=gpu)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    first = nbgrad.ones(999, device=gpu)
    cuda.empty_cache()
    second = nbgrad.zeros(999, device=gpu)
    assert (first.sum().item(), second.sum().item()) == (999, 0)


@pytest.mark.alone
def test_running_out_of_memory_empties_the_pool_first(gpu):
    cuda.empty_cache()
    free, total = cuda.mem_get_info()
    for share in (0.55, 0.6):  # the second fits only once the first has left the pool
        nbgrad.empty(int(free * share), dtype=nbgrad.uint8, device=gpu)
    cuda.empty_cache()
    assert cuda.mem_get_info()[0] > 0.9 * free
    for nbytes in (2 * total, 2**62):
        with pytest.raises(cuda.OutOfMemoryError, match=f"allocate {nbytes} bytes.* has {total}"):
            nbgrad.ones(nbytes, dtype=nbgrad.uint8, device=gpu)
    assert nbgrad.ones(3, device=gpu).sum().item() == 3


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_a_bad_index_raises_and_the_gpu_stays_usable(bad, gpu):
    x, index = nbgrad.arange(3.0, device=gpu), nbgrad.tensor([0, bad], device=gpu)
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        x[index]
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        x[index] = 9.0
    assert (x + 1).tolist() == [1, 2, 3]


def test_a_failure_stays_in_its_own_thread(gpu):
    x, start = nbgrad.arange(3.0, device=gpu), threading.Barrier(4)

    def work(index):
        picks, outcomes = nbgrad.tensor([index], device=gpu), set()
        start.wait()
        for _ in range(20):
            try:
                outcomes.add((x[picks] * 2).item())
            except IndexError:
                outcomes.add(None)
        return outcomes

    assert list(ThreadPoolExecutor(4).map(work, [1, 7, 2, 9])) == [{2}, {None}, {4}, {None}]


def test_copies_do_not_share_memory(gpu):
    host = nbgrad.arange(6.0)
    moved = host[2:].to(gpu, non_blocking=True)
    host.zero_()
    back = moved[1:].cpu()
    moved.zero_()
    assert back.tolist() == [3, 4, 5]


def test_events(gpu):
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True, blocking=True)
    assert start.query()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    nbgrad.ones(9, device=gpu).sum()
    end.record()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        cuda.Event().elapsed_time(end)


def test_a_forked_child_gets_an_error(gpu):
    def scenario():
        import os

        x = nbgrad.ones(1, device="cuda")
        if os.fork() == 0:
            try:
                x.to("cuda")
            except RuntimeError as error:
                print(error, flush=True)
            del x
            os._exit(0)
        assert os.wait()[1] == 0

    assert "forked subprocess" in processes.run(scenario)


def foreign(tensor, **changes):
    interface = tensor.__cuda_array_interface__ | changes
    return type("Foreign", (SimpleNamespace,), {})(__cuda_array_interface__=interface, owner=tensor)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_array_interface_shares_memory(dtype, gpu):
    x = make(np.ones((3, 4)), dtype, device=gpu)
    array = foreign(x[1:, ::2].T)
    shared, copied, alive = nbgrad.as_tensor(array), nbgrad.tensor(array), weakref.ref(array)
    del array
    shared.zero_()
    assert (shared.dtype, shared.stride(), copied.device) == (x.dtype, (2, 4), x.device)
    assert (x.count_nonzero().item(), copied.count_nonzero().item()) == (8, 4)
    assert alive() is not None
    del shared
    assert alive() is None


def test_an_unaligned_array_cannot_be_viewed_as_a_wider_dtype(gpu):
    shared = nbgrad.as_tensor(foreign(nbgrad.ones(9, device=gpu)[1:]))
    with pytest.raises(RuntimeError, match="cannot view"):
        shared.view(nbgrad.float64)


def test_a_read_only_array_stays_so(gpu):
    x = nbgrad.ones(3, device=gpu)
    shared = nbgrad.as_tensor(foreign(x, data=(x.data_ptr(), True)))
    assert shared.__cuda_array_interface__["data"][1]
    with pytest.raises(RuntimeError, match="read-only"):
        shared.zero_()


@cases(
    "changes",
    {
        "host memory": lambda x: {"data": (np.ones(3).ctypes.data, False)},
        "unaligned": lambda x: {"data": (x.data_ptr() + 1, False)},
        "backwards": lambda x: {"strides": (-4,)},
        "far too long": lambda x: {"shape": (2**44,)},
        "byte-swapped": lambda x: {"typestr": ">f4"},
        "stream 0": lambda x: {"stream": 0},
    },
)
def test_a_bad_array_is_refused(changes, gpu):
    x = nbgrad.ones(3, device=gpu)
    with pytest.raises(ValueError, match="array"):
        nbgrad.as_tensor(foreign(x, **changes(x)))


def test_what_cannot_be_shared_is_refused(gpu):
    x = nbgrad.ones(3, dtype=nbgrad.complex64, device=gpu)
    assert not hasattr(x.cpu(), "__cuda_array_interface__")
    for tensor in (x.conj(), x.clone().requires_grad_(), nbgrad.efficient_zeros(3, device=gpu)):
        with pytest.raises(RuntimeError, match="Use tensor"):
            tensor.__cuda_array_interface__  # noqa: B018


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_a_numba_kernel_takes_tensors_in_order(real_gpu):
    from numba import cuda as numba_cuda

    x = nbgrad.zeros(2**24, device=real_gpu)  # also makes numba-cuda usable under NumPy 2.5

    @numba_cuda.jit
    def double(array):
        for i in range(numba_cuda.grid(1), array.size, numba_cuda.gridsize(1)):
            array[i] *= 2

    for _ in range(5):
        double[8, 256](x.add_(1))
    assert (x.min().item(), x.max().item()) == (62, 62)
    array = numba_cuda.to_device(np.arange(4.0))
    nbgrad.as_tensor(array).mul_(2)
    assert array.copy_to_host().tolist() == [0, 2, 4, 6]


def test_launches_do_not_wait(real_gpu):
    x, done = nbgrad.ones(2**26, device=real_gpu), cuda.Event()
    x.add_(1)
    for _ in range(200):
        x.add_(1)
    done.record()
    assert not done.query()
    cuda.synchronize()
    assert done.query()
