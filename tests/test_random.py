"""Random numbers: the bit generator, seeds and states, and each distribution."""

import copy
import pickle

import numpy as np
import pytest
from helpers import FLOATS, INTEGERS, assert_equal, cases, double, leaf, values
from kernel_runner import run_kernel
from scipy import stats

import nbgrad
from nbgrad.kernels.philox import random_words

COUNT = 100_003
UNLIKELY = 1e-4  # the seeds are fixed, so a test that passes always does

each_draw = cases(
    "draw",
    {
        "rand": lambda **options: nbgrad.rand(50, **options),
        "randn": lambda **options: nbgrad.randn(50, **options),
        "randint": lambda **options: nbgrad.randint(1000, (50,), **options),
        "randperm": lambda **options: nbgrad.randperm(50, **options),
        "normal": lambda **options: nbgrad.normal(nbgrad.ones(50), 2.0, **options),
        "bernoulli": lambda **options: nbgrad.bernoulli(nbgrad.full((50,), 0.5), **options),
        "multinomial": lambda **options: nbgrad.multinomial(nbgrad.ones(50), 20, **options),
        "uniform_": lambda **options: nbgrad.empty(50).uniform_(**options),
        "random_": lambda **options: nbgrad.empty(50).random_(**options),
    },
)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers published with Random123
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, expected):
    seed, stream, position = (
        np.array(w, "<u4").view("<i8") for w in (key, counter[2:], counter[:2])
    )
    low = run_kernel(lambda *words: random_words(*words)[0], seed, stream, position)
    high = run_kernel(lambda *words: random_words(*words)[1], seed, stream, position)
    assert np.concatenate([low, high]).view("<u4").tolist() == expected


@each_draw
def test_a_seed_decides_the_sequence(draw):
    def sequence(seed):
        nbgrad.manual_seed(seed)
        assert nbgrad.initial_seed() == seed
        return draw().tolist(), draw().tolist()

    first, second = sequence(7)
    assert first != second and sequence(7) == (first, second)
    assert all(sequence(seed)[0] != first for seed in (8, 7 + 2**32, 7 + 2**63))


@each_draw
def test_a_generator_has_its_own_state(draw):
    nbgrad.manual_seed(0)
    before = nbgrad.get_rng_state()
    generator = nbgrad.Generator().manual_seed(3)
    draw(generator=generator)
    state = generator.get_state()
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    expected = draw(generator=generator)
    for twin in (*twins, nbgrad.Generator().set_state(state)):
        assert_equal(draw(generator=twin), expected)
    assert_equal(nbgrad.get_rng_state(), before)
    first = draw()  # the device may have a default generator that the state above leaves out
    nbgrad.manual_seed(0)
    assert_equal(first, draw())


@pytest.mark.host
@each_draw
def test_the_default_generator_takes_the_state_of_another(draw):
    generator = nbgrad.Generator().manual_seed(3)
    draw(generator=generator)
    state, expected = generator.get_state(), draw(generator=generator)
    nbgrad.set_rng_state(state)
    assert_equal(draw(), expected)


def test_seed_takes_a_new_seed():
    assert nbgrad.seed() != nbgrad.seed() == nbgrad.initial_seed()


@pytest.mark.parametrize("dtype", [nbgrad.float32, nbgrad.float64], ids=str)
@cases(
    "case",
    {
        "rand_like": (nbgrad.rand_like, stats.uniform()),
        "uniform_": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
        "randn_like": (nbgrad.randn_like, stats.norm()),
        "normal_": (lambda x: x.normal_(5, 0.5), stats.norm(5, 0.5)),
        "normal": (lambda x: nbgrad.normal(x.fill_(-1), x * -3), stats.norm(-1, 3)),
    },
)
def test_continuous_distributions(case, dtype, device):
    draw, law = case
    sample, following = (
        values(draw(nbgrad.empty(COUNT, dtype=dtype, device=device))) for _ in "ab"
    )
    assert stats.kstest(sample, law.cdf).pvalue > UNLIKELY
    assert sample.mean() == pytest.approx(law.mean(), abs=4 * law.std() / COUNT**0.5)
    assert sample.var() == pytest.approx(law.var(), rel=4 * (2 / COUNT) ** 0.5)
    for other in (following, np.roll(sample, 1), np.roll(following, 1)):
        assert stats.pearsonr(sample, other).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", FLOATS)
def test_rand_stays_below_one(dtype, device):
    sample = nbgrad.rand(COUNT, dtype=getattr(nbgrad, dtype), device=device)
    assert 0 <= sample.min() < 0.01 and 0.99 < sample.max() < 1


def test_complex_normals_have_unit_variance(device):
    sample = values(nbgrad.randn(COUNT, dtype=nbgrad.complex64, device=device))
    for part in (sample.real, sample.imag):
        assert stats.kstest(part, stats.norm(0, 0.5**0.5).cdf).pvalue > UNLIKELY
    assert stats.pearsonr(sample.real, sample.imag).pvalue > UNLIKELY


def assert_frequencies(sample, weights):
    counts, weights = np.bincount(sample, minlength=len(weights)), np.array(weights)
    possible = weights > 0
    assert not counts[~possible].any()
    expected = weights[possible] / weights.sum() * len(sample)
    assert stats.chisquare(counts[possible], expected).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", INTEGERS)
def test_randint_is_uniform(dtype, device):
    like = nbgrad.empty(COUNT, dtype=getattr(nbgrad, dtype), device=device)
    assert_frequencies(values(nbgrad.randint_like(like, 2, 9)), [0, 0, *[1] * 7])


def test_randint_over_a_wide_range_has_no_modulo_bias(device):
    sample = values(nbgrad.randint(-(2**62), 2**63 - 1, (COUNT,), device=device))
    assert_frequencies((sample >> 62) + 1, [1, 1, 1])


def test_bernoulli(device):
    sample = values(nbgrad.bernoulli(double([0, 0.2, 1], device).expand(COUNT, 3))).astype(int)
    assert not sample[:, 0].any() and sample[:, 2].all()
    assert_frequencies(sample[:, 1], [0.8, 0.2])


def test_multinomial(device):
    weights = [0, 1, 2, 0, 5, 0]
    assert_frequencies(values(nbgrad.multinomial(double(weights, device), COUNT, True)), weights)
    rows = values(nbgrad.multinomial(double(weights, device).expand(5000, 6), 3))
    assert (np.sort(rows) == [1, 2, 4]).all()
    assert_frequencies(rows[:, 0], weights)


def test_randperm(device):
    assert sorted(nbgrad.randperm(COUNT, device=device).tolist()) == list(range(COUNT))
    assert_frequencies([nbgrad.randperm(4, device=device)[0].item() for _ in range(1000)], [1] * 4)


def test_a_fill_writes_only_its_view_and_cuts_the_gradient(device):
    x = leaf(np.full(6, 5.0), device)
    y = x * 1
    y[::2].uniform_()
    y.sum().backward()
    assert (y[::2] < 1).all() and (y[1::2] == 5).all() and x.grad.tolist() == [0, 1] * 3
