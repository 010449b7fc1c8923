"""The processes that make a loader's batches.

Each has a connection of its own, and answers its requests in order. So no lock is shared, and a
worker that dies can leave nothing waiting for it.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import pickle
import queue
import random
import signal
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from nbgrad.kernels.cpu.pool import set_num_threads
from nbgrad.ops.generator import manual_seed
from nbgrad.utils.data import fetching, transport
from nbgrad.utils.data.fetching import Fetcher, WorkerInfo

if TYPE_CHECKING:
    from nbgrad.utils.data.dataloader import DataLoader

_FETCH, _RESTART, _STOP = range(3)  # what a worker is told
_BATCH, _ERROR, _END = range(3)  # and what it answers
_GRACE = 1.0  # seconds that workers get to finish, before they are killed
_LOOK_EVERY = 1.0  # seconds: a dead worker's own children may keep its connection open


# In a worker.


def _listen(connection: Any, orders: queue.SimpleQueue[Any], stopped: threading.Event) -> None:
    """Take orders as they come, so that the loader never waits to give one."""
    parent: Any = multiprocessing.parent_process()
    try:
        while connection in wait([connection, parent.sentinel]):
            if (order := connection.recv())[0] == _STOP:
                break
            orders.put(order)
    except EOFError, ConnectionError:
        pass
    except BaseException:  # an index that cannot be unpickled
        traceback.print_exc()
    stopped.set()
    orders.put((_STOP, None))
    time.sleep(_GRACE)
    os._exit(1)


def _portable(error: Exception, number: int) -> Exception:
    """A copy of the exception that can be pickled, with its traceback as a note."""
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error))
    twin.add_note(f"Caught {type(error).__name__} in DataLoader worker process {number}.\n{trace}")
    return twin


def _answer(fetcher: Fetcher, request: Any, number: int) -> tuple[bytes, list[memoryview]]:
    try:
        return transport.pack((_BATCH, fetcher.fetch(request)))
    except Exception as error:
        if isinstance(error, StopIteration) and fetcher.stream is not None:
            return transport.pack((_END, None))
        return transport.pack((_ERROR, _portable(error, number)))


def _work(
    connection: Any, fetcher: Fetcher, info: WorkerInfo, prepare: Callable[[int], object] | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the loader's process to handle
    orders, stopped = queue.SimpleQueue[Any](), threading.Event()
    threading.Thread(target=_listen, args=(connection, orders, stopped), daemon=True).start()
    fetching.this_worker, failure = info, None
    set_num_threads(1)
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))
    try:
        if prepare is not None:
            prepare(info.id)
    except Exception as error:
        failure = transport.pack((_ERROR, _portable(error, info.id)))
    with contextlib.suppress(ConnectionError):  # the loader has gone
        for order, request in iter(orders.get, None):
            if stopped.is_set():
                return
            if order == _RESTART:
                fetcher.stream = None
            else:
                transport.send(connection, *(failure or _answer(fetcher, request, info.id)))


# In the loader's process.


class _Worker(NamedTuple):
    process: Any
    connection: Any

    def tell(self, order: int, request: Any = None) -> None:
        with contextlib.suppress(ConnectionError):  # its death is reported in place of its answer
            self.connection.send((order, request))

    def receive(self) -> tuple[bytes, list[Any]]:
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return transport.receive(self.connection)
        self.process.join(5)  # its connection closes a little before it has an exit code
        code = self.process.exitcode
        cause = f"signal {-code}" if code and code < 0 else f"exit code {code}"
        raise RuntimeError(
            f"DataLoader worker (pid {self.process.pid}) exited unexpectedly with {cause}. "
            "With num_workers=0 the cause may be easier to see."
        )


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # a forked child has a copy of the loader
        return
    for worker in workers:
        worker.tell(_STOP)
        worker.connection.close()
    deadline = time.monotonic() + _GRACE
    for process, _ in workers:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


class Workers:
    """An iterator over a loader's batches, with the processes that make them."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, seed: int) -> None:
        self._timeout, self._in_order = loader.timeout or math.inf, loader.in_order
        self._ahead, self._persists = loader.prefetch_factor or 1, loader.persistent_workers
        self._workers: list[_Worker] = []
        self._owing: deque[_Worker] = deque()  # one entry for each answer to come, oldest first
        self.stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        context = loader.multiprocessing_context or multiprocessing
        with self._stopping_on_error():
            for number in range(loader.num_workers):
                info = WorkerInfo(number, loader.num_workers, seed + number, fetcher.dataset)
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = theirs, fetcher, info, loader.worker_init_fn
                    process = context.Process(target=_work, args=arguments, daemon=True)
                    process.start()
                self._workers.append(_Worker(process, ours))

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """After an error, or Ctrl-C, a connection may be in the middle of a message."""
        try:
            yield
        except BaseException:
            self._owing.clear()
            self.stop()
            raise

    def begin(self, requests: Iterator[Any]) -> Self:
        """Start an epoch, after discarding what is left of the last."""
        with self._stopping_on_error():
            while self._owing:
                self._next_ready().receive()
            self._requests = requests
            for worker in self._workers:
                worker.tell(_RESTART)
            for worker in self._workers * self._ahead:
                self._ask(worker)
        return self

    def _ask(self, worker: _Worker) -> None:
        for request in self._requests:
            worker.tell(_FETCH, request)
            self._owing.append(worker)
            return

    def _next_ready(self) -> _Worker:
        """Wait for a worker whose turn it is to answer, or to die."""
        awaited = [self._owing[0]] if self._in_order else list(dict.fromkeys(self._owing))
        deadline = time.monotonic() + self._timeout
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([worker.connection for worker in awaited], min(left, _LOOK_EVERY))
            for worker in awaited:
                if worker.connection in ready or not (ready or worker.process.is_alive()):
                    self._owing.remove(worker)
                    return worker
        raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while self._owing:
            with self._stopping_on_error():
                worker = self._next_ready()
                kind, value = transport.unpack(*worker.receive())
                if kind == _END:
                    continue
                self._ask(worker)
            if kind == _BATCH:
                return value
            try:
                raise value
            finally:
                del value  # or the exception and this frame would keep the workers alive
        if not self._persists:
            self.stop()
        raise StopIteration
