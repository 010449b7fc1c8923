"""Long runs for `test_scale`, each meant for an interpreter of its own. They assert as they go."""

import functools
import gc
import mmap
import statistics
import sys
import time
from pathlib import Path

import nbgrad
from nbgrad import nn
from nbgrad.backends.cpu import memory
from nbgrad.graph import plans
from nbgrad.kernels.cpu import jit

F = nn.functional

TIMED_FROM = 100_000  # steps; a shorter run is too noisy for its times to mean anything


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def in_stretches(step, count, stretches):
    """The processor time of each stretch of steps, then Python's blocks and resident bytes."""
    rows = []
    for stretch in range(stretches):
        start = time.thread_time()
        for number in range(stretch * count // stretches, (stretch + 1) * count // stretches):
            step(number)
        rows.append((time.thread_time() - start, sys.getallocatedblocks(), resident_bytes()))
    return zip(*rows)


def check_steady(seconds, count):
    """If each step cost more than the last, the final third would take five times the first."""
    if count < TIMED_FROM:
        return
    third = len(seconds) // 3
    assert statistics.median(seconds[-third:]) < 3 * statistics.median(seconds[:third]), seconds


def long_vector(length):
    """No more than three tensors of ``length`` bytes exist at once."""
    uint8, last, rows = nbgrad.uint8, length - 1, length // 1024
    x = nbgrad.ones(length, dtype=uint8)
    x[last] = 7
    assert x.sum() == length + 6 and x.count_nonzero() == length
    assert x.argmax() == last and x.max(0).indices == last
    assert (x + x)[-2:].tolist() == [2, 14]
    assert x.flip(0)[:2].tolist() == [7, 1]
    assert x.roll(1)[:2].tolist() == [7, 1]
    assert nbgrad.cat([x[:5], x])[-2:].tolist() == [1, 7]
    assert x.cumsum(0, dtype=uint8)[last] == (length + 6) % 256
    assert nbgrad.where(x > 1, x, 0)[-2:].tolist() == [0, 7]
    assert nbgrad.compile(lambda x: (x * 3).amax())(x) == 21
    matrix = x.view(rows, 1024)
    assert matrix.sum(1)[-2:].tolist() == [1024, 1030]
    assert matrix.sum(0)[-2:].tolist() == [rows, rows + 6]
    assert matrix.t().contiguous()[-1, -2:].tolist() == [1, 7]
    assert matrix[nbgrad.tensor([rows - 1], dtype=nbgrad.int32)][0, -1] == 7
    assert (matrix @ matrix[0])[-2:].tolist() == [0, 6]
    assert matrix.tril(1024 - rows)[-2:, -1].tolist() == [0, 7]
    ends = nbgrad.tensor([0, last])
    assert x.gather(0, ends).tolist() == x[ends].tolist() == [1, 7]
    assert x.index_add_(0, ends, x[ends])[last] == 14
    assert (x > 1).nonzero().tolist() == [[0], [last]]
    assert x[x > 1].tolist() == [2, 14]
    x.random_(1, 256)
    assert x.all() and not x[:64].equal(x[length - 2**16 :][:64])
    assert x.numpy()[last] == x[last].item()


def deep_graph(depth):
    x, one = (nbgrad.ones(1, dtype=nbgrad.float64, requires_grad=True) for _ in range(2))
    steps = [lambda y: y * one, lambda y: y + 1, lambda y: y[:], lambda y: y.neg().neg_()]

    def chain(length):
        y = x
        for number in range(length):
            y = steps[number % 4](y)
        return y

    def measure(length):
        gc.collect()
        before, start = sys.getallocatedblocks(), time.thread_time()
        y = chain(length)
        blocks = sys.getallocatedblocks() - before
        (slope,) = nbgrad.autograd.grad(y, x, retain_graph=True)
        x.grad = one.grad = None
        y.backward()
        turns = length // 4
        assert (slope.item(), x.grad.item(), one.grad.item()) == (1, 1, turns * (turns + 1) / 2)
        del y
        assert sys.getallocatedblocks() - before < 5000 or length == 40, "the graph is still there"
        return (time.thread_time() - start) / length, blocks / length

    measure(40)
    (short_time, short_blocks), (time_taken, blocks) = measure(depth // 10), measure(depth)
    assert blocks < 1.1 * short_blocks
    assert depth < TIMED_FROM or time_taken < 4 * short_time
    chain(depth)  # dropped with all that it saved, which must not recurse
    print(f"{time_taken * 1e6:.1f} us and {blocks:.1f} blocks an operator")


def many_shapes(count, plan_limit):
    """Memory levels off, and all that it holds is in the caches that have limits."""
    plans.PLAN_LIMIT = plan_limit
    weight, kernel = nbgrad.ones(1, requires_grad=True), nbgrad.ones(1, 1, 3)
    compiled = nbgrad.compile(lambda x: x.sum())
    rarely = [
        lambda x: x.softmax(1).sum().backward(),
        lambda x: x.detach() @ x.detach().t(),
        lambda x: nbgrad.einsum("ij->j", x),
        lambda x: F.conv1d(x[:, None], kernel),
        lambda x: F.max_pool1d(x, 2),
        lambda x: nbgrad.vmap(nbgrad.sum)(x),
        lambda x: compiled(x.detach()),
    ]

    def step(number):
        # An odd multiplier visits each of the 2^17 shapes once, large and small ones mixed.
        rows, columns = (17 + each for each in divmod(number * 40_503 % 2**17, 512))
        x = nbgrad.ones(rows, columns) * weight
        if number % 50 == 0:
            rarely[number // 50 % len(rarely)](x)
        else:
            assert x.detach().sum().item() == rows * columns

    def held_for_good():
        nonlocal compiled
        compiled = nbgrad.compile(compiled.__wrapped__)  # without its traces, of which it keeps 64
        plans.clear_plans()
        for each in gc.get_objects():
            if type(each) is functools._lru_cache_wrapper and each.cache_info().maxsize:
                each.cache_clear()
        gc.collect()
        gc.collect()  # what a weak table let go in the first
        memory._pool.empty()
        sys._clear_internal_caches()  # Python's holds up to 4096 of the names that NumPy looks up
        return sys.getallocatedblocks(), len(jit._linked)

    warm_up = max(count // 10, 700)
    in_stretches(lambda number: step(count + number), warm_up, 1)
    blocks, kernels = held_for_good()
    seconds, _, resident = in_stretches(step, count, 10)
    check_steady(seconds, count)
    assert sum(len(each.table) for each in plans._all_plans) <= plan_limit
    assert max(resident[5:]) < 1.25 * max(resident[:5]), resident
    blocks_after, kernels_after = held_for_good()
    print([each >> 20 for each in resident], "MB;", blocks_after - blocks, "blocks;", seconds)
    gained = blocks_after - blocks, kernels_after - kernels
    assert gained[1] < 30 and gained[0] < 1000 + 200 * gained[1], gained


def training(count, compiled):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = nbgrad.optim.Adam(model.parameters(), lr=0.01)
    schedule = nbgrad.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)
    data = nbgrad.randn(64, 4)
    targets = data.sum(1, keepdim=True)

    def loss_of(x, y):
        return F.mse_loss(model(x), y)

    def update(x, y, loss_of=loss_of):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()

    fused_loss = nbgrad.compile(loss_of, fullgraph=True)
    run = {
        "nothing": update,
        "loss": lambda x, y: update(x, y, fused_loss),
        "step": nbgrad.compile(update, fullgraph=True),
    }[compiled]

    def step(number):
        batch = slice(number % 4 * 16, number % 4 * 16 + 16)
        run(data[batch], targets[batch])
        schedule.step()

    gc.disable()  # so that a cycle counts as a leak
    seconds, blocks, resident = in_stretches(step, count, 10)
    assert loss_of(data, targets) < 0.01
    check_steady(seconds[1:], count)
    assert blocks[-1] - blocks[2] < 200, blocks
    assert resident[-1] - resident[2] < 1 << 20, resident
    print(blocks[-1] - blocks[2], "blocks,", resident[-1] - resident[2], "bytes")
