"""Writing entries as a safetensors file."""

import contextlib
import errno
import io
import itertools
import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nbgrad.serialization.header import Entry, lay_out

_WRITE_BACK = 8 << 20  # bytes


def write(f: Any, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
    is_path = isinstance(f, (str, os.PathLike))
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "write")):
        raise TypeError(f"save(): f must be a path or a binary file, not {type(f).__name__}")
    header, ordered = lay_out(entries, metadata)
    pieces = itertools.chain([header], *(entry.pieces() for entry in ordered))
    if not is_path:
        _stream(f, pieces)
    elif os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device must not be replaced
        with open(f, "wb") as file:
            _stream(file, pieces)
    else:
        target = Path(os.path.realpath(f))
        with _replacing(target) as temporary, open(temporary, "wb") as file:
            (_store if target.exists() else _stream)(file, pieces)


def _stream(file: Any, pieces: Iterable[Any]) -> None:
    for piece in pieces:
        _write_all(file, piece)
    file.flush()


def _store(file: Any, pieces: Iterable[Any]) -> None:
    """Write through to the disk, as a power cut must not take both the old file and the new.

    The disk works meanwhile, so that little is left to wait for.
    """
    started = 0
    for piece in pieces:
        file.write(piece)
        if sys.platform == "linux" and (waiting := file.tell() - started) >= _WRITE_BACK:
            # For pages that are not on the disk yet, this starts the writing and keeps them.
            os.posix_fadvise(file.fileno(), started, waiting, os.POSIX_FADV_DONTNEED)
            started += waiting
    file.flush()
    os.fsync(file.fileno())


def _write_all(file: Any, data: Any) -> None:
    rest = memoryview(data)
    while rest:  # an unbuffered file may take only a part
        written = file.write(rest)
        rest = rest[written if isinstance(file, io.RawIOBase) else len(rest) :]


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write, which takes the target's place once it is whole."""
    target.parent.stat()  # so that the error names the missing directory, not the temporary one
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):  # a rename would ignore the file's permissions
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    # In a private directory, so that nobody can open it before it has the target's mode.
    with tempfile.TemporaryDirectory(prefix=".nbgrad-", dir=target.parent) as directory:
        temporary = Path(directory, "file")
        mode = stat.S_IMODE(target.stat().st_mode) if exists else None
        yield temporary
        if mode is not None:
            temporary.chmod(mode)
        temporary.replace(target)
    if exists and os.name == "posix":  # elsewhere a directory cannot be opened
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
