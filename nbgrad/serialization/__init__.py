"""`save` and `load`. What they write (see docs/saving.md) must open in every later release."""

import json
import os
from typing import IO, Any

from nbgrad.serialization import pytorch, source, structure, tensors, writing
from nbgrad.serialization.errors import BadFile, parsing, require
from nbgrad.serialization.header import Safetensors, is_safetensors
from nbgrad.serialization.locations import MapLocation, Placement

__all__ = ["load", "save"]

VERSION = 2
_METADATA_KEY = "nbgrad"
_FOREIGN: dict[bytes | tuple[bytes, ...], str] = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a bare pickle, which can run code.",
    b"\x93NUMPY": "a NumPy array. Use numpy.load.",
    b"\x1f\x8b": "a gzip file. Pass gzip.open(path).",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull.",
}

File = str | os.PathLike[str] | IO[bytes]


def save(obj: Any, f: File) -> None:
    """Write tensors, arrays and plain values, nested in containers, as a safetensors file.

    ``f`` is a path or a binary file. A path is replaced atomically, so a failure leaves the old
    file whole. Tied weights stay tied.

    >>> nbgrad.save({"epoch": 3, "weight": nbgrad.ones(2)}, "checkpoint.pt")  # doctest: +SKIP
    """
    root, places, version = structure.encode(obj)
    records, entries = tensors.pack(places)
    manifest = {
        "version": version,
        "root": root,
        "tensors": records,
        "entries": {name: entry.shape for name, entry in entries.items()},
    }
    writing.write(f, entries, {_METADATA_KEY: json.dumps(manifest, separators=(",", ":"))})


def load(
    f: File,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read what `save` or PyTorch's ``torch.save`` wrote, or any other safetensors file as a dict.

    Tensors return to the devices they were saved from, unless ``map_location`` gives one device
    for all, a dict from saved devices to new ones, or a function ``(cpu_tensor, saved_device)``
    that returns the tensor where it belongs. ``mmap`` maps a path's file copy-on-write instead of
    reading it. Loading never runs a file's code, even with ``weights_only=False``.
    """
    for name, flag in (("weights_only", weights_only), ("mmap", mmap)):
        if flag is not None and not isinstance(flag, bool):
            raise TypeError(f"load(): {name} must be a bool or None, not {type(flag).__name__}")
    placement = Placement(map_location)
    try:
        with source.opened(f, bool(mmap), _survey) as reader:
            if isinstance(reader, pytorch.Checkpoint):
                return reader.load(placement)
            if _METADATA_KEY not in reader.metadata:
                whole = tensors.whole_entries(reader)
                return dict(zip(reader.entries, tensors.unpack(whole, reader, placement)))
            root, records = _read_manifest(reader)
            loaded = tensors.unpack(records, reader, placement)
            with parsing("structure"):
                return structure.Decoder(loaded, reader.source.size).decode(root)
    except BadFile as error:
        label = os.fspath(f) if isinstance(f, (str, os.PathLike)) else getattr(f, "name", f)
        raise RuntimeError(f"cannot load {label!r}: {error}") from None


def _survey(file: source.Source) -> Safetensors | pytorch.Checkpoint:
    opening = file.read(32)
    if is_safetensors(opening):
        return Safetensors(file)
    if opening.startswith(pytorch.ZIP_MAGIC):
        return pytorch.Archive(file)
    if opening.startswith(b"\x80") and pytorch.STREAM_MAGIC in opening:
        return pytorch.Stream(file)
    problem = "it is not a safetensors file, nor one that torch.save wrote"
    for magic, what in _FOREIGN.items():
        if opening.startswith(magic):
            raise BadFile(f"{problem}, and looks like {what}")
    raise BadFile(f"{problem}: it starts with {opening[:16]!r}")


def _read_manifest(reader: Safetensors) -> tuple[Any, list[tensors.Record]]:
    with parsing("manifest"):
        manifest = json.loads(reader.metadata[_METADATA_KEY])
        version = manifest["version"]
        require(type(version) is int and version >= 1, f"{version!r} is not a format version")
        if version > VERSION:
            raise BadFile(
                f"it has format version {version}, and this nbgrad reads up to version {VERSION}. "
                "Upgrade nbgrad."
            )
        listed = {name: tuple(shape) for name, shape in manifest["entries"].items()}
        held = {name: entry.shape for name, entry in reader.entries.items()}
        changed = sorted({name for name, _ in listed.items() ^ held.items()})
        require(not changed, f"the entries {changed[:5]} were added, removed or reshaped")
        return manifest["root"], [tensors.parse(each, reader) for each in manifest["tensors"]]
