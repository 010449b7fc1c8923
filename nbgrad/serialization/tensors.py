"""Tensors as records that view a file's entries. Records that view one entry share memory."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes, layout
from nbgrad.core.devices import HOST, device
from nbgrad.core.spec import BATCHED, CONJ, NEG, ZERO, Spec, spec_of
from nbgrad.graph.base import alias, aliases_of, allocate, as_class, make, zero_tensor
from nbgrad.graph.families.maps import convert
from nbgrad.nn.parameter import Parameter
from nbgrad.ops.host import NDArray, host_values
from nbgrad.serialization.errors import BadFile, naturals, require
from nbgrad.serialization.header import Entry, Safetensors
from nbgrad.serialization.locations import Placement
from nbgrad.serialization.source import Contents
from nbgrad.serialization.structure import Path, Place

_FLAGS = {"conj": CONJ, "neg": NEG, "zero": ZERO}
META = device("meta")
_PIECE = 16 << 20  # the most bytes that are rearranged, or fetched from a device, at once


class Record(NamedTuple):
    spec: Spec  # with the device that it was saved from
    entry: str | None  # None for a zero or meta tensor
    offset: int = 0
    requires_grad: bool = False
    parameter: bool = False
    array: bool = False  # it becomes a NumPy array, so it stays on the host

    def checked(self, held: int) -> Record:
        """Itself, if it is safe over an entry of so many bytes: kernels trust its layout."""
        dtype = self.spec.dtype
        needed = (self.offset + self.spec.span) * dtype.itemsize if self.entry is not None else 0
        require(needed <= held, f"a tensor needs {needed} bytes of the shorter {self.entry!r}")
        is_float = dtype.kind >= dtypes.FLOATING
        require(is_float or not self.requires_grad, f"{dtype} cannot require grad")
        return self

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        optional = {
            "strides": None if spec.contiguous else spec.strides,
            "offset": self.offset,
            "requires_grad": self.requires_grad,
            "parameter": self.parameter,
            "array": self.array,
            **{name: bool(spec.flags & flag) for name, flag in _FLAGS.items()},
        }
        return {
            "entry": self.entry,
            "shape": spec.shape,
            "dtype": spec.dtype.name,
            "device": str(spec.device),
            **{name: value for name, value in optional.items() if value},
        }


class _View(NamedTuple):
    owner: int  # the number of the tensor whose values are the entry
    spec: Spec
    offset: int


def checked_spec(
    shape: layout.Shape,
    strides: layout.Strides | None,
    dtype: dtypes.dtype,
    where: device,
    flags: int = 0,
) -> Spec:
    layout.check_shape(shape)
    require(strides is None or len(strides) == len(shape), f"{strides} are not strides of {shape}")
    require(dtype.is_complex or not flags & CONJ, f"{dtype} has no conjugate")
    require(dtype is not dtypes.bool_ or not flags & NEG, f"{dtype} has no negative")
    return spec_of(shape, strides, dtype, where, flags)


def parse(fields: dict[str, Any], reader: Safetensors) -> Record:
    shape = naturals(fields["shape"], "a shape")
    strides = naturals(fields["strides"], "strides") if "strides" in fields else None
    (offset,) = naturals([fields.get("offset", 0)], "an offset")
    dtype, name = dtypes.BY_NAME[fields["dtype"]], fields["entry"]
    flags = sum(flag for key, flag in _FLAGS.items() if fields.get(key))
    spec = checked_spec(shape, strides, dtype, device(fields["device"]), flags)
    require((name is not None) == _has_values(spec), "only zero and meta tensors have no entry")
    held = 0
    if name is not None:
        entry = reader.entries[name]
        require(entry.dtype is _stored_as(dtype), f"{name!r} holds {entry.dtype}, not {dtype}")
        require(dtype is entry.dtype or entry.shape[-1:] == (2,), f"{name!r} does not hold pairs")
        held = entry.nbytes
    traits = (bool(fields.get(each)) for each in ("requires_grad", "parameter", "array"))
    return Record(spec, name, offset, *traits).checked(held)


def whole_entries(reader: Safetensors) -> list[Record]:
    """The records that a file from another writer implies."""
    return [
        Record(spec_of(entry.shape, None, entry.dtype, HOST), name)
        for name, entry in reader.entries.items()
    ]


def _check_sharing(records: Sequence[Record]) -> None:
    """An entry is read once for each dtype and device, so many would multiply the file's size."""
    kinds: dict[str, tuple[dtypes.dtype, device]] = {}
    for spec, name, *_ in records:
        if name is not None and spec.numel:
            kind = spec.dtype, spec.device
            if kinds.setdefault(name, kind) != kind:
                raise BadFile(f"it gives {name!r} more than one dtype or device")


def _read(contents: Contents, name: str, spec: Spec) -> NDArray:
    if not spec.numel:
        return np.empty(0, spec.dtype.numpy)
    values = contents.read(name, spec.dtype)
    if spec.dtype is dtypes.bool_ and values.view(np.uint8).max() > 1:
        np.not_equal(values.view(np.uint8), 0, out=values)  # kernels assume 0 or 1
    return values


def unpack(records: Sequence[Record], contents: Contents, placement: Placement) -> list[Tensor]:
    _check_sharing(records)
    memories: dict[tuple[Any, ...], Tensor] = {}
    loaded = []
    for spec, name, offset, requires_grad, parameter, is_array in records:
        if name is not None:
            key = name, spec.dtype, spec.device, not spec.numel, is_array
            offset = offset if spec.numel else 0
            if key not in memories:
                values = _read(contents, name, spec)
                flat = make(spec_of(values.shape, None, spec.dtype, HOST), values)
                memories[key] = flat if is_array else placement.moved(flat, spec.device)
            memory = memories[key]
            placed = spec_of(spec.shape, spec.strides, spec.dtype, memory.device, spec.flags)
            tensor = make(placed, memory._storage, memory._offset + offset, aliases_of(memory))
        elif spec.flags & ZERO:
            nothing = allocate(spec_of((0,), None, spec.dtype, HOST))
            where = placement.moved(nothing, spec.device).device
            tensor = zero_tensor(spec_of(spec.shape, None, spec.dtype, where))
        else:
            tensor = allocate(spec.form)
        tensor = as_class(tensor, Parameter if parameter else Tensor)
        loaded.append(tensor.requires_grad_(requires_grad))
    return loaded


def pack(places: Sequence[Place]) -> tuple[list[dict[str, Any]], dict[str, Entry]]:
    """A record for each tensor, by its number, and the entries to write."""
    tensors = {place.number: place.tensor for place in places}
    if any(tensor._spec.flags & BATCHED for tensor in tensors.values()):
        raise RuntimeError("save(): a batched tensor stands for many values: save outside vmap")
    views = dict(_views(tensors))
    names: dict[int, str] = {}
    entries: dict[str, Entry] = {}
    # Top-level keys choose their names first, and each gets an entry for other readers to find.
    for path, tensor, number, _ in sorted(places, key=lambda place: not _is_top_key(place.path)):
        owns_entry = number in views and views[number].owner == number and number not in names
        if owns_entry or (number in views and _is_top_key(path)):
            name = _free_name(path, entries)
            entries[name] = entries[names[number]] if number in names else _entry(tensor)
            names.setdefault(number, name)
    records, arrays = [], {place.number for place in places if place.is_array}
    for number, tensor in tensors.items():
        if number in views:
            owner, spec, offset = views[number]
            record = Record(spec, names[owner], offset)
        else:
            record = Record(tensor._spec.form.with_flags(tensor._spec.flags & ZERO), None)
        record = record._replace(
            requires_grad=tensor.requires_grad,
            parameter=type(tensor) is Parameter,
            array=number in arrays,
        )
        records.append(record.to_json())
    return records, entries


def _has_values(spec: Spec) -> bool:
    return not spec.flags & ZERO and spec.device is not META


def _stored_as(dtype: dtypes.dtype) -> dtypes.dtype:
    return dtypes.float64 if dtype is dtypes.complex128 else dtype


def _is_plain(spec: Spec) -> bool:
    """Whether the memory holds the values, in row-major order."""
    return spec.contiguous and not spec.flags & (CONJ | NEG)


def _views(tensors: dict[int, Tensor]) -> Iterator[tuple[int, _View]]:
    """Where each tensor that has values will find them."""
    by_memory = defaultdict(list)
    for number, tensor in tensors.items():
        spec, start = tensor._spec.untracked, tensor._offset
        if _has_values(spec):
            order = start, -spec.span, not _is_plain(spec), number
            by_memory[id(tensor._storage), spec.dtype].append((order, spec))
    for group in by_memory.values():
        owners: dict[tuple[Spec, int], int] = {}
        # In this order, the plain tensor that reaches furthest covers a view if any does.
        cover, cover_start, cover_stop = 0, 0, 0
        for (start, _, _, number), spec in sorted(group):
            if spec.numel and start + spec.span <= cover_stop:
                yield number, _View(cover, spec, start - cover_start)
                continue
            yield number, _View(owners.setdefault((spec, start), number), spec.form, 0)
            if spec.numel and _is_plain(spec):
                cover, cover_start, cover_stop = number, start, start + spec.span


def _entry(tensor: Tensor) -> Entry:
    spec = tensor._spec
    stored = _stored_as(spec.dtype)
    shape = spec.shape if stored is spec.dtype else (*spec.shape, 2)
    return Entry(stored, shape, functools.partial(_pieces, alias(tensor, spec.untracked)))


def _pieces(tensor: Tensor) -> Iterator[NDArray]:
    """The bytes of its values in row-major order: its own memory, if plain and on the host."""
    spec, size = tensor._spec, tensor._spec.dtype.itemsize
    if spec.numel * size > _PIECE:
        dim = next(dim for dim, length in enumerate(spec.shape) if length > 1)
        length = spec.shape[dim]
        step = max(1, _PIECE // (spec.numel // length * size))
        for start in range(0, length, step):
            shape = layout.replaced(spec.shape, dim, min(step, length - start))
            offset = tensor._offset + start * spec.strides[dim]
            yield from _pieces(make(spec.viewed(shape, spec.strides), tensor._storage, offset))
    elif spec.numel:
        if not _is_plain(spec):
            tensor = convert(tensor, spec.form)
        as_bytes = spec_of((spec.numel * size,), None, dtypes.uint8, spec.device)
        yield host_values(make(as_bytes, tensor._storage, tensor._offset * size))


def _is_top_key(path: Path) -> bool:
    return len(path) == 1 and isinstance(path[0], str)


def _free_name(path: Path, taken: dict[str, Entry]) -> str:
    parts = [
        str(key) if isinstance(key, str) or (type(key) is int and abs(key) < 2**63) else "_"
        for key in path or ("tensor",)
    ]
    name = ".".join(parts).encode(errors="backslashreplace").decode()  # names must be UTF-8
    while name in taken or name == "__metadata__":
        name += f"#{len(taken)}"
    return name
