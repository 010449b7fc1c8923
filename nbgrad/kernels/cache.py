"""Compiled code on disk: one file per kernel, named by a hash of all that shaped it.

A file is a SHA-256 of its name and payload, then the payload. It appears by an atomic rename, so
processes can share the folder. One that fails the check is a miss and gets overwritten, and a
folder that cannot be written only costs the compilation again.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PACKAGE = Path(__file__).parents[1]
# All of this layer and what it imports, as any of it may run between a description and its code.
SOURCES = sorted([*_PACKAGE.glob("core/*.py"), *_PACKAGE.glob("kernels/**/*.py")])


def _stamps() -> list[int]:
    return [os.stat(path).st_mtime_ns for path in SOURCES]


_STAMPS_AT_IMPORT = _stamps()


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NBGRAD_CACHE_DIR") or Path(user_cache, "nbgrad"))


def fingerprint(facts: str, libraries: Iterable[Path] = ()) -> bytes:
    """A hash of a code generator: its facts, our sources, others' files and Numba's settings."""
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("NUMBA_") and item[0] != "NUMBA_ENABLE_CUDASIM"
    )
    files = b"".join(map(Path.read_bytes, [*SOURCES, *libraries]))
    return hashlib.sha256(f"{facts} {settings}".encode() + files).digest()


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> bytes | None:
    try:
        content = (folder() / name).read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if content[:_CHECKSUM_BYTES] == _checksum(name, payload) else None


def store(name: str, payload: bytes) -> None:
    draft = folder() / f"{name}.{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        if _stamps() != _STAMPS_AT_IMPORT:  # an upgrade: this process may mix two versions
            return
        draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(name, payload) + payload)
            draft.replace(draft.with_name(name))
        finally:
            draft.unlink(missing_ok=True)
