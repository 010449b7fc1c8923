"""Reading the entries of a safetensors file, each straight into the memory that keeps it.

The library's readers cannot do this: `safe_open` takes only paths and gives NumPy no bfloat16,
and `deserialize` holds the data twice and drops the metadata.
"""

import contextlib
import io
import json
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends import backend_of
from nbgrad.core import dtypes, layout
from nbgrad.core.devices import HOST
from nbgrad.ops.host import NDArray
from nbgrad.serialization.errors import BadFile, naturals, parsing, require

_MAX_HEADER = 100_000_000  # bytes; the limit that safetensors sets
_DTYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
}
_CONVERT = "Load it where it was written, and save it with the safetensors library."
_FOREIGN: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": f"a zip archive, such as PyTorch's torch.save writes. {_CONVERT}",
    (
        b"\x80\x02",
        b"\x80\x03",
        b"\x80\x04",
        b"\x80\x05",
    ): f"a pickle, which can run code. {_CONVERT}",
    b"\x93NUMPY": "a NumPy array. Use numpy.load.",
    b"version h": "a Git LFS pointer. Fetch the file with git lfs pull.",
}


class Stored(NamedTuple):
    """What the header says of an entry."""

    dtype: dtypes.dtype
    shape: layout.Shape
    start: int
    nbytes: int


def _stored(name: str, fields: dict[str, Any]) -> Stored:
    if fields["dtype"] not in _DTYPES:
        raise BadFile(f"{name!r} has the dtype {fields['dtype']}, which nbgrad does not have")
    dtype, shape = _DTYPES[fields["dtype"]], naturals(fields["shape"], f"the shape of {name!r}")
    layout.check_shape(shape)
    start, stop = naturals(fields["data_offsets"], f"the offsets of {name!r}")
    nbytes = math.prod(shape) * dtype.itemsize
    require(stop - start == nbytes, f"{name!r} needs {nbytes} bytes but has {stop - start}")
    return Stored(dtype, shape, start, nbytes)


def _check_length(needed: int, size: int, part: str) -> None:
    if needed > size:
        raise BadFile(f"it is truncated: its {part} would end at byte {needed}, but it has {size}")


def _header_length(opening: bytes, size: int) -> int:
    if not opening:
        raise BadFile("it is empty, or was already read to its end")
    length = int.from_bytes(opening[:8], "little")
    # A length can start with any magic number, so those only explain a refusal.
    if length > _MAX_HEADER or opening[8:].strip() not in (b"{", b""):
        for magic, what in _FOREIGN.items():
            if opening.startswith(magic):
                raise BadFile(f"it is not a safetensors file, and looks like {what}")
        raise BadFile(f"it is not a safetensors file: it starts with {opening!r}")
    _check_length(8 + length, size, "header")
    return length


class Reader:
    """A file from its current position on. Every claim is checked before any entry is read."""

    def __init__(self, file: Any, mapped: bool) -> None:
        self.file, origin = file, file.tell()
        file.seek(0, os.SEEK_END)
        size = file.tell() - origin
        file.seek(origin)
        text = bytearray(_header_length(file.read(9), size))
        self._fill(text, origin + 8)
        with parsing("header"):
            header = json.loads(text)
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.entries = {name: _stored(name, fields) for name, fields in header.items()}
            filled = 0
            for start, nbytes in sorted((e.start, e.nbytes) for e in self.entries.values()):
                require(start == filled, f"entries overlap or leave a gap at offset {filled}")
                filled += nbytes
        _check_length(8 + len(text) + filled, size, "data")
        self.data_start = origin + 8 + len(text)
        self.end = self.data_start + filled
        self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if mapped else None

    def read(self, name: str) -> NDArray:
        """An entry as a flat array. Writing to it never changes the file."""
        dtype, shape, start, _ = self.entries[name]
        count, position = math.prod(shape), self.data_start + start
        if self.mapping is None or position % dtype.itemsize:  # kernels need aligned elements
            values = backend_of(HOST).allocate(count, dtype, HOST)
            self._fill(values.view(np.uint8), position)
        else:
            values = np.frombuffer(self.mapping, dtype.numpy, count, position)
        if dtype is dtypes.bool_ and values.view(np.uint8).max(initial=0) > 1:
            return values.view(np.uint8) != 0
        return values

    def _fill(self, buffer: Any, position: int) -> None:
        self.file.seek(position)
        rest = memoryview(buffer)
        while rest:
            count = self.file.readinto(rest)
            if not count:
                raise BadFile("it was truncated while it was being read")
            rest = rest[count:]


@contextlib.contextmanager
def opened(f: Any, mapped: bool) -> Iterator[Reader]:
    """A path must hold nothing else. A file object is left just after what was read."""
    is_path = isinstance(f, (str, os.PathLike))
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "readinto")):
        raise TypeError(f"load(): f must be a path or a binary file, not {type(f).__name__}")
    if mapped and not is_path:
        raise ValueError("load(): mmap=True needs a path, not a file object")
    with open(f, "rb") if is_path else contextlib.nullcontext(f) as source:
        # Only its size can show that a file lies, and a pipe has none until it ends.
        file = source if source.seekable() else io.BytesIO(source.read())
        reader = Reader(file, mapped)
        if (is_path or file is not source) and (extra := file.seek(0, os.SEEK_END) - reader.end):
            raise BadFile(f"it has {extra} bytes after its last entry")
        yield reader
        file.seek(reader.end)
