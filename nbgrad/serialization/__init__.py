"""`save` and `load`. What they write (see docs/saving.md) must open in every later release."""

import json
import os
from typing import IO, Any

from nbgrad.serialization import reading, structure, tensors, writing
from nbgrad.serialization.errors import BadFile, parsing, require
from nbgrad.serialization.locations import MapLocation, Placement

__all__ = ["load", "save"]

VERSION = 1
_METADATA_KEY = "nbgrad"  # just one, since safetensors writes several in a random order

File = str | os.PathLike[str] | IO[bytes]


def save(obj: Any, f: File) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, as a safetensors file.

    ``f`` is a path or a binary file. A path is replaced atomically, so a failure leaves the old
    file whole. Tied weights stay tied.

    >>> nbgrad.save({"epoch": 3, "weight": nbgrad.ones(2)}, "checkpoint.pt")  # doctest: +SKIP
    """
    root, places = structure.encode(obj)
    records, entries = tensors.pack(places)
    manifest = {
        "version": VERSION,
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
    """Read what `save` wrote, or any other safetensors file as a flat dict.

    Tensors return to the devices they were saved from, unless ``map_location`` gives one device
    for all, a dict from saved devices to new ones, or a function ``(cpu_tensor, saved_device)``
    that returns the tensor where it belongs. ``mmap`` maps a path's file copy-on-write instead of
    reading it. Loading never runs code: ``weights_only=False`` permits that, but no file needs it.
    """
    for name, flag in (("weights_only", weights_only), ("mmap", mmap)):
        if flag is not None and not isinstance(flag, bool):
            raise TypeError(f"load(): {name} must be a bool or None, not {type(flag).__name__}")
    placement = Placement(map_location)
    try:
        with reading.opened(f, mapped=bool(mmap)) as reader:
            if _METADATA_KEY not in reader.metadata:
                whole = tensors.whole_entries(reader)
                return dict(zip(reader.entries, tensors.unpack(whole, reader, placement)))
            root, records = _read_manifest(reader)
            loaded = tensors.unpack(records, reader, placement)
            with parsing("structure"):
                return structure.decode(root, loaded)
    except BadFile as error:
        label = os.fspath(f) if isinstance(f, (str, os.PathLike)) else getattr(f, "name", f)
        raise RuntimeError(f"cannot load {label!r}: {error}") from None


def _read_manifest(reader: reading.Reader) -> tuple[Any, list[tensors.Record]]:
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
