"""This process's link to the other ranks, and what keeps one's failure from hanging the rest.

Before any data moves, the ranks agree that they all mean the same operation. MPI itself would
answer a mismatch with wrong numbers or a deadlock. Exiting counts as an operation too.
"""

import atexit
import faulthandler
import hashlib
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nbgrad.backends.cpu import blas
from nbgrad.kernels.cpu import pool

# A longer wait sleeps for a share of its length so far, which frees the core at little delay.
_SPIN_SECONDS, _NAP_SHARE, _LONGEST_NAP = 0.001, 0.02, 0.01
_LONGEST_TIMER, _STDERR = 1e6, 2
_MOST_SHOWN = 8  # of the items that an error lists


class Intent:
    """What a rank is about to do, in words. ``items`` name what it does that to."""

    def __init__(self, action: str, items: Sequence[str] = (), remedy: str = "") -> None:
        self.action, self.items, self.remedy = action, items, remedy
        digest = hashlib.blake2b("\n".join([action, *items]).encode(), digest_size=7).digest()
        self.key = int.from_bytes(digest)


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return ", ".join(items[:_MOST_SHOWN]) + more


def _disagreement(intents: list[Intent]) -> str:
    first = intents[0]
    rank, other = next((i, each) for i, each in enumerate(intents) if each.key != first.key)
    if first.action != other.action:
        return (
            f"the ranks are out of step: rank 0 is {first.action}, but rank {rank} is "
            f"{other.action}. Every rank must make the same collective calls in the same order."
        )
    own = [
        f"only rank {owner} has {_listed(items)}"
        for owner, mine, theirs in ((0, first, set(other.items)), (rank, other, set(first.items)))
        if (items := [each for each in mine.items if each not in theirs])
    ]
    how = "; ".join(own) or f"ranks 0 and {rank} have the same ones in another order"
    return f"the ranks differ in {first.action}: {how}. {first.remedy}"


def fair_share(own: set[int], everyones: Sequence[set[int]]) -> int:
    """A rank's threads, if each core is split among the ranks that may run on it."""
    users = Counter(core for cores in everyones for core in cores)
    return max(1, math.floor(sum(Fraction(1, users[core]) for core in own)))


def _start_mpi(timeout: float) -> Any:
    # MPICH waits for ever for a rank that exited before it joined, and only a native timer can end
    # that wait. It shows where this rank was, and exits.
    faulthandler.dump_traceback_later(min(timeout, _LONGEST_TIMER), exit=True, file=_STDERR)
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        error.add_note("nbgrad.distributed needs it: install nbgrad's extra `mpi`")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI


class World:
    """There is at most one in a process, as MPI cannot start twice."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout  # in seconds
        self.mpi = MPI = _start_mpi(timeout)
        self.rank: int = MPI.COMM_WORLD.rank
        self.size: int = MPI.COMM_WORLD.size
        self._process = os.getpid()
        self._unanswered: Any = None  # a request and its memory, which MPI may yet write
        if self.size > 1:
            self._report_exception, sys.excepthook = sys.excepthook, self._end_job
            atexit.register(self._leave)
        self.communicator = MPI.COMM_WORLD.Dup()  # apart from the program's own use of MPI
        machine = self.communicator.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank: int = machine.rank
        if machine.size > 1:
            cores = pool.available_cores()
            pool.set_default_threads(fair_share(cores, machine.allgather(cores)))
            blas.limit_threads(pool.get_num_threads())
        machine.Free()

    def agree(self, intent: Intent) -> None:
        """Wait for every rank, and raise on all of them unless they have the same intent."""
        if os.getpid() != self._process:
            raise RuntimeError("a process that was forked from a rank cannot communicate")
        if self._unanswered is not None:
            raise RuntimeError("the ranks are out of step, as an earlier collective did not finish")
        if (intents := self._dissent(intent, self.timeout)) is not None:
            raise RuntimeError(_disagreement(intents))

    def _dissent(self, intent: Intent, timeout: float) -> list[Intent] | None:
        """Each rank's intent, unless they are all the same."""
        extremes = np.array([intent.key, -intent.key])
        request = self.communicator.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX)
        self._unanswered, start = (request, extremes), time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > timeout:
                raise TimeoutError(
                    f"rank {self.rank} has waited {timeout:g} seconds for the others while "
                    f"{intent.action}. init_process_group(timeout=...) sets that limit."
                )
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
        self._unanswered = None
        return None if extremes[0] == -extremes[1] else self.communicator.allgather(intent)

    def _is_running(self) -> bool:
        return os.getpid() == self._process and not self.mpi.Is_finalized()

    def _end_job(self, *exception: Any) -> None:
        exception[1].add_note(f"Raised on rank {self.rank} of {self.size}, which ends the job.")
        try:
            self._report_exception(*exception)
        finally:
            if self._is_running():
                self._abort()

    def _abort(self) -> None:
        try:
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.1)  # mpiexec drops the output that it has not yet passed on
        finally:
            self.mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """Answer the others until they exit too, so that any who need this rank raise."""
        try:
            while self._is_running() and self._unanswered is None:
                if self._dissent(Intent("exiting"), math.inf) is None:
                    break
        finally:
            if self._is_running() and self._unanswered is not None:
                self._abort()
