"""Scatters that combine with what is there, when several threads may pick one place."""

from nbgrad.core.dtypes import bool_, int32, int64
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.expr import Expr, constant, rewrite, walk
from nbgrad.kernels.loop import Body, Store


def old_values(body: Body, store: Store) -> list[Expr]:
    """The loads, under a store's value, of memory that the body scatters to."""
    targets = body.written & body.displaced
    return [node for node in walk([store.value]) if node.op == "load" and node.detail[0] in targets]


def combines(body: Body) -> bool:
    return any(old_values(body, store) for store in body.stores)


def are_separable(body: Body) -> bool:
    """Whether it combines each real component by itself, as all but complex products do."""
    return combines(body) and all(
        node.detail == store.place.detail
        for store in body.stores
        for node in old_values(body, store)
    )


def update(program: Program, address: Expr, old: Expr, new: Expr) -> None:
    """Atomically replace the value at ``address``, which ``old`` stands for in ``new``."""
    dtype = old.dtype
    is_sum = new.op == "add" and new.args[0] is old
    if is_sum and dtype.itemsize >= 4 and all(node is not old for node in walk(new.args[1:])):
        program.do("atomic_add", [address, new.args[1]])
        return
    kind, bits = int64 if dtype.itemsize == 8 else int32, 8 * dtype.itemsize
    aligned, shift = address & -kind.itemsize, (address & kind.itemsize - 1).cast(kind) * 8
    state = program.variable([*program.load(aligned, kind), constant(True, bool_)])
    with program.repeat(lambda: state.get()[1]):
        word, _ = state.get()
        current = word.bitcast() if dtype.is_floating_point else (word >> shift).cast(dtype)
        (value,) = rewrite([new], lambda node: current if node.op == "old" else node)
        wanted = value.bitcast() if dtype.is_floating_point else value.cast(kind)
        if bits < 32:  # change only its own bytes of the word
            wanted = word ^ ((wanted ^ current.cast(kind)) & 2**bits - 1) << shift
        (found,) = program.do("compare_swap", [aligned, word, wanted], [kind])
        state.set([found, found != word])
