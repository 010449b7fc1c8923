"""Sending a batch from one process to another.

A pipe is slow for large arrays, and holds up the sender until they are read. Where the system
allows, they go in a file in memory instead. It has no name, so it cannot outlive its users.
"""

import io
import os
import pickle
import socket
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.backends.cpu.memory import allocate
from nbgrad.core.dtypes import bfloat16, uint8
from nbgrad.ops.host import from_numpy

_LARGE = 16 << 10  # bytes
_HAS_MEMORY_FILES = hasattr(os, "memfd_create")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A plain tensor takes over the memory that its values arrive in."""
        if type(value) is not Tensor or value._spec.flags or vars(value):
            return NotImplemented
        if not (value.is_cpu and value.is_contiguous()) or value.dtype is bfloat16:
            return NotImplemented
        return from_numpy, (value.numpy(),)


def pack(value: Any) -> tuple[bytes, list[memoryview]]:
    """The value pickled, and apart from that its large arrays."""
    pickled, large = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if _HAS_MEMORY_FILES and buffer.raw().nbytes >= _LARGE:
            large.append(buffer.raw())
            return False
        return True

    _Pickler(pickled, 5, buffer_callback=stays_inside).dump(value)
    return pickled.getvalue(), large


def _socket_of(connection: Any) -> socket.socket:
    # Without this flag, `socket.setdefaulttimeout` would make the connection itself non-blocking.
    return socket.fromfd(
        connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    )


def send(connection: Any, pickled: bytes, large: list[memoryview]) -> None:
    connection.send((pickled, [each.nbytes for each in large]))
    if large:
        with open(os.memfd_create("nbgrad-batch"), "wb") as file, _socket_of(connection) as way:
            file.writelines(large)
            file.seek(0)
            socket.send_fds(way, [b"."], [file.fileno()])


def receive(connection: Any) -> tuple[bytes, list[Any]]:
    """What `pack` made. It raises EOFError or ConnectionError if the sender has gone."""
    pickled, sizes = connection.recv()
    large = [allocate(size, uint8.numpy) for size in sizes]
    if large:
        with _socket_of(connection) as way:
            mark, descriptors, *_ = socket.recv_fds(way, 1, 1)
        if not descriptors:
            raise OSError("too many open files to receive a batch") if mark else EOFError
        with open(descriptors[0], "rb") as file:
            for array in large:
                file.readinto(array.data)
    return pickled, large


def unpack(pickled: bytes, large: list[Any]) -> Any:
    return pickle.loads(pickled, buffers=large)
