"""The header of a safetensors file.

The library is not used, because it cannot work without a second copy: it writes to a file object
only through memory, and needs every entry on the host at once; `safe_open` takes only paths and
gives NumPy no bfloat16, and `deserialize` holds the data twice and drops the metadata.
"""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbgrad.core import dtypes, layout
from nbgrad.ops.host import NDArray
from nbgrad.serialization.errors import BadFile, naturals, parsing, require
from nbgrad.serialization.source import Contents, Source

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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """An entry that is to be written."""

    dtype: dtypes.dtype
    shape: layout.Shape
    pieces: Callable[[], Iterable[NDArray]]  # its bytes, each piece made when it is asked for

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stored(NamedTuple):
    """What a header says of an entry."""

    dtype: dtypes.dtype
    shape: layout.Shape
    start: int
    nbytes: int


def lay_out(entries: dict[str, Entry], metadata: dict[str, str]) -> tuple[bytes, list[Entry]]:
    """The start of a file, and the entries in their order: widest first, so that all align."""
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    filled = 0
    for name, entry in ordered:
        offsets = filled, (filled := filled + entry.nbytes)
        header[name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise ValueError(
            f"save(): the structure and plain values take {len(text)} bytes, and may take 100 MB: "
            "store long lists and bytes as tensors."
        )
    return len(text).to_bytes(8, "little") + text, [entry for _, entry in ordered]


def is_safetensors(opening: bytes) -> bool:
    """It has no magic number, and the length that starts it can look like another format's."""
    length = int.from_bytes(opening[:8], "little")
    return length <= _MAX_HEADER and opening[8:9].strip() in (b"{", b"")


def _stored(name: str, fields: dict[str, Any]) -> Stored:
    if fields["dtype"] not in _DTYPES:
        raise BadFile(f"{name!r} has the dtype {fields['dtype']}, which nbgrad does not have")
    dtype, shape = _DTYPES[fields["dtype"]], naturals(fields["shape"], f"the shape of {name!r}")
    layout.check_shape(shape)
    start, stop = naturals(fields["data_offsets"], f"the offsets of {name!r}")
    nbytes = math.prod(shape) * dtype.itemsize
    require(stop - start == nbytes, f"{name!r} needs {nbytes} bytes but has {stop - start}")
    return Stored(dtype, shape, start, nbytes)


class Safetensors(Contents):
    def __init__(self, source: Source) -> None:
        self.source = source
        length = int.from_bytes(source.bytes_at(0, 8, "header"), "little")
        text = source.bytes_at(8, length, "header")
        with parsing("header"):
            header = json.loads(text.decode())
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.entries = {name: _stored(name, fields) for name, fields in header.items()}
            filled = 0
            for start, nbytes in sorted((e.start, e.nbytes) for e in self.entries.values()):
                require(start == filled, f"entries overlap or leave a gap at offset {filled}")
                filled += nbytes
        self.data_start = 8 + length
        self.end = self.data_start + filled
        source.require(self.end, "data")

    def read(self, name: str, dtype: dtypes.dtype) -> NDArray:
        entry = self.entries[name]
        return self.source.values_at(self.data_start + entry.start, entry.nbytes, dtype)
