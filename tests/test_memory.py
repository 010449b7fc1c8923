"""Sharing memory with NumPy, and the pool that recycles large blocks."""

import numpy as np
import pytest
from helpers import DTYPES, assert_equal, cases

import nbgrad
from nbgrad.backends.cpu.memory import POOLED_FROM
from nbgrad.backends.pool import Pool

pytestmark = pytest.mark.host


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bfloat16"])
@cases("view", {"whole": lambda a: a, "transposed": np.transpose, "window": lambda a: a[1:, ::2]})
def test_writes_are_seen_on_both_sides(view, dtype):
    array = view(np.zeros((3, 4), dtype))
    tensor = nbgrad.from_numpy(array)
    array[0, 1], tensor[1, 0] = 1, 1
    assert tensor.tolist() == array.tolist() and array.sum() == 2
    back = tensor.numpy()
    assert (back.strides, back.dtype) == (array.strides, array.dtype)
    assert back.ctypes.data == array.ctypes.data == tensor.data_ptr()


def test_what_shares_and_what_copies():
    array = np.zeros(3)
    assert np.shares_memory(np.asarray(nbgrad.as_tensor(array)), array)
    assert not np.shares_memory(nbgrad.tensor(array).numpy(), array)
    assert not np.shares_memory(np.array(nbgrad.from_numpy(array)), array)


def test_arrays_that_cannot_be_shared_can_be_copied():
    array = np.arange(6.0).reshape(2, 3)
    packed = np.zeros(3, [("tag", "u1"), ("value", "f8")])["value"]
    for awkward in (array[:, ::-1], array.astype(">f8"), packed):
        with pytest.raises(ValueError, match=r"tensor\(\)"):
            nbgrad.from_numpy(awkward)
        assert_equal(nbgrad.tensor(awkward), awkward)


def test_misaligned_arrays_are_computed_on():
    array = np.zeros(8 * 5000 + 1, np.uint8)[1:].view(np.float64)
    array[:] = np.arange(5000)
    matrix, tensor = array.reshape(50, 100), nbgrad.from_numpy(array).view(50, 100)
    assert_equal(tensor @ tensor.t(), matrix @ matrix.T)
    assert tensor.add_(1).sum() == 5000 * 5001 / 2


def test_any_nonzero_byte_is_true():
    flags = nbgrad.from_numpy(np.array([0, 1, 2, 255], np.uint8).view(bool))
    assert flags.sum() == 3 and (~flags).tolist() == [True, False, False, False]


def test_a_write_between_tensors_over_one_array_reads_the_old_values():
    array = np.arange(5000.0)
    expected = array[1:] + array[:-1]
    nbgrad.from_numpy(array[1:]).add_(nbgrad.from_numpy(array[:-1]))
    assert_equal(array[1:], expected)


def test_what_numpy_cannot_express_needs_force():
    conj = nbgrad.tensor([1 + 2j]).conj()
    for tensor, expected in [(conj, 1 - 2j), (conj.imag, -2), (nbgrad.ones(1).requires_grad_(), 1)]:
        with pytest.raises(RuntimeError, match="numpy"):
            tensor.numpy()
        assert tensor.numpy(force=True).tolist() == [expected]


def test_an_array_outlives_the_resizing_of_its_tensor():
    tensor = nbgrad.ones(POOLED_FROM)
    array = tensor.numpy()
    tensor.resize_(4 * POOLED_FROM).fill_(2)
    nbgrad.full((POOLED_FROM,), 3.0)
    assert (array == 1).all()


@cases(
    "keep",
    {
        "numpy": lambda x: x.numpy(),
        "view of a view": lambda x: x.numpy()[1:][::2],
        "other dtype": lambda x: x.numpy().view(np.int32).view(np.float32),
        "asarray": lambda x: np.asarray(x[5:]),
        "memoryview": lambda x: memoryview(x.numpy()),
        "round trip": lambda x: nbgrad.from_numpy(x.numpy()[::3]),
        "tensor view": lambda x: x[1:].detach(),
    },
)
def test_memory_that_is_still_seen_is_not_recycled(keep):
    ones = nbgrad.ones(POOLED_FROM)
    kept = keep(ones * 7)
    others = [ones * 9 for _ in range(50)]
    assert (np.asarray(kept) == 7).all() and others[-1][0] == 9


def test_dead_blocks_are_recycled():
    ones = nbgrad.ones(POOLED_FROM)
    assert len({(ones * 2).data_ptr() for _ in range(20)}) == 1
    assert not nbgrad.zeros(POOLED_FROM).any()


def test_live_blocks_never_overlap(rng):
    live = {}
    for tag in range(400):
        size = int(rng.integers(POOLED_FROM // 8, POOLED_FROM))
        live[int(rng.integers(20))] = tag, nbgrad.full((size,), float(tag)).numpy()
        assert all((array == owner).all() for owner, array in live.values())


def test_a_full_pool_makes_room_for_the_sizes_in_use():
    pool = Pool(bytearray, idle_limit=2**20)
    for size in (2**20, 2**19):
        pool.give_back(pool.take(size), size)
    assert {size: len(blocks) for size, blocks in pool.idle.items()} == {2**20: 0, 2**19: 1}
