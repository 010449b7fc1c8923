"""DLPack with NumPy, PyTorch and JAX."""

import weakref

import numpy as np
import processes
import pytest
from helpers import DTYPES, assert_equal, double, leaf, make, values

import nbgrad
from nbgrad.backends.cuda.discovery import gpu_at
from nbgrad.utils.dlpack import from_dlpack, to_dlpack

pytestmark = pytest.mark.host
DATA = np.arange(12.0).reshape(3, 4)
VIEWS = (lambda a: a, lambda a: a.T, lambda a: a[1:, ::2], lambda a: a[1, 2, ...])


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each != "bfloat16"])
def test_numpy_both_ways(dtype):
    array = DATA.astype(dtype)
    for view in VIEWS:
        x = from_dlpack(view(array))
        back = np.from_dlpack(x)
        assert back.__array_interface__ == view(array).__array_interface__
        assert x.data_ptr() == back.ctypes.data and x.dtype is getattr(nbgrad, dtype)
    assert np.from_dlpack(from_dlpack(array[:0])).shape == (0, 4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_both_ways(dtype, torch):
    theirs = torch.tensor(DATA).to(getattr(torch, dtype))
    for view in (*VIEWS, lambda a: a[0].expand(2, 4), lambda a: a[:0]):
        x = from_dlpack(view(theirs))
        assert x.dtype is getattr(nbgrad, dtype) and x.tolist() == view(theirs).tolist()
        for back in (torch.from_dlpack(x), torch.from_dlpack(to_dlpack(x))):
            assert torch.equal(back, view(theirs)) and back.dtype == theirs.dtype
            assert back.data_ptr() == view(theirs).data_ptr() or not back.numel()
    from_dlpack(theirs)[1:].zero_()
    from_dlpack(torch.utils.dlpack.to_dlpack(theirs))[0].zero_()
    assert not theirs.any()
    with pytest.raises(BufferError, match="no tensor has DLPack's type"):
        from_dlpack(theirs.new_zeros(2, dtype=torch.float8_e5m2))


def test_tensors_of_the_two_libraries_do_not_mix(torch):
    for x in (nbgrad.ones(2), nbgrad.nn.Parameter(nbgrad.ones(2))):
        with pytest.raises(TypeError):
            x * torch.ones(2)
        with pytest.raises(TypeError, match="use from_dlpack"):
            torch.exp(x)


def test_jax_both_ways():
    pytest.importorskip("jax")

    def scenario():  # JAX's threads would make later tests' forks unsafe
        import jax.numpy as jnp
        import pytest

        for dtype in ("float32", "bfloat16", "int8"):
            x = nbgrad.ones(256, 256, dtype=getattr(nbgrad, dtype))
            theirs = jnp.from_dlpack(x, copy=False)
            back = nbgrad.from_dlpack(theirs)
            assert theirs.dtype.name == dtype and back.dtype is x.dtype and back.equal(x)
            assert theirs.unsafe_buffer_pointer() == x.data_ptr() == back.data_ptr()
            with pytest.raises(RuntimeError, match="read-only"):
                back.zero_()
        print(jnp.from_dlpack(nbgrad.arange(4).view(2, 2).T[:, :]).tolist())

    assert processes.run(scenario, JAX_PLATFORMS="cpu") == "[[0, 2], [1, 3]]"


def test_memory_lives_as_long_as_a_user_of_it():
    for hold in (np.from_dlpack, to_dlpack, lambda x: from_dlpack(to_dlpack(x))[1:]):
        array = DATA.copy()
        alive, held = weakref.ref(array), hold(from_dlpack(array))
        del array
        assert alive() is not None
        del held
        assert alive() is None


def test_read_only_memory_stays_so():
    array = DATA.copy()
    array.flags.writeable = False
    x = from_dlpack(array)
    with pytest.raises(RuntimeError, match="read-only"):
        x.zero_()
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(BufferError, match="readonly"):
        to_dlpack(x)
    np.from_dlpack(x, copy=True)[:] = 0
    from_dlpack(array, copy=True).zero_()
    assert_equal(array, DATA)


def test_copies(accel):
    assert_equal(from_dlpack(DATA[::-1]), DATA[::-1])
    with pytest.raises(ValueError, match="negative"):
        from_dlpack(DATA[::-1], copy=False)
    moved = from_dlpack(DATA, device=accel)
    assert str(moved.device) == accel
    assert_equal(np.from_dlpack(moved, device="cpu"), DATA)
    with pytest.raises(ValueError, match="copy=False"):
        from_dlpack(DATA, device=accel, copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(moved, device="cpu", copy=False)


@pytest.mark.parametrize("consume", [np.from_dlpack, from_dlpack])
def test_what_would_be_misread_is_refused(consume):
    for x in (
        nbgrad.efficient_zeros(2),
        nbgrad.tensor([1j]).conj(),
        nbgrad.tensor([1j]).conj().imag,
    ):
        with pytest.raises(BufferError, match="Use tensor"):
            consume(x)
        assert consume(x, copy=True).tolist() == x.tolist()
    x = double(DATA)
    for use in (
        lambda: consume(leaf(DATA)),
        lambda: consume(leaf(DATA), copy=True),
        lambda: consume(x.to_sparse()),
        lambda: consume(x.to("meta")),
        lambda: nbgrad.vmap(consume)(x),
        lambda: nbgrad.func.jvp(consume, (x,), (x,)),
    ):
        with pytest.raises(BufferError):
            use()


def test_bad_requests():
    capsule = to_dlpack(double(DATA))
    from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="consumed"):
        from_dlpack(capsule)
    with pytest.raises(TypeError, match="not list"):
        from_dlpack([1])
    with pytest.raises(BufferError, match="uint32"):
        from_dlpack(np.ones(2, np.uint32))
    with pytest.raises(ValueError, match="no stream 5"):
        double(DATA).__dlpack__(stream=5)


def test_a_producer_from_before_version_one():
    class Old:
        __dlpack_device__ = DATA.__dlpack_device__

        def __dlpack__(self, stream=None):
            return DATA.__dlpack__()

    assert from_dlpack(Old()).data_ptr() == DATA.ctypes.data


def test_our_own_tensor_shares_its_version():
    x = double(DATA)
    from_dlpack(x).add_(1)
    assert x._version == 1


def test_compile_gives_real_values_to_a_consumer():
    f = nbgrad.compile(lambda x: from_dlpack(np.from_dlpack(x + 1)) * 2)
    for shift in range(3):
        assert_equal(f(double(DATA + shift)), 2 * (DATA + shift + 1))


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_memory_is_shared(dtype, gpu, last_accel):
    x = make(DATA, dtype, device=last_accel)
    shared = from_dlpack(Foreign(x[1:, ::2].T))
    assert x.__dlpack_device__() == (2, x.device.index)
    assert (shared.device, shared.dtype, shared.stride()) == (x.device, x.dtype, (2, 4))
    shared.zero_()
    assert np.count_nonzero(values(x)) == 7
    assert from_dlpack(Foreign(x[:0])).device == x.device


def test_cuda_consumers_streams_are_made_to_wait(gpu, monkeypatch):
    x, waiting = nbgrad.ones(2, device=gpu), []
    monkeypatch.setattr(gpu_at(x.device), "lead", waiting.append)
    for stream in (None, -1, 2, 4096):
        x.__dlpack__(stream=stream)
    from_dlpack(Foreign(x))
    assert waiting == [1, 2, 4096, gpu_at(x.device).handles.stream or 1]
    with pytest.raises(ValueError, match="no stream 0"):
        x.__dlpack__(stream=0)


def test_cuda_work_stays_in_order_with_torchs(real_gpu, torch):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    x = nbgrad.zeros(2**26, device=real_gpu)
    with torch.cuda.stream(torch.cuda.Stream(real_gpu)):
        for _ in range(5):
            theirs = torch.from_dlpack(x.add_(1))
            assert theirs.data_ptr() == x.data_ptr()
            x = from_dlpack(theirs.mul_(2))
    assert (x.min().item(), x.max().item()) == (62, 62)
