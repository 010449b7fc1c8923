"""The word offsets of the tables that Python writes and native code reads."""

MAX_OPERANDS = 10_000  # a launch keeps five words for each on the stack
MAX_THREADS = 256
MAX_PARTS_PER_THREAD = 8
LINE = 16  # words; two cache lines, which some processors fetch together

# A grid: the tiles of one kernel. After the header come, for each grid dimension from the fastest
# on, its tile count and each operand's stride per tile; then the kernel's own parameters.
(
    KERNEL,
    OPERAND_COUNT,
    DIM_COUNT,
    TILE_COUNT,
    PARTS_PER_THREAD,  # 0 keeps the work on the calling thread
    COLUMN_DIM,
    TILE_COLUMNS,
    LAST_COLUMNS,
    ROW_DIM,
    TILE_ROWS,
    LAST_ROWS,
    GRID_HEADER,
) = range(12)

# The pool. Words that different threads write are on different lines.
THREADS, STARTED, WORKER_ENTRY, NAP_LOCK = range(4)
BUSY = LINE
EPOCH, JOB_GRID, JOB_POINTERS, JOB_PARTS, JOB_THREADS = range(2 * LINE, 2 * LINE + 5)
UNFINISHED, FAILED = range(3 * LINE, 3 * LINE + 2)
MAILBOXES = 4 * LINE  # a line per worker
CLAIMS = MAILBOXES + MAX_THREADS * LINE  # a line per thread, a word per part
POOL_WORDS = CLAIMS + MAX_THREADS * LINE
POOL, RANK, ASLEEP, BELL = range(4)  # within a mailbox

# A list of grids, as a kernel's parameters. A step is a grid, then for each of its operands one of
# the kernel's own and an offset from that.
STEPS_POOL, STEP_COUNT, MOST_PLACES, STEPS_HEADER = range(4)

# A launch. After the header comes a record per operand, and then one per array to allocate.
(
    LAUNCH_GRID,
    LAUNCH_POOL,
    RELEASES_GIL,
    ARGUMENT_COUNT,
    ARRAY_CLASS,
    NDARRAY_CLASS,
    NEW_NDARRAY,
    NONE,
    ON_FAILURE,
    WRITES_ARGUMENT,
    NEW_COUNT,
    RETURNED,  # so many of the new arrays: None, the one, or a tuple
    LAUNCH_HEADER,
) = range(13)
# With no ALLOCATOR, NumPy is asked directly. With no PROTOTYPE, the storage is scratch.
PROTOTYPE, PROTOTYPE_WORDS, ALLOCATOR, NEW_DTYPE, NEW_LENGTH, NEW_RECORD = range(6)
SOURCE, ARGUMENT, ITEMSIZE, BYTE_OFFSET, BYTE_SPAN, ALIASING, STORAGE_CLASS, RECORD = range(8)
FROM_NOWHERE, FROM_ARRAY, FROM_RESULT, FROM_INT, FROM_FLOAT, FROM_COMPLEX = range(6)  # SOURCE
MUST_BE_APART, MAY_COINCIDE, IS_WRITTEN = range(3)  # ALIASING

# A call into CUDA, as a kernel's parameters. The context is 0 where there is none to switch to.
# The default GPU's stays current in a thread that had none, as other libraries would leave it.
FUNCTION, CONTEXT, GET_CONTEXT, SET_CONTEXT, IS_DEFAULT, CUDA_CALL = range(6)
# The rest of it, for a kernel. A record per parameter follows.
(
    GPU_KERNEL,
    BLOCKS,
    BLOCK_THREADS,
    STREAM,
    SYNCHRONIZE,
    FLAGS,  # 0 if the kernel cannot fail; else a counter, then FLAG_COUNT words, in pinned memory
    PARAMETER_COUNT,
    CUDA_LAUNCH,
) = range(CUDA_CALL, CUDA_CALL + 8)
PASSING, OPERAND, DATUM, PARAMETER = range(4)  # DATUM is a constant, or an offset in bytes
AS_CONSTANT, AS_ADDRESS, AS_VALUE, AS_FLOAT32, AS_FLAG = range(5)  # PASSING
MAX_PARAMETERS = 2048
FLAG_COUNT = 4096  # so many threads can wait for checks at once

# Why a launch failed. A library's own code for it is shifted left by CODE_SHIFT.
CHECK_FAILED, OVERLAP, NOT_AN_ARRAY, CUDA_FAILED, CUBLAS_FAILED, PYTHON_FAILED = 1, 2, 3, 4, 8, 16
CODE_SHIFT = 8
