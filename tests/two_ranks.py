"""Scenarios that both ranks of a job run, for test_distributed.py. One job takes several.

mpiexec -n 2 python tests/two_ranks.py DEVICE SCENARIO...
"""

import copy
import os
import re
import runpy
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import nbgrad
import nbgrad.distributed as dist
from nbgrad import nn
from nbgrad.backends.cpu import blas
from nbgrad.distributed import ReduceOp
from nbgrad.distributed.world import World
from nbgrad.jit.tracer import Tracer
from nbgrad.kernels.cpu.pool import available_cores
from nbgrad.nn.parallel import DistributedDataParallel

ROOT = Path(__file__).parents[1]
PASSING = []  # the names of those that can share a job


def passing(scenario):
    PASSING.append(scenario.__name__)
    return scenario


def spy(patch, owner, method):
    """A list that gains the first argument of each call."""
    seen, original = [], getattr(owner, method)
    patch.setattr(owner, method, lambda self, *args: seen.append(args[0]) or original(self, *args))
    return seen


def assert_same(actual, expected):
    np.testing.assert_allclose(actual.tolist(), expected.tolist(), rtol=0, atol=1e-13)


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_same(ours.grad, theirs.grad)


def batch(seed, rank=None):
    """A rank's half, or the whole."""
    rows = np.random.default_rng(seed).normal(size=(2, 6, 6))
    return nbgrad.tensor(rows.reshape(12, 6) if rank is None else rows[rank])


class Branches(nn.Module):
    """Applies the weights that it is told to use."""

    def __init__(self, seed):
        super().__init__()
        rows = np.random.default_rng(seed).normal(size=(3, 6))
        self.weights = nn.ParameterList([nn.Parameter(nbgrad.tensor(row)) for row in rows])

    def forward(self, x, used=(0, 1, 2)):
        for index in used:
            x = x + x * self.weights[index]
        return x


def loss_of(model, x, *args):
    y = model(x, *args)
    return (y * y).mean()


def pair(rank, **options):
    """A parallel model that started differently on each rank, and one process's equal."""
    return DistributedDataParallel(Branches(rank), **options), Branches(0)


@passing
def cores_are_shared(rank, patch):
    assert (dist.get_world_size(), dist.get_node_local_rank()) == (2, rank)
    share = max(1, len(available_cores()) // 2)
    assert nbgrad.get_num_threads() == share
    assert all(each.get_num_threads() <= share for each in blas.controllers())


@passing
def reductions_match_numpy(rank, patch):
    exact = {ReduceOp.SUM: np.add, ReduceOp.PRODUCT: np.multiply}
    ordered = {ReduceOp.MIN: np.minimum, ReduceOp.MAX: np.maximum}
    bitwise = {ReduceOp.BAND: np.bitwise_and, ReduceOp.BOR: np.bitwise_or}
    bitwise[ReduceOp.BXOR] = np.bitwise_xor
    mean = {ReduceOp.AVG: lambda a, b: (a + b) / 2}
    for values, ops in [
        (np.array([[1.5, np.nan, -2, -np.inf], [4, 1, np.nan, 3]]), exact | ordered | mean),
        (np.array([[2**60 + 1, -3, 6], [2, 5, -7]]), exact | ordered | bitwise),
        (np.array([[200, 1, 7], [100, 255, 9]], np.uint8), exact | ordered),
        (np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool), exact | ordered | bitwise),
        (np.array([[1 + 2j, 3], [2 - 1j, 1j]]), exact),
        (
            np.array([[60000, 1], [50000, 2]], np.float16),
            {ReduceOp.AVG: lambda a, b: a / 2 + b / 2},
        ),
    ]:
        for op, reference in ops.items():
            x = nbgrad.tensor(values[rank])
            dist.all_reduce(x, op)
            np.testing.assert_array_equal(x.tolist(), reference(*values), f"{op} {values.dtype}")


@passing
def any_layout_travels(rank, patch):
    grid = np.arange(12.0).reshape(3, 4)
    x = nbgrad.tensor(grid * (rank + 1))
    assert dist.all_reduce(x.T[::2], async_op=True).wait()
    assert x[:, ::2].tolist() == (grid[:, ::2] * 3).tolist()
    assert x[:, 1::2].tolist() == (grid[:, 1::2] * (rank + 1)).tolist()
    dist.broadcast(x[:, 1], src=1)
    assert x[:, 1].tolist() == [2, 10, 18]
    for own in (nbgrad.tensor(rank + 0.5, dtype=nbgrad.bfloat16), nbgrad.empty(0, 3), x[1, 3]):
        every = [nbgrad.empty_like(own) for _ in range(2)]
        dist.all_gather(every, own)
        assert every[rank].tolist() == own.tolist()
    assert [each.item() for each in every] == [7, 14]
    elsewhere = nbgrad.tensor([rank + 1.0], device=f"mock:{rank}")
    dist.all_reduce(elsewhere)
    assert (elsewhere.item(), elsewhere.device.index) == (3, rank)


@passing
def bad_arguments_are_refused(rank, patch):
    x, messages = nbgrad.tensor([1.0, 2.0]), spy(patch, World, "agree")
    for call, error, text in [
        (lambda: dist.all_reduce([1.0]), TypeError, "must be Tensor"),
        (lambda: dist.all_reduce(x, "sum"), TypeError, "ReduceOp"),
        (lambda: dist.all_reduce(x, ReduceOp.BOR), RuntimeError, "BOR.*float64"),
        (lambda: dist.all_reduce(nbgrad.tensor(1), ReduceOp.AVG), RuntimeError, "AVG.*int64"),
        (lambda: dist.all_reduce(nbgrad.empty(2, device="meta")), RuntimeError, "meta"),
        (lambda: nbgrad.vmap(dist.all_reduce)(x), RuntimeError, "vmap"),
        (lambda: dist.broadcast(x, 2), ValueError, "0 to 1"),
        (lambda: dist.all_gather([x], x), ValueError, "each of the 2 ranks"),
        (lambda: dist.all_gather([x, x[:1]], x), ValueError, r"tensor_list\[1\]"),
        (lambda: dist.barrier(group=[0]), ValueError, "only process group"),
        (dist.init_process_group, ValueError, "twice"),
        (lambda: DistributedDataParallel(nn.Tanh()), RuntimeError, "requires a gradient"),
        (lambda: pair(rank, bucket_cap_mb=-1), ValueError, "bucket_cap_mb"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert not messages


@passing
def mismatches_raise_on_every_rank(rank, patch):
    x = nbgrad.tensor([1.0] * (2 + rank))
    with pytest.raises(RuntimeError, match=r"rank 0 is in all_reduce.*\[2\], but rank 1.*\[3\]"):
        dist.all_reduce(x)
    assert set(x.tolist()) == {1}
    with pytest.raises(RuntimeError, match="rank 1 is in barrier"):
        dist.barrier() if rank else dist.broadcast(x, 0)
    with pytest.raises(RuntimeError, match=r"only rank 1 has 0 \(.*\[3\].*same model"):
        DistributedDataParallel(nn.ParameterList([nn.Parameter(x)]))
    model, _ = pair(rank)
    with pytest.raises(RuntimeError, match=r"only rank 1 has weights.1.*find_unused_parameters"):
        loss_of(model, batch(0, rank), [rank]).backward()


@passing
def gradients_are_those_of_the_joined_batch(rank, patch):
    messages = spy(patch, World, "agree")
    for megabytes, count in ((None, 1), (96 / 2**20, 2), (0, 3)):
        for views in (False, True):
            model, reference = pair(rank, bucket_cap_mb=megabytes, gradient_as_bucket_view=views)
            for step in range(2):  # the second adds to the first
                earlier = model.module.weights[0].grad
                messages.clear()
                loss_of(model, batch(step, rank)).backward()
                loss_of(reference, batch(step)).backward()
                assert_same_gradients(model, reference)
                assert len(messages) == count
            assert (model.module.weights[0].grad is earlier) != views


@passing
def no_sync_defers_the_average(rank, patch):
    (model, reference), messages = pair(rank), spy(patch, World, "agree")
    with model.no_sync():
        loss_of(model, batch(0, rank)).backward()
    nbgrad.autograd.grad(loss_of(model, batch(0, rank)), list(model.parameters()))
    assert not messages
    loss_of(model, batch(1, rank), [0]).backward()  # the others' sums are averaged too
    (loss_of(reference, batch(0)) + loss_of(reference, batch(1), [0])).backward()
    assert_same_gradients(model, reference)


@passing
def unused_parameters_count_as_zero(rank, patch):
    uses = [0], [0, 1]
    for compiles in (False, True):
        model, reference = pair(rank, find_unused_parameters=True)

        @nbgrad.compile(disable=not compiles)
        def step(model, x):
            model.zero_grad()
            loss_of(model, x, uses[rank]).backward()

        for seed in range(2):
            step(model, batch(seed, rank))
        (sum(loss_of(reference, batch(1, each), uses[each]) for each in range(2)) / 2).backward()
        assert_same_gradients(model, reference)
        assert model.module.weights[2].grad is None


@passing
def a_rank_that_uses_no_parameter_keeps_in_step(rank, patch):
    def step(model, x, used):
        model.zero_grad()
        loss_of(model, x, used).backward()

    for run, wrap in ((step, None), (nbgrad.compile(step), None), (step, nbgrad.compile)):
        model, reference = pair(rank, find_unused_parameters=True)
        model = wrap(model) if wrap else model
        for seed, uses in enumerate([([0], []), ([], [0]), ([0], []), ([0], [])]):
            run(model, batch(seed, rank), uses[rank])
            reference.zero_grad()
            losses = [loss_of(reference, batch(seed, each), uses[each]) for each in range(2)]
            (sum(losses) / 2).backward()
            assert_same_gradients(model, reference)
        for _ in range(2):
            run(model, batch(0, rank), [])
            assert all(each.grad is None for each in model.parameters())
    model, _ = pair(rank)
    with pytest.raises(RuntimeError, match=r"only rank 1 has weights.0.*find_unused_parameters"):
        loss_of(model, batch(0, rank).requires_grad_(), [0] * rank).backward()
    assert not model.requires_grad_(False)(batch(0, rank)).requires_grad


@passing
def parameters_may_thaw_but_not_be_replaced(rank, patch):
    module, reference = Branches(rank), Branches(0)
    module.weights[0].requires_grad_(False)
    model = copy.deepcopy(DistributedDataParallel(module))
    model.requires_grad_(True)
    loss_of(model, batch(0, rank), [0]).backward()
    loss_of(reference, batch(0), [0]).backward()
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match="create_graph"):
        loss_of(model, batch(0, rank)).backward(create_graph=True)
    model.module.load_state_dict(reference.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"weights.0 would not be averaged"):
        model(batch(0, rank))
    if rank == 0:  # its wrapper has gone
        loss_of(module, batch(0)).backward()


class Remembering(Branches):
    def __init__(self, seed):
        super().__init__(seed)
        self.register_buffer("total", batch(seed, 0))
        self.register_buffer("mask", batch(7, 0))
        self.register_buffer("calls", nbgrad.tensor(seed))

    def forward(self, x):
        self.total.add_(x)
        self.calls.add_(1)
        return super().forward(x, [0]) * self.mask


@passing
def buffers_follow_the_first_rank(rank, patch):
    def step(model, x):
        losses = [loss_of(model, x) for _ in range(2)]
        for loss in losses:  # the second still needs the mask
            loss.backward()

    for run in (step, nbgrad.compile(step, fullgraph=True)):
        for broadcasts in (True, False)[: 2 if run is step else 1]:
            model = DistributedDataParallel(Remembering(rank), broadcast_buffers=broadcasts)
            for seed in range(2):
                model.zero_grad()
                run(model, batch(seed, rank))
            source = 0 if broadcasts else rank
            added = batch(0, source) + batch(1, source)
            assert_same(model.module.total, batch(0, 0) + added + added)
            assert model.module.calls.item() == 4
    if rank == 0:
        model(batch(0, 0))  # which does not wait for the other


@passing
def compiled_steps_average(rank, patch):
    def step(model, first, second):
        model.zero_grad()
        with model.no_sync():
            loss_of(model, first, [0]).backward()
        loss_of(model, second, [0]).backward()

    compiled, traces = nbgrad.compile(step, fullgraph=True), spy(patch, Tracer, "run")
    model, reference = pair(rank)
    messages = spy(patch, World, "agree")
    for seed in range(4):
        run = step if seed == rank else compiled  # so the ranks trace at different times
        run(model, batch(seed, rank), batch(9, rank))
        reference.zero_grad()
        (loss_of(reference, batch(seed), [0]) + loss_of(reference, batch(9), [0])).backward()
        assert_same_gradients(model, reference)
    assert (len(traces), len(messages)) == (1, 4)


@passing
def a_trace_follows_wrapping_and_no_sync(rank, patch):
    module, reference = Branches(0), Branches(0)

    @nbgrad.compile(fullgraph=True)
    def step(x):  # it has no way to the wrapper but through the parameters
        module.zero_grad()
        loss_of(module, x, [0]).backward()

    def check(seen):
        for _ in range(2):
            step(batch(0, rank))
            reference.zero_grad()
            loss_of(reference, seen, [0]).backward()
            assert_same_gradients(module, reference)

    check(batch(0, rank))
    model = DistributedDataParallel(module)
    check(batch(0))
    with model.no_sync():
        check(batch(0, rank))
    check(batch(0))


@passing
def compiled_modules_average(rank, patch):
    outside = nbgrad.compile(pair(rank)[0], fullgraph=True)
    inside = DistributedDataParallel(nbgrad.compile(Branches(rank), fullgraph=True))
    for model in (outside, inside):
        reference = Branches(0)
        for seed in range(2):
            loss_of(model, batch(seed, rank), [0]).backward()
            loss_of(reference, batch(seed), [0]).backward()
            assert_same_gradients(model, reference)


@passing
def compiled_collectives_run_once_and_in_order(rank, patch):
    y = nbgrad.tensor([1.0, 2.0, 3.0])

    def function(x, index):
        square = y * y  # its kernel also takes the last result, which draws that collective forward
        unread, early, late = x + 1, x + 2, x + 3
        dist.all_reduce(unread[:1])
        dist.all_reduce(early[:2])
        dist.broadcast(late, 0)
        return late + x[index], early, square, square + late

    x, messages = nbgrad.tensor([0.0, 10.0, 20.0]) + rank, spy(patch, World, "agree")
    compiled = nbgrad.compile(function, fullgraph=True) if rank else function
    for _ in range(3):
        late, early, square, total = compiled(x, nbgrad.tensor([1]))
        assert late.tolist() == [13 + rank, 23 + rank, 33 + rank]
        assert early.tolist() == [5, 25, 22 + rank]
        assert (total - square).tolist() == [3, 13, 23]
    with pytest.raises(IndexError):  # after the same collectives as in eager code
        compiled(x, nbgrad.tensor([3]))
    (nbgrad.explain(function) if rank else function)(x, nbgrad.tensor([1]))
    assert len(messages) == 3 * 5

    @nbgrad.compile
    def choose(x, index):
        dist.all_reduce(index)
        return x[index]

    for _ in range(2):
        assert choose(x, nbgrad.tensor([1])).item() == 20 + rank
    assert len(messages) == 3 * 5 + 2


@passing
def the_manual_runs(rank, patch):
    page = (ROOT / "docs" / "distributed.md").read_text("utf-8")
    dist.destroy_process_group()
    variables = {}
    for code in re.findall(r"^```py\n(.*?)^```", page, re.M | re.S):
        exec(code, variables)
    assert "count" in variables


# Each of these ends its job.


def raises(rank, patch):
    dist.destroy_process_group()
    dist.init_process_group(timeout=timedelta(seconds=0.2))
    try:
        dist.barrier() if rank == 1 else time.sleep(600)
    finally:
        dist.destroy_process_group()


def exits(rank, patch):
    sys.exit(0) if rank == 1 else dist.barrier()


def trains_and_is_killed(rank, patch):
    train = runpy.run_path(str(ROOT / "examples" / "data_parallel.py"))["train"]
    train(3, Path("eager"), compiles=False)
    train(3, Path("compiled"), compiles=True)
    steps, step = [], nbgrad.optim.Adam.step

    def fatal_step(optimizer):
        steps.append(step(optimizer))
        if rank == 1 and len(steps) == 24:  # halfway through the second epoch
            os.kill(os.getpid(), signal.SIGKILL)

    patch.setattr(nbgrad.optim.Adam, "step", fatal_step)
    train(3, Path("killed"), compiles=False)


if __name__ == "__main__":
    nbgrad.testing.register_mock_device("mock", count=2)
    nbgrad.set_default_device(sys.argv[1])
    nbgrad.set_default_dtype(nbgrad.float64)
    dist.init_process_group()
    for name in sys.argv[2:]:
        with pytest.MonkeyPatch.context() as patch:
            globals()[name](dist.get_rank(), patch)
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", name, flush=True)
