"""Native code that runs a grid of tiles, on the calling thread or across the pool.

A job is cut into parts, and a thread owns a part once it has swapped that part's claim word from
the job's epoch to zero. Each thread starts on its own share, which keeps data in the same core's
cache from one kernel to the next, and then takes what others have not reached. So the caller
never waits for a worker to wake, and a worker that is late for one job cannot claim from another.
"""

from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.intrinsics import (
    atomic_add,
    atomic_read,
    atomic_replace,
    c_function,
    call_kernel,
    export_to_c,
    native,
    pause,
    publish,
    stack_space,
    words,
)

SPINS = 16_000  # about a third of a millisecond: long enough to span the Python between kernels
NAP_MICROSECONDS = 20

# CPython's portable threads and locks, none of which needs the GIL.
start_thread = c_function("PyThread_start_new_thread")
new_lock = c_function("PyThread_allocate_lock")
acquire = c_function("PyThread_acquire_lock", "int")
acquire_within = c_function("PyThread_acquire_lock_timed", "int")
release = c_function("PyThread_release_lock")


@native
def run_tiles(grid_at: int, pointers_at: int, start: int, stop: int) -> int:
    grid, origin = words(grid_at), words(pointers_at)
    count, dims = grid[t.OPERAND_COUNT], grid[t.DIM_COUNT]
    record = count + 1
    parameters = grid_at + 8 * (t.GRID_HEADER + dims * record)
    current_at = stack_space(count + dims)
    current, index = words(current_at), words(current_at + 8 * count)
    rest = start
    for dim in range(dims):
        size = grid[t.GRID_HEADER + dim * record]
        index[dim] = rest % size
        rest //= size
    column_dim, row_dim = grid[t.COLUMN_DIM], grid[t.ROW_DIM]
    last_column = grid[t.GRID_HEADER + column_dim * record] - 1
    last_row = grid[t.GRID_HEADER + row_dim * record] - 1
    failed = 0
    for _ in range(start, stop):
        for operand in range(count):
            address = origin[operand]
            for dim in range(dims):
                address += index[dim] * grid[t.GRID_HEADER + dim * record + 1 + operand]
            current[operand] = address
        columns = grid[t.LAST_COLUMNS if index[column_dim] == last_column else t.TILE_COLUMNS]
        rows = grid[t.LAST_ROWS if index[row_dim] == last_row else t.TILE_ROWS]
        failed |= call_kernel(grid[t.KERNEL], current_at, parameters, rows, columns)
        for dim in range(dims):
            index[dim] += 1
            if index[dim] < grid[t.GRID_HEADER + dim * record]:
                break
            index[dim] = 0
    return failed


@native
def take_parts(pool_at: int, rank: int, epoch: int) -> None:
    pool = words(pool_at)
    threads, each = pool[t.JOB_THREADS], pool[t.JOB_PARTS]
    for turn in range(threads):
        owner = (rank + turn) % threads
        for step in range(each):
            # Jobs alternate in direction, so that each starts on what the last left in the cache.
            # A thief starts from the other end.
            part = step if (turn == 0) == (epoch % 2 == 0) else each - 1 - step
            claim = pool_at + 8 * (t.CLAIMS + owner * t.LINE + part)
            if atomic_read(claim) == epoch and atomic_replace(claim, epoch, 0):
                grid_at = pool[t.JOB_GRID]
                tiles, parts = words(grid_at)[t.TILE_COUNT], threads * each
                number = owner * each + part
                start, stop = tiles * number // parts, tiles * (number + 1) // parts
                if run_tiles(grid_at, pool[t.JOB_POINTERS], start, stop):
                    pool[t.FAILED] = 1
                atomic_add(pool_at + 8 * t.UNFINISHED, -1)


def serve(mailbox_at: int) -> int:
    """A worker's life: spin for a job, and sleep on its bell when none comes."""
    export_to_c()
    mailbox = words(mailbox_at)
    pool_at, rank, asleep = mailbox[t.POOL], mailbox[t.RANK], mailbox_at + 8 * t.ASLEEP
    seen = spins = 0
    while rank:
        epoch = atomic_read(pool_at + 8 * t.EPOCH)
        if epoch != seen and rank < words(pool_at)[t.JOB_THREADS]:
            take_parts(pool_at, rank, epoch)
            spins = 0
        elif spins < SPINS:
            spins += 1
            pause()
        else:
            atomic_add(asleep, 1)
            if atomic_read(pool_at + 8 * t.EPOCH) == epoch or not atomic_replace(asleep, 1, 0):
                acquire(mailbox[t.BELL], 1)
            spins = 0
        seen = epoch
    return 0


@native
def start_workers(pool_at: int, threads: int) -> int:
    """Bring the pool up to ``threads``, the caller included, or as near as the system allows."""
    pool = words(pool_at)
    while pool[t.STARTED] + 1 < threads:
        rank = pool[t.STARTED] + 1
        mailbox_at = pool_at + 8 * (t.MAILBOXES + rank * t.LINE)
        mailbox = words(mailbox_at)
        mailbox[t.POOL], mailbox[t.RANK], mailbox[t.ASLEEP] = pool_at, rank, 0
        mailbox[t.BELL] = new_lock()
        if mailbox[t.BELL] == 0:
            return rank
        acquire(mailbox[t.BELL], 1)
        if start_thread(pool[t.WORKER_ENTRY], mailbox_at) == -1:
            pool[t.THREADS] = rank
            return rank
        pool[t.STARTED] = rank
    return threads


@native
def run_grid(pool_at: int, grid_at: int, pointers_at: int) -> int:
    """Run every tile. While another thread has the pool, this one works alone."""
    pool, grid = words(pool_at), words(grid_at)
    each, tiles = grid[t.PARTS_PER_THREAD], grid[t.TILE_COUNT]
    if each == 0 or pool[t.THREADS] == 1 or not atomic_replace(pool_at + 8 * t.BUSY, 0, 1):
        return run_tiles(grid_at, pointers_at, 0, tiles)
    threads = start_workers(pool_at, tiles if tiles < pool[t.THREADS] else pool[t.THREADS])
    epoch = pool[t.EPOCH] + 1
    pool[t.JOB_GRID], pool[t.JOB_POINTERS] = grid_at, pointers_at
    pool[t.JOB_THREADS], pool[t.JOB_PARTS] = threads, each
    pool[t.UNFINISHED], pool[t.FAILED] = threads * each, 0
    for owner in range(threads):
        for part in range(each):
            publish(pool_at + 8 * (t.CLAIMS + owner * t.LINE + part), epoch)
    atomic_add(pool_at + 8 * t.EPOCH, 1)
    for rank in range(1, threads):
        mailbox_at = pool_at + 8 * (t.MAILBOXES + rank * t.LINE)
        asleep = mailbox_at + 8 * t.ASLEEP
        if atomic_read(asleep) and atomic_replace(asleep, 1, 0):
            release(words(mailbox_at)[t.BELL])
    take_parts(pool_at, 0, epoch)
    spins = 0
    while atomic_read(pool_at + 8 * t.UNFINISHED):
        spins += 1
        pause()
        if spins > SPINS:  # a worker has probably lost its core, so give it ours
            acquire_within(pool[t.NAP_LOCK], NAP_MICROSECONDS, 0)
    failed = pool[t.FAILED]
    publish(pool_at + 8 * t.BUSY, 0)
    return failed


def run_steps(pointers_at: int, parameters_at: int, operand_count: int, columns: int) -> int:
    """A tile kernel that runs a list of grids, until one fails.

    Their operands lie at fixed distances from its own.
    """
    pointers, table_at = words(pointers_at), parameters_at + 16 * operand_count
    table, step_at = words(table_at), table_at + 8 * t.STEPS_HEADER
    places_at = stack_space(table[t.MOST_PLACES])
    for _ in range(table[t.STEP_COUNT]):
        step = words(step_at)
        count = words(step[0])[t.OPERAND_COUNT]
        for i in range(count):
            words(places_at)[i] = pointers[step[1 + 2 * i]] + step[2 + 2 * i]
        failure = run_grid(table[t.STEPS_POOL], step[0], places_at)
        if failure:
            return failure
        step_at += 8 * (1 + 2 * count)
    return 0
