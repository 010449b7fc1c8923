import collections
import multiprocessing
import os
import random
import signal
import socket
import time
from pathlib import Path

import numpy as np
import processes
import pytest
from helpers import cases

import nbgrad
from nbgrad.utils import data
from nbgrad.utils.data import DataLoader, workers

Point = collections.namedtuple("Point", "x y")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(autouse=True)
def forks_by_default():
    """Most datasets here are local, which the other start methods cannot pickle."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


class Computed(data.Dataset):
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def stream_in(lib):
    class Stream(lib.utils.data.IterableDataset):
        def __len__(self):
            return 7

        def __iter__(self):
            info = lib.utils.data.get_worker_info()
            return iter(range(7) if info is None else range(10 * info.id, 13 * info.id + 2))

    return Stream()


def described(value):
    if hasattr(value, "tolist"):
        return str(value.dtype).rpartition(".")[2], value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    return (type(value), [*map(described, value)]) if isinstance(value, (list, tuple)) else value


def flat(loader):
    return [index for batch in loader for index in batch.tolist()]


def pairs(lib):
    return lib.utils.data.TensorDataset(lib.arange(14.0).view(2, 7).t(), lib.arange(7))


def mixed(index):
    return {
        "point": Point(index, index / 2),
        "tuple": (np.float32(index), np.full(2, index, np.int16), index > 2),
        "names": ["a", b"b"],
        "ordered": collections.OrderedDict(a=index),
    }


# From a library and its `utils.data`.
LOADERS = {
    "tensors": lambda lib, d: d.DataLoader(pairs(lib), 3),
    "drop last": lambda lib, d: d.DataLoader(pairs(lib), 3, drop_last=True),
    "subsets": lambda lib, d: d.DataLoader(
        d.Subset(d.Subset(pairs(lib), lib.tensor([6, -2, 0, 3])), [3, 1, 0]), 2
    ),
    "joined": lambda lib, d: d.DataLoader(pairs(lib) + d.Subset(pairs(lib), range(2)), 4),
    "structures": lambda lib, d: d.DataLoader(Computed(mixed), 3),
    "unbatched": lambda lib, d: d.DataLoader(Computed(mixed), None),
    "batch sampler": lambda lib, d: d.DataLoader(pairs(lib), batch_sampler=[[1, 0], [np.int8(5)]]),
    "lists as indices": lambda lib, d: d.DataLoader(pairs(lib), 2, sampler=[[1, 0], [5, 5]]),
    "collate": lambda lib, d: d.DataLoader(pairs(lib), 4, collate_fn=len),
    "stream": lambda lib, d: d.DataLoader(stream_in(lib) + stream_in(lib), 4),
    "workers": lambda lib, d: d.DataLoader(Computed(mixed), 3, num_workers=2),
    "split stream": lambda lib, d: d.DataLoader(stream_in(lib), 2, num_workers=2, drop_last=True),
}


@cases("build", LOADERS)
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.host
def test_matches_torch(build, torch):
    ours, theirs = (build(lib, lib.utils.data) for lib in (nbgrad, torch))
    assert len(ours) == len(theirs) and [*map(described, ours)] == [*map(described, theirs)]


def test_tensors_are_indexed_once_per_batch(monkeypatch, device):
    calls, getitem = [], nbgrad.Tensor.__getitem__
    part, _ = data.random_split(pairs(nbgrad), [6, 1])
    monkeypatch.setattr(nbgrad.Tensor, "__getitem__", lambda *a: calls.append(1) or getitem(*a))
    batches = list(DataLoader(part, 3, shuffle=True))
    assert len(calls) == 4
    assert sorted(flat(labels for _, labels in batches)) == sorted(part.indices)
    for x, labels in batches:
        assert x.is_contiguous() and str(x.device) == device and x[:, 0].tolist() == labels.tolist()


def test_overridden_indexing_is_respected():
    class Negated(data.TensorDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)[0]

    class Doubled(data.Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[1]

    class InBulk(Computed):
        def __getitems__(self, indices):
            return [sum(indices)]

    assert flat(DataLoader(data.Subset(Negated(nbgrad.arange(3)), [2, 1]), 2)) == [-2, -1]
    assert flat(DataLoader(Doubled(pairs(nbgrad), [2, 1]), 2)) == [4, 2]
    assert flat(DataLoader(data.Subset(InBulk(None), [2, 1]), 2)) == [3]


def test_samplers():
    assert sorted(data.SubsetRandomSampler([5, 9, 7])) == [5, 7, 9]
    drawn = list(data.RandomSampler(range(4), num_samples=10))
    assert len(drawn) == 10 and sorted(drawn[:4]) == sorted(drawn[4:8]) == [0, 1, 2, 3]
    counts = collections.Counter(data.RandomSampler(range(2), True, 5000))
    assert counts.total() == 5000 and 2350 < counts[0] < 2650
    counts = collections.Counter(data.WeightedRandomSampler([1, 0, 3], 1000))
    assert counts[1] == 0 and 700 < counts[2] < 800


def test_random_split():
    first, second = (data.random_split(range(9), [0.5, 0.5], nbgrad.Generator()) for _ in range(2))
    assert list(first[0]) == list(second[0]) != [0, 1, 2, 3, 4]
    assert len(first[0]) == 5 and sorted([*first[0], *first[1]]) == list(range(9))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DataLoader([1], 0), ValueError, "batch_size"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), ValueError, "shuffle"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), ValueError, "batch_size"),
        (lambda: DataLoader([1], persistent_workers=True), ValueError, "num_workers=0"),
        (lambda: DataLoader([], shuffle=True), ValueError, "num_samples"),
        (lambda: DataLoader(stream_in(nbgrad), shuffle=True), ValueError, "IterableDataset"),
        (lambda: setattr(DataLoader([1]), "batch_size", 2), ValueError, "batch_size"),
        (lambda: list(DataLoader(pairs(nbgrad), sampler=[7])), IndexError, "7"),
        (lambda: data.default_collate([[1], [1, 2]]), RuntimeError, "equal size"),
        (lambda: data.default_collate([np.ones(1), np.ones(2)]), RuntimeError, "equal size"),
        (lambda: data.default_collate([None]), TypeError, "NoneType"),
        (lambda: data.random_split(range(3), [1, 1]), ValueError, "Sum of input lengths"),
        (lambda: data.TensorDataset(nbgrad.ones(1), nbgrad.ones(2)), AssertionError, "mismatch"),
        (lambda: data.ConcatDataset([[1], [2]])[2], IndexError, "2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_compile_follows_a_dataset():
    part, batches = data.Subset([10.0, 20.0], [0]), iter(DataLoader(range(4)))
    first = nbgrad.compile(lambda: nbgrad.ones(()) * part[0], fullgraph=True)
    assert first().item() == 10
    part.indices = [1]
    assert first().item() == 20
    take = nbgrad.compile(lambda: next(batches) + 1)
    assert [take().item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.host
class TestWorkers:
    @pytest.fixture(autouse=True)
    def leaves_nothing_behind(self, monkeypatch):
        monkeypatch.setattr(workers, "_GRACE", 0.2)
        yield
        assert not multiprocessing.active_children()

    def test_the_order_does_not_depend_on_their_number(self):
        def epochs(**options):
            nbgrad.manual_seed(0)
            slow = Computed(lambda i: time.sleep(0.02 * (i == 3)) or i, 20)
            loader = DataLoader(slow, 3, shuffle=True, **options)
            return flat(loader), flat(loader)

        first, second = expected = epochs()
        assert first != second and sorted(first) == list(range(20))
        assert epochs(num_workers=3) == epochs(num_workers=2, persistent_workers=True) == expected

    def test_out_of_order(self):
        others_came = multiprocessing.Event()
        held_up = Computed(lambda i: (i or others_came.wait(30)) and i, 6)
        batches = iter(DataLoader(held_up, num_workers=2, in_order=False))
        assert [next(batches).item() for _ in range(4)] == [1, 3, 4, 5]
        others_came.set()
        assert len(list(batches)) == 2

    def test_each_has_its_own_seed(self):
        def sample(index):
            info = data.get_worker_info()
            assert (info.id, info.num_workers, info.dataset.mark) == (index, 2, index)
            assert info.seed == nbgrad.initial_seed()
            return random.random(), np.random.rand(), nbgrad.rand(()).item()

        def prepare(number):
            data.get_worker_info().dataset.mark = number

        def epoch():
            loader = DataLoader(Computed(sample, 2), None, num_workers=2, worker_init_fn=prepare)
            return [number for numbers in loader for number in numbers]

        first, second = epoch(), epoch()
        nbgrad.manual_seed(0)
        assert len({*first, *second}) == 12 and epoch() == first and data.get_worker_info() is None

    @pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
    def test_large_batches_arrive_whole(self, method):
        x = nbgrad.randn(6, 50_000)
        dataset = data.TensorDataset(x, x.bfloat16(), nbgrad.arange(6))
        batches = list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method))
        for parts, whole in zip(zip(*batches), dataset.tensors, strict=True):
            assert nbgrad.cat([part.add_(0) for part in parts]).equal(whole)

    def test_a_default_timeout_for_sockets_does_no_harm(self):
        socket.setdefaulttimeout(1e-6)
        try:
            loader = DataLoader(Computed(lambda i: np.ones(9000)), num_workers=1)
            assert sum(batch.sum().item() for batch in loader) == 8 * 9000
        finally:
            socket.setdefaulttimeout(None)

    def test_streams_start_afresh_in_persistent_workers(self):
        loader = DataLoader(stream_in(nbgrad), 2, num_workers=2, persistent_workers=True)
        next(iter(loader))
        before = {child.pid for child in multiprocessing.active_children()}
        assert flat(loader) == flat(loader) == [0, 1, 10, 11, 12, 13, 14]
        assert {child.pid for child in multiprocessing.active_children()} == before

    def test_an_exception_comes_in_its_turn(self):
        batches = iter(DataLoader(Computed(lambda i: 6 // (i - 1), 3), num_workers=2))
        assert next(batches).item() == -6
        with pytest.raises(ZeroDivisionError, match=r"(?s)worker process 1.*in <lambda>"):
            next(batches)
        assert flat(batches) == [6]

    def test_what_cannot_be_pickled_is_reported(self):
        class Local(Exception):
            pass

        def fail(_):
            raise Local("the cause")

        for options in ({"worker_init_fn": fail}, {"collate_fn": fail}):
            with pytest.raises(RuntimeError, match="Local: the cause"):
                list(DataLoader([1], num_workers=1, **options))
        with pytest.raises(Exception, match=r"(?i)pickle|local object"):
            list(DataLoader([fail], None, num_workers=1))

    @pytest.mark.parametrize(
        ("die", "message"),
        [
            (lambda: os._exit(3), "exit code 3"),
            (lambda: signal.raise_signal(signal.SIGTERM), "signal 15"),
        ],
    )
    def test_a_death_is_reported(self, die, message):
        loader = DataLoader(Computed(lambda i: die() if i == 3 else i), num_workers=2)
        with pytest.raises(RuntimeError, match=f"exited unexpectedly with {message}"):
            list(loader)

    def test_timeout(self):
        with pytest.raises(RuntimeError, match="timed out"):
            list(DataLoader(Computed(lambda i: time.sleep(60)), num_workers=1, timeout=0.05))

    def test_large_requests_and_answers_do_not_block_each_other(self):
        loader = DataLoader(range(800_000), 100_000, num_workers=1, collate_fn=str, timeout=30)
        assert len(list(loader)) == 8

    @pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts open files in /proc")
    def test_an_early_break_leaves_nothing(self):
        dataset = Computed(lambda i: time.sleep(60 * (i == 3)) or np.ones(100_000), 100)
        before = len(os.listdir("/proc/self/fd"))
        for _ in DataLoader(dataset, num_workers=2):
            break
        assert not multiprocessing.active_children()
        assert len(os.listdir("/proc/self/fd")) <= before

    @pytest.mark.parametrize("ending", ["return", "crash"])
    def test_they_end_with_their_parent(self, ending):
        def scenario():
            import os

            loader = nbgrad.utils.data.DataLoader(range(99), num_workers=2, persistent_workers=True)
            nbgrad.kept = iter(loader)
            print(next(nbgrad.kept).item(), flush=True)
            if os.environ["ENDING"] == "crash":
                os._exit(0)

        # This waits for the end of the output, which the workers share.
        assert processes.run(scenario, ENDING=ending) == "0"
