"""`load` on what PyTorch's ``torch.save`` writes."""

import argparse
import collections
import gzip
import io
import os
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import processes
import pytest
from checkpoints import DATA, STREAM, Run, contents, in_either, members_of, zipped

import nbgrad

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:Sparse")]

STORED = ["torch_zip.pt", "torch_stream.pt"]
ZIP = (DATA / "torch_zip.pt").read_bytes()
both_formats = pytest.mark.parametrize("options", [{}, STREAM], ids=["zip", "stream"])


def loaded(data, *args):
    return nbgrad.load(io.BytesIO(data), *args)


def written(torch, obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", STORED)
def test_stored_files(name, mmap, tmp_path):
    path = tmp_path / "misnamed.safetensors"
    (DATA / name).copy(path)
    back = nbgrad.load(path, mmap=mmap)
    assert in_either(back) == in_either(contents(nbgrad))
    assert back["tied"] is back["base"]
    back["base"].add_(100)
    assert back["views"][1].tolist() == [[104, 106], [108, 110]]
    assert back["parameters"][0][0, 0] == 100 and back["views"][0]._version == 1
    assert path.read_bytes() == (DATA / name).read_bytes()


def test_pytorch_is_not_imported():
    def scenario():
        import sys

        sys.modules["torch"] = sys.modules["safetensors"] = None
        print(nbgrad.load("tests/data/torch_zip.pt")["views"][2].item())

    assert processes.run(scenario) == "11.0"


def test_a_run_from_cuda_resumes():
    state = nbgrad.load(DATA / "torch_run_tagged_cuda.pt", map_location="cpu")
    assert state["model"]["0.weight"].data_ptr() == state["model"]["2.weight"].data_ptr()
    assert state["model"]._metadata["1"] == {"version": 2}
    run = Run(nbgrad)
    for name, part in run.parts.items():
        part.load_state_dict(state[name])
    run.train(3)
    for name, tensor in run.model.state_dict().items():
        np.testing.assert_allclose(tensor.numpy(), state["later"][name].numpy(), rtol=0, atol=1e-12)
    nbgrad.save([part.state_dict() for part in run.parts.values()], io.BytesIO())


def test_map_location(last_accel):
    path, seen = DATA / "torch_run_tagged_cuda.pt", set()
    expected = nbgrad.load(path, "cpu")["model"]["0.weight"].tolist()
    for choice in (
        last_accel,
        {"cuda:1": last_accel},
        lambda storage, tag: seen.add(tag) or storage.to(last_accel),
    ):
        model = nbgrad.load(path, choice)["model"]
        assert (str(model["0.weight"].device), model["0.weight"].tolist()) == (last_accel, expected)
        model["0.weight"].zero_()
        assert not model["2.weight"].cpu().numpy().any()
    assert seen == {"cuda:1"}
    assert nbgrad.load(path, "meta")["model"]["0.weight"].is_meta
    with pytest.raises(RuntimeError, match=r"deserialize.*cuda:99.*map_location='cpu'"):
        nbgrad.load(path, {"cuda:1": "cuda:99"})


def test_tensors_that_were_on_a_gpu(torch, real_gpu):
    theirs = torch.arange(12.0, device=real_gpu).view(3, 4)[1:].t()
    assert in_either(loaded(written(torch, theirs))) == in_either(theirs)


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_each_protocol(torch, options, protocol):
    obj = contents(torch) | {
        "more": [frozenset([1]), bytearray(b"ab"), collections.defaultdict(list, a=[1]), 2**3000],
        "long": list(map(str, range(1500))),
        "numpy": [np.float32(0.5), np.True_, np.eye(2, 3).T, np.zeros((0, 2), "c8"), np.arange(3)],
    }
    assert in_either(loaded(written(torch, obj, pickle_protocol=protocol, **options))) == (
        in_either(obj)
    )


@both_formats
def test_random_views(torch, options, rng):
    base, views = torch.arange(200.0), []
    for rank in rng.integers(4, size=100):
        shape, strides = rng.integers(5, size=rank).tolist(), rng.integers(12, size=rank).tolist()
        views.append(base.as_strided(shape, strides, int(rng.integers(50))))
    assert in_either(loaded(written(torch, views, **options))) == in_either(views)


def test_identity_attributes_and_version(torch):
    weight, cycle = torch.nn.Parameter(torch.ones(1)), []
    weight.decay, weight._leaf_node, weight.sum = False, "private", "hides a method"
    cycle.append(cycle)
    obj = [{weight: 1}, weight, torch.nn.Buffer(torch.ones(1)), cycle, torch.__version__]
    table, weight, buffer, cycle, version = loaded(written(torch, obj))
    assert table[weight] == 1 and cycle[0] is cycle and version == str(torch.__version__)
    assert weight.decay is False and buffer.persistent is True
    weight.sum().backward()
    assert weight.grad.tolist() == [1]


def test_an_empty_storage_under_two_dtypes(torch):
    obj = [empty := torch.empty(0), empty.view(torch.int32)]
    assert in_either(loaded(written(torch, obj))) == in_either(obj)


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_bsc"])
def test_sparse(torch, layout):
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 0]])
    blocksize = (1, 2) if layout == "sparse_bsc" else None
    theirs = dense.to_sparse(layout=getattr(torch, layout), blocksize=blocksize)
    ours, parameter = loaded(written(torch, [theirs, torch.nn.Parameter(theirs)]))
    assert ours.layout is parameter.layout is getattr(nbgrad, layout) and parameter.requires_grad
    assert ours.to_dense().tolist() == dense.tolist()
    with pytest.raises(RuntimeError, match="cannot be checked on meta"):
        loaded(written(torch, theirs), "meta")


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (lambda torch: torch.tensor([[5]]), "index 5"),
        (lambda torch: torch.tensor([[0]]).expand(1, 2**40), "more entries than it holds"),
    ],
)
def test_bad_sparse_indices(torch, indices, message):
    class Sparse:
        def __reduce__(self):
            parts = (where := indices(torch)), torch.ones(1).expand(where.shape[1]), (3,)
            return torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, parts)

    with pytest.raises(RuntimeError, match=f"cannot load.*{message}"):
        loaded(written(torch, Sparse()))


OPTIMIZERS = ["Adam", "AdamW", "NAdam", "Adagrad", "Adadelta", "RMSprop", "SGD"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_resume(torch, name):
    def start(xp, values):
        x = xp.tensor(values, dtype=xp.float64, requires_grad=True)
        return x, getattr(xp.optim, name)([x], lr=0.1)

    def advance(x, optimizer):
        for _ in range(2):
            x.grad = x.detach() * 2
            optimizer.step()
        return x.tolist()

    theirs = start(torch, [1.0, -2.0])
    ours = start(nbgrad, advance(*theirs))
    ours[1].load_state_dict(loaded(written(torch, theirs[1].state_dict())))
    tolerance = 1e-7 if name == "NAdam" else 1e-12  # its product of momenta is float32
    np.testing.assert_allclose(advance(*ours), advance(*theirs), rtol=tolerance)


# Each takes a number that changes its settings, which the loaded state must override.
SCHEDULERS = {
    "StepLR": lambda s, o, n: s.StepLR(o, n),
    "MultiStepLR": lambda s, o, n: s.MultiStepLR(o, [n, 5, 5]),
    "ExponentialLR": lambda s, o, n: s.ExponentialLR(o, 1 / n),
    "ConstantLR": lambda s, o, n: s.ConstantLR(o, 1 / n, 3 * n),
    "LinearLR": lambda s, o, n: s.LinearLR(o, 1 / n, total_iters=3 * n),
    "PolynomialLR": lambda s, o, n: s.PolynomialLR(o, 3 * n, n),
    "CosineAnnealingLR": lambda s, o, n: s.CosineAnnealingLR(o, 6 * n, 0.01),
    "WarmRestarts": lambda s, o, n: s.CosineAnnealingWarmRestarts(o, n, 2),
    "LambdaLR": lambda s, o, n: s.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "OneCycleLR": lambda s, o, n: s.OneCycleLR(
        o, 1.0, 6 * n, anneal_strategy="linear" if n == 2 else "cos", three_phase=n == 2
    ),
    "ReduceLROnPlateau": lambda s, o, n: s.ReduceLROnPlateau(o, patience=n),
    "SequentialLR": lambda s, o, n: s.SequentialLR(o, [s.LinearLR(o), s.StepLR(o, n)], [2 * n]),
    "Chained": lambda s, o, n: s.ChainedScheduler([s.ConstantLR(o), s.MultiStepLR(o, [2 * n])]),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_resume(torch, name):
    def start(xp, n):
        optimizer = xp.optim.SGD([xp.ones(1, requires_grad=True)], lr=0.1, momentum=0.9)
        return optimizer, SCHEDULERS[name](xp.optim.lr_scheduler, optimizer, n)

    def advance(optimizer, scheduler, steps):
        for _ in range(steps):
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield [optimizer.param_groups[0][key] for key in ("lr", "momentum")]

    theirs, ours = start(torch, 2), start(nbgrad, 3)
    list(advance(*theirs, 3))
    for part, state in zip(ours, loaded(written(torch, [each.state_dict() for each in theirs]))):
        part.load_state_dict(state)
    np.testing.assert_allclose(list(advance(*ours, 7)), list(advance(*theirs, 7)), rtol=1e-12)
    nbgrad.save(ours[1].state_dict(), io.BytesIO())


def test_a_file_without_checksums(torch):
    torch.serialization.set_crc32_options(False)
    try:
        data = written(torch, contents(torch))
    finally:
        torch.serialization.set_crc32_options(True)
    assert in_either(loaded(data)) == in_either(contents(torch))


def test_a_big_endian_file(torch):
    obj = [torch.tensor([1, 258]), torch.tensor([1 + 2j]), torch.tensor([1.5]).bfloat16()]
    members = members_of(written(torch, obj)) | {"byteorder": b"big"}
    for key, width in enumerate(["u8", "u4", "u2"]):
        members[f"data/{key}"] = np.frombuffer(members[f"data/{key}"], width).byteswap().tobytes()
    assert in_either(loaded(zipped(members))) == in_either(obj)


@pytest.mark.parametrize("name", STORED)
def test_streams(name, tmp_path):
    data, expected = (DATA / name).read_bytes(), in_either(contents(nbgrad))
    with gzip.open(tmp_path / "file", "wb") as file:
        nbgrad.save("first", file)
        file.write(data)
    with gzip.open(tmp_path / "file") as file:
        assert nbgrad.load(file) == "first" and in_either(nbgrad.load(file)) == expected
        assert not file.read()
    out, into = os.pipe()
    with open(into, "wb") as file:
        file.write(data)
    with open(out, "rb") as file:
        assert in_either(nbgrad.load(file)) == expected


@both_formats
def test_values_are_read_without_a_second_copy(torch, options, tmp_path):
    torch.save(torch.zeros(1 << 23), tmp_path / "file", **options)
    nbgrad.backends.cpu.memory._pool.empty()  # an idle block would hide a copy
    tracemalloc.start()
    nbytes = nbgrad.load(tmp_path / "file").nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * nbytes


@both_formats
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda torch: torch.nn.Linear(1, 1), r"torch.nn.modules.linear.Linear.*state_dict\(\)"),
        (lambda torch: argparse.Namespace(), "argparse.Namespace"),
        (lambda torch: torch.zeros(1, dtype=torch.uint16), "does not have.*uint16"),
        (lambda torch: torch.zeros(1, dtype=torch.float8_e5m2), "does not have.*float8_e5m2"),
        (lambda torch: [(torch.ones(1).untyped_storage(),)], "a storage outside a tensor"),
        (lambda torch: {"class": torch.Tensor}, "torch.Tensor outside a tensor"),
        (lambda torch: np.array([None]), "NumPy data of the type 'O8'"),
    ],
)
def test_what_is_not_allowed(torch, options, build, message):
    with pytest.raises(RuntimeError, match=message):
        loaded(written(torch, build(torch), **options))


@pytest.mark.parametrize("protocol", range(6))
def test_code_never_runs(protocol, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = zipped({"data.pkl": pickle.dumps(MakesAFolder(), protocol)})
    with pytest.raises(RuntimeError, match=r"mkdir.*not allowed"):
        nbgrad.load(io.BytesIO(data), weights_only=False)
    assert not list(tmp_path.iterdir())


def literal(value):
    """The instructions that push a plain value."""
    return pickle.dumps(value, 2)[2:-1]


def tensor_file(length=4, offset=0, shape=(4,), strides=(1,), rest=b"", kind=b"Float", held=16):
    """An archive of one tensor, as a writer with a fault might leave it."""
    storage = literal("storage") + b"ctorch\n%bStorage\n" % kind
    storage += b"".join(map(literal, ("0", "cpu", length)))
    view = b"".join(map(literal, (offset, shape, strides)))
    program = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((%btQ%b%btR." % (storage, view, rest)
    return zipped({"data.pkl": program, "data/0": bytes(held)})


def program_file(instructions):
    return zipped({"data.pkl": b"\x80\x02" + instructions + b"."})


def with_size(data, size, member=-1):
    """The archive, with another size for a member in its directory."""
    at = [found.start() + 20 for found in re.finditer(b"PK\x01\x02", data)][member]
    return data[:at] + 2 * size.to_bytes(4, "little") + data[at + 8 :]


def test_the_files_below_are_sound_but_for_their_fault():
    assert loaded(with_size(tensor_file(), 16)).tolist() == [0] * 4
    assert loaded(program_file(b"]Nr\xff\xff\xff\xffa")) == [None]  # a vast memo index


DOUBLING = b")" + b"q\x00h\x00\x86" * 100  # a tuple of 2 ** 100 parts
SET_OF_MEMO = b"c__builtin__\nset\nq\x01" + literal(list(range(500))) + b"\x85q\x02("
BAD_FILES = {
    "needs 4398046511104 bytes but has 16": lambda: tensor_file(length=2**40, shape=(2**40,)),
    "needs 16 bytes but has 12": lambda: tensor_file(held=12),
    "truncated.*would end": lambda: with_size(tensor_file(length=2**29), 2**31),
    "needs 20 bytes of the shorter": lambda: tensor_file(offset=1),
    "needs 13194139533316 bytes": lambda: tensor_file(strides=(2**40,)),
    "non-negative.*got -1": lambda: tensor_file(offset=3, strides=(-1,)),
    "non-negative.*an offset": lambda: tensor_file(offset=-1),
    "not strides": lambda: tensor_file(strides=()),
    "overflowed": lambda: tensor_file(shape=(2**62, 4), strides=(0, 0)),
    "cannot require grad": lambda: tensor_file(kind=b"Int", rest=literal(True)),
    "no conjugate": lambda: tensor_file(rest=b"\x89N" + literal({"conj": True})),
    "does not have.*QInt8": lambda: tensor_file(kind=b"QInt8"),
    "unknown 'data/0'": lambda: zipped({"data.pkl": members_of(tensor_file())["data.pkl"]}),
    "overlap": lambda: with_size(tensor_file(), 170, member=0),
    "checksum": lambda: ZIP.replace(np.float64(11).tobytes(), np.float64(12).tobytes()),
    "truncated or damaged": lambda: ZIP[:-30],
    "two archives": lambda: tensor_file() + tensor_file(),
    "compressed": lambda: zipped(members_of(ZIP), compression=zipfile.ZIP_DEFLATED),
    "TorchScript": lambda: zipped(members_of(ZIP) | {"constants.pkl": b""}),
    "byte order": lambda: zipped(members_of(ZIP) | {"byteorder": b"middle"}),
    "pickle is truncated": lambda: program_file(b"\x8e" + (2**40).to_bytes(8, "little")),
    "more than 200 parts": lambda: program_file(b"}" + DOUBLING + b"Ns"),
    "key has more": lambda: program_file(b"})" + b"\x85" * 2000 + b"Ns"),
    "expected str for a device": lambda: program_file(b"ctorch\ndevice\n" + DOUBLING + b"\x85R"),
    "far more than it holds": lambda: program_file(SET_OF_MEMO + b"h\x01h\x02R" * 500 + b"t"),
    "bytes for a bytearray": lambda: program_file(
        b"c__builtin__\nbytearray\n" + literal((2**40,)) + b"R"
    ),
    "what is given a state": lambda: program_file(b"ctorch\nfloat32\n" + literal({"a": 1}) + b"b"),
    "instruction INST": lambda: program_file(b"(iargparse\nNamespace\n"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_refused_before_allocating(message):
    data = BAD_FILES[message]()
    tracemalloc.start()
    try:
        with pytest.raises(RuntimeError, match=f"cannot load.*{message}"):
            loaded(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


def test_no_storage_is_read_before_the_last_is_checked():
    data, seen = (DATA / "torch_stream.pt").read_bytes(), []
    with pytest.raises(RuntimeError, match="truncated"):
        loaded(data[:-1], lambda storage, tag: seen.append(tag))
    assert not seen
