"""Tensors as the arguments of users' ``numba.njit`` functions."""

import sys

import numba
import numpy as np
import processes
import pytest
from helpers import assert_equal, double, leaf

import nbgrad

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("error")]
DATA = np.arange(6.0).reshape(2, 3)


@numba.njit
def corner(a):
    return a[1, 0] + a[-1].size


@numba.njit
def clear(a):
    a[0, 0] = -1


def test_any_layout_is_read_in_place():
    x = double(DATA)
    for view in (lambda a: a, lambda a: a.T, lambda a: a[:, 1:]):
        assert corner(view(x)) == corner.py_func(view(DATA))
    assert corner(nbgrad.nn.Parameter(x, requires_grad=False)) == corner(DATA) == 6
    clear(x[:, 1:])
    assert x[0].tolist() == [0, -1, 2]


def test_it_is_an_ordinary_array_inside():
    @numba.njit
    def mixed(pair, flag):
        a, b = pair
        chosen = a if flag else b
        return chosen, a * b + 1

    x = double([1.0, 2.0])
    before = sys.getrefcount(x._storage)
    chosen, computed = mixed((x, np.ones(2)), True)
    assert type(chosen) is type(computed) is np.ndarray and chosen.ctypes.data == x.data_ptr()
    assert computed.tolist() == [2, 3]
    del chosen
    assert sys.getrefcount(x._storage) == before


def test_what_cannot_be_shared_is_refused(accel):
    x = double(DATA)
    corner(x)
    for use, message in (
        (lambda: corner(leaf(DATA)), "requires grad"),
        (lambda: corner(nbgrad.efficient_zeros(2, 3, dtype=nbgrad.float64)), "zero tensor"),
        (lambda: nbgrad.func.jvp(corner, (x,), (x,)), "tangent"),
        (lambda: nbgrad.vmap(corner)(x[None]), "vmap"),
    ):
        with pytest.raises(RuntimeError, match=message):
            use()
    with pytest.raises(numba.TypingError, match="Cannot determine Numba type"):
        corner(x.to(accel))
    with pytest.raises(numba.TypingError, match="setitem"):
        clear(nbgrad.from_numpy(np.broadcast_to(DATA, (2, 3))))
    with pytest.raises(numba.TypingError, match="pass it as an argument"):
        numba.njit(lambda: x[0, 0])()


def test_it_runs_inside_compile():
    f = nbgrad.compile(lambda x: x * corner(x + 1))
    for shift in range(3):
        assert_equal(f(double(DATA + shift)), (DATA + shift) * (7 + shift))


def test_a_users_ufunc_is_not_taken_for_numpys():
    @numba.vectorize(["f8(f8)"])
    def exp(value):
        return value + 1

    assert_equal(exp(double(DATA)), DATA + 1)
    with pytest.raises(TypeError, match="would lose the gradient"):
        exp(leaf(DATA))


def test_importing_nbgrad_loads_neither_numba_nor_scipy():
    def scenario():
        import sys

        print(sorted({"numba", "scipy", "pandas"} & sys.modules.keys()))

    assert processes.run(scenario) == "[]"
