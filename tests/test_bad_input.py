"""Bad input raises PyTorch's exception type, names the offending values and changes nothing."""

import contextlib

import numpy as np
import pytest
from helpers import assert_equal, values

import nbgrad

LARGE = 70_001


def namespace(lib):
    """The names that the statements below use. The large ones are bad in their last element."""
    counting = lib.arange(LARGE)
    return {
        "lib": lib,
        "x": lib.arange(15.0).reshape(3, 5).clone(),
        "n": lib.tensor([4, 0, 7]),
        "flags": lib.tensor([True, False]),
        "big": counting.float(),
        "counting": counting,
        "past_end": counting + 1,
        "down_to_zero": counting.flip(0),
    }


# A statement, the exception that PyTorch raises for it, and a pattern for the message.
BAD = [
    # Shapes
    ("x + lib.ones(7)", RuntimeError, "5.*7"),
    ("x.add_(lib.ones(2, 3, 5))", RuntimeError, "2, 3, 5"),
    ("x.copy_(lib.ones(7))", RuntimeError, "7"),
    ("x[0] = lib.ones(7)", RuntimeError, "7"),
    ("x[[0, 1]] = lib.ones(7)", RuntimeError, "7"),
    ("x @ x", RuntimeError, "3x5"),
    ("x.addmm_(x, x)", RuntimeError, "3x5"),
    ("lib.dot(x[0], x[:, 0])", RuntimeError, "5.*3"),
    ("lib.bmm(x.expand(2, 3, 5), x.t().expand(7, 5, 3))", RuntimeError, "7"),
    ("x.view(7, 2)", RuntimeError, "7, 2.*15"),
    ("x.reshape(-1, -1)", RuntimeError, "one dimension"),
    ("x.t().view(15)", RuntimeError, "reshape"),
    ("x.expand(3, 7)", RuntimeError, "7"),
    ("x.narrow(1, 2, 7)", RuntimeError, "7"),
    ("x.split([1, 7])", RuntimeError, "7"),
    ("x.unfold(1, 7, 1)", RuntimeError, "7"),
    ("x.repeat(-7, 1)", RuntimeError, "-"),
    ("lib.cat([x, x.t()])", RuntimeError, "5.*3"),
    ("lib.stack([x, x.t()])", RuntimeError, "5, 3"),
    ("lib.cat([])", ValueError, "empty"),
    ("x.item()", RuntimeError, "15"),
    ("bool(x)", RuntimeError, "ambiguous"),
    ("x[:0].amax(0)", IndexError, "0"),
    ("x[:0].max()", RuntimeError, "0"),
    ("x.gather(1, n.expand(7, 3) * 0)", RuntimeError, "7"),
    ("x.scatter_(1, n[None] * 0, lib.ones(1, 2))", RuntimeError, "1, 2"),
    ("x.index_add_(0, n * 0, lib.ones(3, 7))", RuntimeError, "7"),
    ("lib.tensor([[1, 2], [3]])", ValueError, "2"),
    # Dimensions
    ("x.sum(7)", IndexError, "7"),
    ("x.sum((0, -2))", RuntimeError, "0"),
    ("x.transpose(0, -7)", IndexError, "-7"),
    ("x.permute(0, 0)", RuntimeError, "0"),
    ("x.unsqueeze_(7)", IndexError, "7"),
    ("x.softmax(7)", IndexError, "7"),
    ("x.cumsum_(7)", IndexError, "7"),
    ("x.flip(7)", IndexError, "7"),
    ("x.size(7)", IndexError, "7"),
    ("x.sum(1), x.sum(1.0)", TypeError, "float"),
    ("x.cumsum(1), x.cumsum(1.0)", TypeError, "float"),
    ("x.transpose(0, 1), x.transpose(0, 1.0)", TypeError, "float"),
    ("x.view(15), x.view(15.0)", TypeError, "float"),
    # Dtypes
    ("n.add_(0.5)", RuntimeError, "(?i)float"),
    ("n.div_(2)", RuntimeError, "(?i)float"),
    ("n.exp_()", RuntimeError, "(?i)float"),
    ("x.mul_(1j)", RuntimeError, "(?i)complex"),
    ("lib.neg(x[:, 0], out=n)", RuntimeError, "(?i)float"),
    ("x @ x.t().double()", RuntimeError, "(?i)float64|double"),
    ("n.mean()", RuntimeError, "(?i)int64|long"),
    ("n.add(n, alpha=0.5)", RuntimeError, "alpha"),
    ("n ** -1", RuntimeError, "negative"),
    ("flags - flags", RuntimeError, "bool"),
    ("-flags", RuntimeError, "bool"),
    ("x & x", NotImplementedError, "(?i)float"),
    ("x * 1j < 0", NotImplementedError, "(?i)complex"),
    ("lib.where(x, x, x)", RuntimeError, "bool"),
    ("x.masked_fill_(x, 0)", RuntimeError, "bool"),
    ("x.gather(0, x)", RuntimeError, "int"),
    ("n.to(lib.int8).fill_(777)", RuntimeError, "overflow"),
    ("x + 'text'", TypeError, "str"),
    ("x.add_(None)", TypeError, "None"),
    ("lib.exp([1.0])", TypeError, "list"),
    ("lib.cat([x, 1])", TypeError, "int"),
    ("lib.hstack([x, []])", TypeError, "list"),
    ("lib.max(x + 1, 1, out=(big[:3], x[:, 0]))", RuntimeError, "(?i)float"),
    ("x.to('nowhere')", RuntimeError, "nowhere"),
    ("x + x.to('meta')", RuntimeError, "meta"),
    # Indices
    ("x[7]", IndexError, "7.*3"),
    ("x[0, -7] = 1", IndexError, "-7.*5"),
    ("x[0, 0, 0]", IndexError, "too many"),
    ("x[::-1]", ValueError, "step"),
    ("x[x]", IndexError, "bool|int"),
    ("x[flags]", IndexError, "2.*3"),
    ("x[[0, 1], [0, 1, 2]]", IndexError, "2.*3"),
    ("x[:, n]", IndexError, "7.*5"),
    ("x[:, -n]", IndexError, "-7.*5"),
    ("x[:, n] = -1", IndexError, "7.*5"),
    ("x[:0][n * 0]", IndexError, "0"),
    ("x[lib.tensor([2**62])]", IndexError, str(2**62)),
    ("x[lib.tensor([-(2**63)])] = 0", IndexError, str(2**63)),
    ("x.index_select(0, n[2:])", IndexError, "7"),
    ("x.gather(1, -n[None])", RuntimeError, "-4|-7"),
    ("x.scatter_(1, n[None], -1.0)", RuntimeError, "7.*5"),
    ("big[past_end]", IndexError, str(LARGE)),
    ("big[past_end] = -1", IndexError, str(LARGE)),
    ("big.index_put_((past_end,), lib.ones(()), True)", IndexError, str(LARGE)),
    ("big.scatter_add_(0, past_end, big + 1)", RuntimeError, str(LARGE)),
    ("big.index_add_(0, past_end, big + 1)", IndexError, str(LARGE)),
    ("lib.gather(big + 1, 0, past_end, out=big)", RuntimeError, str(LARGE)),
    ("x.repeat_interleave(-n, 0)", RuntimeError, "negative"),
    # Strides
    ("x.as_strided((4, 4), (4, 1))", RuntimeError, "4, 4"),
    ("x.as_strided((2,), (1,), 14)", RuntimeError, "14"),
    ("x.as_strided((2,), (-1,), 7)", RuntimeError, "-1"),
    ("x.as_strided((2,), (1,), -7)", RuntimeError, "-7"),
    ("x.as_strided((5,), (2**62,))", RuntimeError, str(2**62)),
    ("x.as_strided((15,), (1,)), x[1:].as_strided((15,), (1,))", RuntimeError, "15"),
    (
        "x.view(-1)[:2].as_strided((9,), (1,)), x.view(-1)[9:11].as_strided((9,), (1,))",
        RuntimeError,
        "9",
    ),
    (
        "x.as_strided((3, 5), (5, 1)), x[:2].clone().as_strided((3, 5), (5, 1))",
        RuntimeError,
        "3, 5",
    ),
    # Sizes
    ("lib.gradient(x[0, 0], dim=0)", IndexError, "dimension"),
    ("x.tensor_split(2**62)", RuntimeError, str(2**62)),
    ("x[:0].chunk(2**62)", RuntimeError, str(2**62)),
    ("x.expand(2**50, 3, 5).split(1)", RuntimeError, str(2**50)),
    ("lib.nn.functional.pad(x, (2**62, 0), 'replicate')", RuntimeError, str(2**62 + 5)),
    ("lib.nn.functional.adaptive_max_pool1d(x, 2**62)", RuntimeError, str(2**62)),
    ("lib.zeros(-7)", RuntimeError, "-7"),
    ("lib.empty(2**40, 2**40)", RuntimeError, str(2**40)),
    ("lib.empty(2**55)", RuntimeError, str(2**57)),
    ("x.expand(2**50, 3, 5) + 1", RuntimeError, str(60 * 2**50)),
    ("x.resize_(2**55)", RuntimeError, str(2**57)),
    ("lib.arange(0, 7, 0)", RuntimeError, "step"),
    ("lib.arange(0, float('inf'))", RuntimeError, "inf"),
    ("lib.linspace(0, 1, -7)", RuntimeError, "negative"),
    # Integer division by zero
    ("n // 0", RuntimeError, "ZeroDivisionError"),
    ("7 % n", RuntimeError, "ZeroDivisionError"),
    ("n.fmod(n)", RuntimeError, "ZeroDivisionError"),
    ("n.div_(n.clone(), rounding_mode='trunc')", RuntimeError, "ZeroDivisionError"),
    ("counting //= down_to_zero", RuntimeError, "ZeroDivisionError"),
    ("lib.remainder(past_end, down_to_zero, out=counting)", RuntimeError, "ZeroDivisionError"),
    # Writes that overlap
    ("x[0].expand(3, 5).add_(1)", RuntimeError, "memory location"),
    ("x[0].expand(3, 5).copy_(x + 1)", RuntimeError, "memory location"),
    ("x[0].expand(3, 5).uniform_()", RuntimeError, "memory location"),
    ("lib.neg(x + 1, out=x[0].expand(3, 5))", RuntimeError, "memory location"),
    ("big[1:].add_(big[:-1])", RuntimeError, "memory location"),
    # Random numbers
    ("x.uniform_(7, 1)", RuntimeError, "7"),
    ("x.normal_(0, -7)", RuntimeError, "-7"),
    ("lib.randint(7, 7, (1,))", RuntimeError, "7"),
    ("lib.bernoulli(x)", RuntimeError, "1"),
    ("lib.multinomial(x, 7)", RuntimeError, "replacement"),
    ("lib.multinomial(-x, 1)", RuntimeError, "0|negative"),
    ("lib.set_num_threads(-7)", RuntimeError, "-7"),
]
each_statement = pytest.mark.parametrize(
    ("statement", "error", "pattern"), BAD, ids=[b[0] for b in BAD]
)


@each_statement
def test_is_refused_and_changes_nothing(statement, error, pattern):
    names = namespace(nbgrad)
    before = {name: values(each) for name, each in names.items() if nbgrad.is_tensor(each)}
    for _ in range(2):  # the second attempt may find a plan that the first left
        with pytest.raises(error, match=pattern):
            exec(statement, names)
    for name, original in before.items():
        assert_equal(names[name], original, f"{name} changed")


@each_statement
def test_torch_raises_the_same_type(statement, error, pattern, torch):
    with pytest.raises(error):
        exec(statement, namespace(torch))


@pytest.mark.parametrize(
    "statement",
    [
        "x.mul_(-1)",
        "x[1:].t().zero_()",
        "x.detach().fill_(7)",
        "x.data.add_(1)",
        "x.as_strided((1,), (1,)).fill_(7)",
        "x[0] = 7",
        "x[[0]] = 7",
        "x[x > 0] = 7",
        "x.cumsum_(0)",
        "x.normal_()",
        "x.addmm_(x + 1, x + 1)",
        "x.scatter_(0, lib.tensor([[0]]), 7.0)",
        "lib.neg(x + 1, out=x)",
        "lib.cat([x + 1], out=x)",
        "lib._foreach_add_([x], 1)",
        "x.resize_(2).fill_(7)",
    ],
)
@pytest.mark.host
def test_read_only_memory_is_never_written(statement):
    array = np.ones((2, 2))
    exec(statement, {"lib": nbgrad, "x": nbgrad.from_numpy(array.copy())})  # caches writable plans
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        exec(statement, {"lib": nbgrad, "x": nbgrad.from_numpy(array)})
    assert (array == 1).all()


@pytest.mark.host
def test_a_read_only_tensor_gives_writable_results_and_a_read_only_array():
    x = nbgrad.from_numpy(np.frombuffer(bytes(16)))
    assert (x + 1).add_(1).tolist() == x.clone().add_(2).tolist() == [2, 2]
    assert not x.numpy().flags.writeable


@pytest.mark.parametrize("shape", [(0, 4), (3, 4)])
def test_a_factory_refuses_a_tensor_that_would_change_its_shape(shape):
    with pytest.raises(RuntimeError, match=r"cannot be broadcast to \[4\]"):
        nbgrad.hamming_window(4, alpha=nbgrad.ones(shape))


def test_embedding_reads_its_options_before_it_shrinks_rows():
    weight = nbgrad.ones(2, 3)
    with pytest.raises(RuntimeError, match="ambiguous"):
        nbgrad.nn.functional.embedding(nbgrad.tensor([0]), weight, max_norm=0.5, sparse=weight)
    assert (weight == 1).all()


def test_a_write_to_overlapping_windows_is_refused_or_reads_the_old_values():
    x = nbgrad.zeros(LARGE)
    with contextlib.suppress(RuntimeError):
        x.unfold(0, 3, 1).add_(1)
    assert not x.any() or (x == 1).all()


def test_a_scatter_into_its_own_index_uses_the_old_positions():
    index = nbgrad.tensor([1, 2, 3, 0])
    assert index.scatter_(0, index, 2**40).tolist() == [2**40] * 4


def test_a_view_stays_valid_when_its_base_is_resized():
    base = nbgrad.arange(float(LARGE))
    tail = base[-2:]
    base.resize_(0).resize_(3 * LARGE)
    nbgrad.zeros(LARGE)
    assert tail.tolist() == [LARGE - 2, LARGE - 1]
