"""The five kernels of examples/recurrences.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import nbgrad
from benchmarks import race
from benchmarks.cases import recurrences

pytestmark = pytest.mark.host
TASKS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "recurrences.py"))["TASKS"]


@pytest.mark.parametrize("name", TASKS)
def test_the_fit_finds_what_made_the_data(name):
    nbgrad.set_default_dtype(nbgrad.float64)
    _, found, true = TASKS[name]()
    np.testing.assert_allclose(found, true, atol=0.01)


@pytest.mark.parametrize("name", recurrences.CASES)
def test_gradients_equal_the_hand_written_adjoints(name):
    import numba

    ours, by_hand = (race.probe(recurrences.CASES[name](xp)()) for xp in (nbgrad, numba))
    assert race.agree(ours, by_hand)
