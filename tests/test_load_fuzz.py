"""Seeded mutations of valid files. Each must load correctly, or be refused with a reason.

For a longer search, set NBGRAD_FUZZ_ROUNDS to the number of mutations of each file.
"""

import io
import json
import os
import pickletools
import re

import pytest
import safetensors.numpy
from checkpoints import DATA, contents, in_either, members_of, zipped

import nbgrad

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pickletools"),
]

ROUNDS = int(os.environ.get("NBGRAD_FUZZ_ROUNDS", "150"))
EXTREMES = [0, 1, 2, 3, 12, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]
ZIP, STREAM, *OURS = (
    (DATA / name).read_bytes()
    for name in (
        "torch_zip.pt",
        "torch_stream.pt",
        "version_1.safetensors",
        "version_2.safetensors",
    )
)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def with_bytes_changed(data, rng):
    at, other, length = *rng.integers(len(data), size=2), pick(rng, [1, 2, 4, 8])
    head, tail = data[:at], data[at:]
    return pick(
        rng,
        [
            *[head + bytes([tail[0] ^ 1 << int(rng.integers(8))]) + tail[1:]] * 3,
            head + rng.bytes(length) + tail[length:],
            head + pick(rng, EXTREMES).to_bytes(8, "little")[:length] + tail[length:],
            head + data[other : other + length] + tail[length:],
            head + rng.bytes(length) + tail,
            head + tail[length:],
            head,
        ],
    )


def with_instructions_changed(program, rng):
    """Still a well-formed sequence, so that it gets past the parser."""
    listed = list(pickletools.genops(program))
    starts = [start for _, _, start in listed]
    pieces = [program[a:b] for a, b in zip(starts, [*starts[1:], len(program)])]
    numbers = [at for at, (op, _, _) in enumerate(listed) if op.name == "BININT1"]
    names = [at for at, (op, _, _) in enumerate(listed) if op.name in ("GLOBAL", "BINGET")]
    match rng.integers(4):
        case 0:
            number = pick(rng, [*EXTREMES, -1]).to_bytes(9, "little", signed=True)
            pieces[pick(rng, numbers)] = b"\x8a\x09" + number
        case 1:
            pieces[pick(rng, numbers)] = pieces[pick(rng, numbers)]
        case 2:
            pieces[pick(rng, names)] = pieces[pick(rng, names)]
        case 3:
            at = rng.integers(len(pieces))
            pieces[at] = pick(rng, [b"", pick(rng, pieces), pieces[at] + pick(rng, pieces)])
    return b"".join(pieces)


def with_json_changed(text, rng):
    """One number, string or constant becomes another value."""
    token = pick(rng, list(re.finditer(r'"(?:[^"\\]|\\.)*"|-?[\d.]+|true|false|null', text)))
    others = [-1, 1.5, None, True, [], {}, [[]], "", "F64", "U8", "weight", "meta", "complex128"]
    new = json.dumps(pick(rng, EXTREMES + others))
    return text[: token.start()] + new + text[token.end() :]


def with_header_changed(data, rng):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    if "__metadata__" in header and rng.integers(4):
        header["__metadata__"]["nbgrad"] = with_json_changed(header["__metadata__"]["nbgrad"], rng)
        text = json.dumps(header).encode()
    else:
        text = with_json_changed(json.dumps(header), rng).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + length :]


def tensors_in(value):
    found, seen, waiting = [], set(), [value]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                waiting += [*value, *value.values()]
            elif isinstance(value, (list, tuple, set, frozenset)):
                waiting += value
            elif isinstance(value, nbgrad.Tensor):
                found.append(value)
            else:
                assert not type(value).__module__.startswith("nbgrad.serialization")
    return found


def survivors(mutate):
    """The mutated files that load, each with its result, whose tensors lie inside their memory."""
    refused = 0
    for _ in range(ROUNDS):
        data = mutate()
        try:
            result = nbgrad.load(file := io.BytesIO(data), "cpu")
        except RuntimeError as error:
            assert re.match(r"cannot load <.*?>: (its? |'|\")", str(error)), error
            refused += 1
            continue
        for tensor in tensors_in(result):
            if tensor.numel() and not tensor.is_meta and not tensor.is_zerotensor():
                last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
                assert 0 <= tensor.storage_offset() + last < len(tensor._storage) <= len(data)
        yield data[: file.tell()], result
    assert 0 < refused < ROUNDS


def test_a_damaged_archive_gives_its_contents_or_nothing(rng):
    expected = in_either(contents(nbgrad))
    for _, result in survivors(lambda: with_bytes_changed(ZIP, rng)):
        assert in_either(result) == expected


def changed_pickle(rng):
    members = members_of(ZIP)
    change = pick(rng, [with_instructions_changed] * 3 + [with_bytes_changed])
    return zipped(members | {"data.pkl": change(members["data.pkl"], rng)})


TORCH_MUTATIONS = {"pickle": changed_pickle, "stream": lambda rng: with_bytes_changed(STREAM, rng)}


@pytest.mark.parametrize("kind", TORCH_MUTATIONS)
def test_changed_pytorch_files_are_safe(kind, rng):
    assert list(survivors(lambda: TORCH_MUTATIONS[kind](rng)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TORCH_MUTATIONS)
def test_changed_pytorch_files_mean_what_they_do_to_pytorch(kind, rng, torch):
    compared = 0
    for data, result in survivors(lambda: TORCH_MUTATIONS[kind](rng)):
        if any(tensor.numel() > 10_000 for tensor in tensors_in(result)):
            continue  # expanded, and too long to list
        if re.search(r"index=\d{3}", repr(in_either(result))):
            continue  # PyTorch wraps a device's index to 8 bits
        try:
            with torch.serialization.safe_globals([bytes]):
                theirs = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception:
            continue  # it refuses some that mean something to us
        assert in_either(result) == in_either(theirs)
        compared += 1
    assert compared


@pytest.mark.parametrize("change", [with_bytes_changed, with_header_changed])
def test_changed_files_of_ours_are_safe(change, rng):
    assert list(survivors(lambda: change(pick(rng, OURS), rng)))


@pytest.mark.parametrize("change", [with_bytes_changed, with_header_changed])
def test_changed_safetensors_mean_what_they_do_to_the_library(change, rng):
    arrays = {name: rng.normal(size=(8, 3)).astype(name) for name in ("f8", "f2", "i1", "c8")}
    original = safetensors.numpy.save(arrays)
    for data, result in survivors(lambda: change(original, rng)):
        theirs = {name: (e["shape"], e["data"]) for name, e in safetensors.deserialize(data)}
        assert {name: (list(t.shape), t.numpy().tobytes()) for name, t in result.items()} == theirs
