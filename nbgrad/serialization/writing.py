"""Writing entries as a safetensors file."""

import contextlib
import errno
import io
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape
from nbgrad.ops.host import NDArray


class Entry(NamedTuple):
    dtype: DType
    shape: Shape
    data: NDArray  # contiguous bytes


def write(f: Any, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
    import safetensors  # here, so that importing nbgrad does not pay for it

    is_path = isinstance(f, (str, os.PathLike))
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "write")):
        raise TypeError(f"save(): f must be a path or a binary file, not {type(f).__name__}")
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes
        )
        for name, (dtype, shape, data) in entries.items()
    }
    try:
        if not is_path:
            _write_all(f, safetensors.serialize(specs, metadata))
        elif os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device must not be replaced
            with open(f, "wb") as file:
                _write_all(file, safetensors.serialize(specs, metadata))
        else:
            with _replacing(Path(os.path.realpath(f))) as temporary:
                safetensors.serialize_file(specs, temporary, metadata)
    except safetensors.SafetensorError as error:
        # The library has one exception type, but callers expect OSError from a full disk.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), os.fspath(f)) from None
        raise ValueError(
            f"save(): {error}. The structure and plain values may take 100 MB: store long lists "
            "and bytes as tensors."
        ) from None


def _write_all(file: Any, data: bytes) -> None:
    rest = memoryview(data)
    while rest:  # an unbuffered file may take only a part
        written = file.write(rest)
        rest = rest[written if isinstance(file, io.RawIOBase) else len(rest) :]
    file.flush()


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A path to write, which takes the target's place once it is whole and on the disk."""
    target.parent.stat()  # so that the error names the missing directory, not the temporary one
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):  # a rename would ignore the file's permissions
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    # A directory, because the library makes a temporary file of its own beside the one it writes.
    with tempfile.TemporaryDirectory(prefix=".nbgrad-", dir=target.parent) as directory:
        temporary = Path(directory, "file")
        temporary.touch()  # to learn the mode that the umask gives a new file
        mode = stat.S_IMODE((target if exists else temporary).stat().st_mode)
        yield temporary
        temporary.chmod(mode)
        _sync(temporary, os.O_WRONLY)
        temporary.replace(target)
    if os.name == "posix":  # elsewhere a directory cannot be opened
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
