"""The bytes of a file, read only where it has them, and straight into the memory to keep them."""

import contextlib
import io
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbgrad.backends import backend_of
from nbgrad.core import dtypes
from nbgrad.core.devices import HOST
from nbgrad.ops.host import NDArray
from nbgrad.serialization.errors import BadFile


class Source:
    """A file from its current position on. To a parser it is a file that starts there."""

    def __init__(self, file: Any, mapped: bool) -> None:
        self.file, self.origin, self.mapped = file, file.tell(), mapped
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self.origin
        self.mapping: mmap.mmap | None = None
        self.seek(0)
        if self.size <= 0:
            raise BadFile("it is empty, or was already read to its end")

    def tell(self) -> int:
        return self.file.tell() - self.origin

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        position = offset + (0, self.tell(), self.size)[whence]
        self.file.seek(self.origin + min(max(position, 0), self.size))

    def read(self, count: int = -1) -> bytes:
        """A file's own `read` would allocate ``count`` bytes before it found that it had fewer."""
        position = self.tell()
        left = self.size - position
        return bytes(self.bytes_at(position, left if count < 0 else min(count, left)))

    def readline(self) -> bytes:
        return self.file.readline(1000)  # lines in a pickle are names

    def require(self, stop: int, part: str) -> None:
        if stop > self.size:
            raise BadFile(
                f"it is truncated: its {part} would end at byte {stop}, but it has {self.size}"
            )

    def bytes_at(self, position: int, count: int, part: str = "data") -> bytearray:
        self.require(position + count, part)
        return self._filled(bytearray(count), position)

    def values_at(self, position: int, nbytes: int, dtype: dtypes.dtype) -> NDArray:
        """A flat array, which can be written without changing the file."""
        count = nbytes // dtype.itemsize
        if self.mapped and position % dtype.itemsize == 0:  # kernels need aligned elements
            if self.mapping is None:
                self.mapping = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)
            return np.frombuffer(self.mapping, dtype.numpy, count, position)
        values = backend_of(HOST).allocate(count, dtype, HOST)
        self._filled(values.view(np.uint8), position)
        return values

    def _filled(self, buffer: Any, position: int) -> Any:
        self.file.seek(self.origin + position)
        rest = memoryview(buffer)
        while rest:
            # In pieces, since the `readinto` of a compressed file makes a copy of what it reads.
            count = self.file.readinto(rest[: 16 << 20])
            if not count:
                raise BadFile("it was truncated while it was being read")
            rest = rest[count:]
        return buffer


class Contents:
    """A file whose claims have all been checked, and none of whose values have been read."""

    end: int  # the position after its last byte

    def read(self, name: str, dtype: dtypes.dtype) -> NDArray:
        """One block of memory, as a flat array."""
        raise NotImplementedError


@contextlib.contextmanager
def opened[C: Contents](f: Any, mapped: bool, survey: Callable[[Source], C]) -> Iterator[C]:
    """A path must hold nothing else. A file object is left just after what was read."""
    is_path = isinstance(f, (str, os.PathLike))
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "readinto")):
        raise TypeError(f"load(): f must be a path or a binary file, not {type(f).__name__}")
    if mapped and not is_path:
        raise ValueError("load(): mmap=True needs a path, not a file object")
    with open(f, "rb") if is_path else contextlib.nullcontext(f) as given:
        if mapped and not given.seekable():
            raise ValueError("load(): mmap=True needs the path of a file, not of a pipe")
        # Only its size can show that a file lies, and a pipe has none until it ends.
        file = given if given.seekable() else io.BytesIO(given.read())
        source = Source(file, mapped)
        contents = survey(source)
        if (is_path or file is not given) and (extra := source.size - contents.end):
            raise BadFile(f"it has {extra} bytes after its last entry")
        yield contents
        source.seek(contents.end)
