"""The two kinds of file that ``torch.save`` writes. Each is a pickle, and storages beside it."""

import io
import itertools
import struct
import zipfile
import zlib
from typing import Any, NamedTuple

from nbgrad.core import dtypes
from nbgrad.ops.host import NDArray
from nbgrad.serialization import tensors, unpickling
from nbgrad.serialization.allowed import Allowed
from nbgrad.serialization.errors import BadFile, parsing, require
from nbgrad.serialization.locations import Placement
from nbgrad.serialization.source import Contents, Source

ZIP_MAGIC = b"PK\x03\x04"
STREAM_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # in the first pickle
_STREAM_VERSION = 1001
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of a name and of padding


class _Block(NamedTuple):
    start: int
    nbytes: int
    checksum: int = 0  # which is what torch.save writes when told not to compute one

    def verify(self, data: Any, name: str) -> None:
        if self.checksum and zlib.crc32(data) != self.checksum:
            raise BadFile(f"it is damaged: {name} does not match its checksum")


class Checkpoint(Contents):
    """The pickle runs twice: first without values, so that a bad file costs no memory."""

    blocks: dict[str, _Block]
    is_big_endian = False

    def __init__(self, source: Source, program: unpickling.Program) -> None:
        self.source, self.program = source, program
        rehearsal = Allowed(source.size)
        unpickling.run(program, rehearsal)
        self.storages, self.records = rehearsal.storages, rehearsal.records

    def read(self, name: str, dtype: dtypes.dtype) -> NDArray:
        block = self.blocks[name]
        values = self.source.values_at(block.start, block.nbytes, dtype)
        if not self.source.mapped:  # the point of mapping is to read only what is used
            block.verify(values, f"the storage {name!r}")
        return values.byteswap(inplace=True) if self.is_big_endian else values

    def load(self, placement: Placement) -> Any:
        loaded = tensors.unpack(self.records, self, placement)
        return unpickling.run(self.program, Allowed(self.source.size, loaded))


class Archive(Checkpoint):
    """A zip archive with one folder, which holds data.pkl and each storage as data/KEY."""

    def __init__(self, source: Source) -> None:
        self.source, self.end = source, source.size
        with parsing("zip directory"):
            members = _members(source)
        pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise BadFile("it is a zip archive, but not one that torch.save wrote")
        folder = pickles[0].removesuffix("data.pkl")
        if f"{folder}constants.pkl" in members:
            raise BadFile("it is a TorchScript program: save the module's state_dict() instead")
        with parsing("zip directory"):
            blocks = {name.removeprefix(folder): _block(source, members[name]) for name in members}
            # Members that overlap could make a small file fill any amount of memory.
            for first, second in itertools.pairwise(sorted(blocks.values())):
                require(first.start + first.nbytes <= second.start, "members overlap")
            order = self._bytes(blocks, "byteorder") if "byteorder" in blocks else b"little"
            require(order in (b"little", b"big"), f"{order[:20]!r} is not a byte order")
        self.is_big_endian = order == b"big"
        super().__init__(source, unpickling.parse(io.BytesIO(self._bytes(blocks, "data.pkl"))))
        with parsing("zip directory"):
            self.blocks = {key: blocks[f"data/{key}"] for key in self.storages}
            for key, storage in self.storages.items():
                claimed, held = storage.nbytes, self.blocks[key].nbytes
                require(claimed == held, f"storage {key!r} needs {claimed} bytes but has {held}")

    def _bytes(self, blocks: dict[str, _Block], name: str) -> bytes:
        data = self.source.bytes_at(blocks[name].start, blocks[name].nbytes)
        blocks[name].verify(data, name)
        return bytes(data)


def _members(source: Source) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(source) as archive:  # type: ignore[call-overload]
            listed = archive.infolist()
    except zipfile.BadZipFile as error:
        raise BadFile(f"it is a zip archive that is truncated or damaged ({error})") from None
    members = {each.filename: each for each in listed}
    require(len(members) == len(listed), "two members have one name")
    # The directory is found from the end, so it could be that of a later archive.
    first = min((each.header_offset for each in listed), default=0)
    require(first == 0, "it does not list the first member. Are there two archives in one file?")
    return members


def _block(source: Source, member: zipfile.ZipInfo) -> _Block:
    """Where a member's bytes are. `ZipFile.open` would copy them, and cannot be mapped."""
    name = member.filename
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        raise BadFile(
            f"{name!r} is compressed or encrypted, which torch.save never does. Pack the archive "
            "again without that, as zip -0 does."
        )
    header = source.bytes_at(member.header_offset, _LOCAL_HEADER.size, repr(name))
    magic, name_length, padding = _LOCAL_HEADER.unpack(header)
    spelled = member.orig_filename.encode("utf-8" if member.flag_bits & 0x800 else "cp437")
    is_there = magic == ZIP_MAGIC and source.read(name_length) == spelled
    require(is_there, f"{name!r} is not where it is said to be")
    require(member.file_size == member.compress_size, f"{name!r} has two sizes")
    start = member.header_offset + _LOCAL_HEADER.size + name_length + padding
    source.require(start + member.file_size, repr(name))
    return _Block(start, member.file_size, member.CRC)


class Stream(Checkpoint):
    """The format before PyTorch 1.6: five pickles, then each storage after its length.

    They hold a magic number, a version, facts about the machine, the object, and the keys of its
    storages. The values are little-endian whatever the machine.
    """

    def __init__(self, source: Source) -> None:
        source.seek(0)
        _, version, _, program, listing = (unpickling.parse(source) for _ in range(5))
        self.end, self.blocks = source.tell(), {}
        super().__init__(source, program)
        with parsing("list of storages"):
            number, keys = (unpickling.run(each, Allowed(0)) for each in (version, listing))
            require(type(number) is int and number == _STREAM_VERSION, "its version is unknown")
            keys = [unpickling.typed(k, "a key", str) for k in unpickling.typed(keys, "it", list)]
            require(sorted(keys) == sorted(self.storages), "the pickle uses other storages")
            for key in keys:
                storage = self.storages[key]
                length = int.from_bytes(source.bytes_at(self.end, 8), "little")
                claimed, held = storage.nbytes, length * storage.dtype.itemsize
                require(claimed == held, f"storage {key!r} needs {claimed} bytes but has {held}")
                self.blocks[key] = _Block(self.end + 8, held)
                self.end += 8 + held
        source.require(self.end, "data")
