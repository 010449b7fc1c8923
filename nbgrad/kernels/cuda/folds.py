"""Kernels that reduce and scan.

The folded dimensions come first and the kept ones next. The last counts the pieces into which a
long fold is cut. A team of threads works on each piece of each result.
"""

import contextlib
from collections.abc import Iterator

from nbgrad.core.dtypes import bool_, int32, int64
from nbgrad.kernels.cuda.elements import Elements, Parts, for_gpu
from nbgrad.kernels.cuda.frame import Frame, Job, Site, ceil_div, log2_ceil, smaller
from nbgrad.kernels.cuda.maps import sweep
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.expr import Expr, rewrite, select, walk
from nbgrad.kernels.loop import read
from nbgrad.kernels.values import parts


def _shuffle(program: Program, value: Expr, lane: Expr) -> Expr:
    """The value that another lane of this warp has."""
    if value.dtype.is_floating_point:
        return _shuffle(program, value.bitcast(), lane).bitcast()
    if value.dtype is int64:
        low, high = (_shuffle(program, (value >> n).cast(int32), lane).cast(int64) for n in (0, 32))
        return low & 0xFFFFFFFF | high << 32
    return program.do("shuffle", [value.cast(int32), lane], [int32])[0].cast(value.dtype)


def _powers_below(limit: int) -> list[int]:
    return [1 << bit for bit in range(log2_ceil(limit))]


class _Teams:
    """Which piece of which result a thread works on, and with whom."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.program, kernel = frame, frame.program, frame.kernel
        assert kernel.body.fold is not None
        self.fold = kernel.body.fold
        self.piece_dim = len(kernel.steps) - 1
        self.size = frame.number(lambda job: job.team)
        # The bits of a thread's number that tell the members of a team apart.
        self.bits = frame.number(lambda job: (job.team - 1) * job.spacing)
        self.member = (frame.thread & self.bits) >> frame.number(lambda job: log2_ceil(job.spacing))
        self.lane = self.program.thread & kernel.geometry.warp - 1

    @contextlib.contextmanager
    def each_piece(self) -> Iterator[tuple[Site, Expr]]:
        """Loop over a block's share. A team with nothing to do repeats the last, and is told so."""
        frame, threads = self.frame, self.program.threads
        kept = range(frame.kernel.folded, self.piece_dim)

        def groups(job: Job) -> int:
            return ceil_div(job.count(kept), threads // job.team)

        shift = frame.number(lambda job: log2_ceil(job.team) if job.spacing == 1 else 0)
        slot = (frame.thread & ~self.bits) >> shift
        slots, results = frame.number(lambda job: threads // job.team), frame.count(*kept)
        turns = frame.number(lambda job: groups(job) * job.dims[-1].size)
        with self.program.counting(frame.block, turns, frame.blocks) as turn:
            piece, group = frame.divider(groups)(turn)
            result = group * slots + slot
            site = frame.unraveller(kept)(smaller(result, results - 1))
            yield {**site, self.piece_dim: piece}, result < results

    def shuffle(self, values: Parts, lane: Expr) -> Parts:
        return [_shuffle(self.program, value, lane) for value in values]

    def combine(self, accumulated: Parts, incoming: Parts) -> Parts:
        bound = {"accumulated": accumulated, "incoming": incoming}
        return rewrite(
            self.fold.combined,
            lambda node: (
                bound[node.op][node.detail] if node.op in bound else for_gpu(node, node.args)
            ),
        )

    def total(self, own: Parts) -> Parts:
        """The fold over the team, for every member."""
        program, warp = self.program, self.frame.kernel.geometry.warp
        state, stored = program.variable(own), [int32 if x.dtype is bool_ else x.dtype for x in own]
        buffers = [program.shared(program.threads * dtype.itemsize) for dtype in stored]
        for distance in reversed(_powers_below(program.threads)):
            with program.when(self.bits & distance != 0):
                mine = state.get()
                if distance < warp:
                    theirs = self.shuffle(mine, self.lane ^ distance)
                else:
                    for buffer, x, dtype in zip(buffers, mine, stored):
                        program.store(buffer + program.thread * dtype.itemsize, [x.cast(dtype)])
                    program.barrier()
                    other = program.thread ^ distance
                    theirs = [
                        program.load(buffer + other * dtype.itemsize, dtype)[0].cast(x.dtype)
                        for buffer, x, dtype in zip(buffers, mine, stored)
                    ]
                    program.barrier()
                state.set(self.combine(mine, theirs))
        return state.get()

    def prefixes(self, own: list[Parts]) -> list[Parts]:
        """For each of several values, the fold over the members up to this one."""
        program = self.program
        states = [program.variable(each) for each in own]
        for distance in _powers_below(self.frame.kernel.geometry.warp):
            with program.when(distance < self.size):
                for state in states:
                    mine = state.get()
                    joined = self.combine(self.shuffle(mine, self.lane - distance), mine)
                    state.set(
                        [select(self.member >= distance, *pair) for pair in zip(joined, mine)]
                    )
        return [state.get() for state in states]


def reduce(frame: Frame) -> None:
    teams, program = _Teams(frame), frame.program
    terms, beside = teams.fold.terms, frame.kernel.body.beside
    with teams.each_piece() as (site, is_real):
        partial = program.variable(teams.fold.identity)

        def absorb(elements: Elements) -> None:
            values = elements.computed(terms)
            elements.write(beside)  # a team with nothing to do writes the same values again
            while len(values) > 1:
                values = [teams.combine(*pair) for pair in zip(values[::2], values[1::2])]
            partial.set(teams.combine(partial.get(), values[0]))

        # The pieces interleave, as if their teams were one.
        rank = site[teams.piece_dim] * teams.size + teams.member
        everyone = frame.count(teams.piece_dim) * teams.size
        touched = [*terms, *(expr for store in beside for expr in store)]
        read_along = sorted({node.detail[0] for node in walk(touched) if node.op == "load"})
        sweep(frame, range(frame.kernel.folded), rank, everyone, absorb, site, read_along)
        result = Elements(frame, [site])
        result.totals = [teams.total(partial.get())]
        with program.when(is_real & (teams.member == 0)):
            result.store()


def scan(frame: Frame) -> None:
    """A team is at most a warp. The special operand, if any, has the fold up to each piece."""
    teams, program, depth = _Teams(frame), frame.program, frame.kernel.depth
    length = frame.count(0)
    span = frame.number(lambda job: ceil_div(job.dims[0].size, job.dims[-1].size))
    with teams.each_piece() as (site, is_real):
        piece = site[teams.piece_dim]
        start, carry = piece * span, program.variable(teams.fold.identity)
        stop = smaller(start + span, length)
        for operand in frame.kernel.special:
            with program.when(piece > 0):
                before = Elements(frame, [{**site, teams.piece_dim: piece - 1}])
                carry.set(before.computed(parts(read(operand, teams.fold.dtype)))[0])
        with program.counting(frame.zero, span, teams.size * depth) as done:
            # What lies past the end comes after every real element, so it affects none of them.
            places = [start + done + k * teams.size + teams.member for k in range(depth)]
            elements = Elements(frame, [{**site, 0: smaller(at, length - 1)} for at in places])
            running, totals = carry.get(), []
            for prefix in teams.prefixes(elements.computed(teams.fold.terms)):
                totals.append(teams.combine(running, prefix))
                running = teams.shuffle(totals[-1], teams.lane | teams.bits.cast(int32))
            carry.set(running)
            elements.totals = totals
            elements.store([is_real & (at < stop) for at in places])
