"""`save` and `load`."""

import collections
import errno
import gzip
import io
import json
import math
import os
import pickle
import stat
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import described
from helpers import make, values

import nbgrad
from nbgrad import nn
from nbgrad.core.dtypes import BY_NAME

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def saved(obj):
    buffer = io.BytesIO()
    nbgrad.save(obj, buffer)
    return buffer.getvalue()


def loaded(data, *args, **kwargs):
    return nbgrad.load(io.BytesIO(data), *args, **kwargs)


def round_trip(obj, *args):
    return loaded(saved(obj), *args)


def matrix():
    return make(np.arange(12.0).reshape(3, 4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def version_1_contents():
    """What tests/data/version_1.safetensors holds. Neither may ever change."""
    weight, z = matrix(), nbgrad.tensor([1 + 2j, -3j], dtype=nbgrad.complex128)
    return {
        "weight": weight,
        "tied": weight,
        "views": [weight.detach(), weight[1:].t(), z, z.conj(), z.conj().imag],
        "negated": (z.conj().imag, z.imag, nbgrad.view_as_real(z)),
        "dtypes": collections.OrderedDict(
            (name, nbgrad.tensor([0, 1, 100], dtype=BY_NAME[name]))
            for names in (
                ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16"),
                ("float32", "float64", "complex64", "complex128"),
            )
            for name in names
        ),
        "parameter": nn.Parameter(nbgrad.tensor(2.5)),
        "empty": nbgrad.empty(0, 3),
        "zero": nbgrad._efficientzerotensor((2, 3)),
        "meta": nbgrad.empty(4, device="meta"),
        "mock": nbgrad.tensor([1.0], device="mock:1"),
        "plain": [None, True, -7, -(2**70), 1.0, -0.0, math.nan, -math.inf, 1j, "é", b"\0\xff"],
        (1, None): (nbgrad.bfloat16, nbgrad.device("cuda:3"), nbgrad.Size([2, 3])),
    }


@pytest.mark.host
def test_version_1_still_opens():
    back = nbgrad.load(Path(__file__).parent / "data" / "version_1.safetensors")
    assert described(back) == described(version_1_contents())
    assert back["tied"] is back["weight"]
    assert back["views"][1].data_ptr() == back["weight"][1].data_ptr()


def version_2_contents():
    """What tests/data/version_2.safetensors holds. Neither may ever change."""
    grid = np.arange(6.0).reshape(2, 3)
    repeated = nbgrad.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,))
    return {
        "grid": grid,
        "arrays": [grid, grid.T[::-1], np.array(1j), np.zeros((0, 2), bool), np.array([2**64 - 1])],
        "sets": [{1, 2}, {frozenset([3]): set()}],
        "counts": collections.Counter({(1, 2): 5, "a": -1}),
        "defaults": [collections.defaultdict(list, a=[1]), collections.defaultdict()],
        "plain": [bytearray(b"\0\xff"), nbgrad.sparse_csr],
        "sparse": [repeated, repeated, nn.Parameter(matrix().to_sparse_csr())],
    }


@pytest.mark.host
def test_version_2_still_opens_and_is_written_only_where_needed():
    contents = version_2_contents()
    stored = nbgrad.load(Path(__file__).parent / "data" / "version_2.safetensors")
    for back in (stored, round_trip(contents)):
        assert repr(back) == repr(contents)
        assert back["sparse"][0] is back["sparse"][1]
        assert np.shares_memory(back["grid"], back["arrays"][0]) and back["grid"].flags.writeable
    assert rb"\"version\":1" in saved(version_1_contents())
    for value in contents.values():
        assert rb"\"version\":2" in saved(value)


@pytest.mark.host
def test_arrays_stay_on_the_host_and_other_readers_find_them():
    data = saved({"array": np.arange(3, dtype=">i4"), "tensor": matrix()})
    back = loaded(data, "meta")
    assert back["array"].tolist() == [0, 1, 2] and back["tensor"].is_meta
    assert safetensors.numpy.load(data)["array"].tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="cannot be checked on meta"):
        round_trip(matrix().to_sparse(), "meta")


@pytest.mark.host
@pytest.mark.parametrize("name", ["torch_zip.pt", "torch_stream.pt"])
def test_what_pytorch_saved_can_be_saved_again(name):
    theirs = nbgrad.load(Path(__file__).parent / "data" / name)
    assert repr(round_trip(theirs)) == repr(theirs)


@pytest.mark.parametrize("mmap", [False, True])
def test_everything_through_a_path(path, mmap):
    contents = version_1_contents()
    nbgrad.save(contents, path)
    assert path.read_bytes() == saved(contents)
    back = nbgrad.load(str(path), mmap=mmap, weights_only=True)
    assert described(back) == described(contents)
    back["weight"].fill_(-1)
    assert path.read_bytes() == saved(contents)
    nbgrad.save(None, path)
    assert described(back["dtypes"]) == described(contents["dtypes"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: None,
        lambda: [{}, [], (), "", b"", "\ud800", 2**53, 10**5000, 0.1, complex(-0.0, math.nan)],
        lambda: {1: "int", "1": "str", 1.5: 0, None: 0, b"": 0, (1, (2,)): 0, 10**5000: matrix()},
        lambda: {"a": {"b": matrix()}, "a.b": matrix()[0], "": matrix()[1]},
        lambda: {"__metadata__": matrix(), "\ud800": matrix()[0]},
        lambda: matrix().t(),
        lambda: matrix()[1:, ::2],
        lambda: matrix()[1].expand(2, 4),
        lambda: matrix()[2, 3],
        lambda: matrix()[3:],
        lambda: nbgrad.tensor([[1 + 2j, 3j]]).conj(),
        lambda: nbgrad.tensor([1 + 2j, 3j], dtype=nbgrad.complex128).conj().imag,
        lambda: nbgrad.tensor(1j, dtype=nbgrad.complex128),
        lambda: nbgrad.empty(0, dtype=nbgrad.complex128),
        lambda: nbgrad.tensor([[1.5, math.nan], [3, 4]], dtype=nbgrad.bfloat16).t(),
        lambda: matrix().requires_grad_() * 2,
        lambda: nn.Parameter(matrix(), requires_grad=False),
    ],
)
def test_round_trip(build):
    assert described(round_trip(build())) == described(build())


def test_numpy_scalars_become_python_values():
    scalars = [np.float32(0.5), np.float64(2), np.int8(3), np.True_, np.complex64(1j), np.str_("a")]
    assert described(round_trip(scalars)) == described([0.5, 2.0, 3, True, 1j, "a"])


def test_zero_tensors_store_no_data(last_accel):
    data = saved(nbgrad._efficientzerotensor((2**28, 2**28), dtype=nbgrad.float64))
    back = loaded(data, last_accel)
    assert len(data) < 300 and back._is_zerotensor() and str(back.device) == last_accel
    assert (back.shape, back.dtype) == ((2**28, 2**28), nbgrad.float64)


@pytest.mark.host
def test_read_only_memory_loads_writable():
    assert round_trip(nbgrad.from_numpy(np.frombuffer(bytes(8)))).add_(1).tolist() == [1]


def test_flat_state_dict_is_an_ordinary_file(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    state = model.state_dict()
    nbgrad.save(state, path)
    arrays = safetensors.numpy.load_file(path)
    assert {k: v.tolist() for k, v in arrays.items()} == {k: v.tolist() for k, v in state.items()}
    back = nbgrad.load(path)
    assert described(back) == described(state)
    assert back["0.weight"].data_ptr() == back["1.weight"].data_ptr()
    assert not any(model.load_state_dict(back))


def test_exchange_with_pytorch(torch, path):
    from safetensors.torch import load_file, save_file

    ours = version_1_contents()["dtypes"]
    del ours["complex128"]
    nbgrad.save(ours, path)
    theirs = load_file(path)
    for name, tensor in ours.items():
        assert (theirs[name].dtype, theirs[name].tolist()) == (
            getattr(torch, name),
            tensor.tolist(),
        )
    save_file(theirs, path.with_suffix(".theirs"))
    back = nbgrad.load(path.with_suffix(".theirs"))
    assert described({name: back[name] for name in ours}) == described(
        {name: tensor.cpu() for name, tensor in ours.items()}
    )


def test_file_from_another_writer(accel, last_accel):
    data = safetensors.numpy.save({"w": values(matrix())}, {"format": "np"})
    with nbgrad.device(accel):
        back = loaded(data)
    assert described(back) == described({"w": matrix().cpu()})
    assert str(loaded(data, last_accel)["w"].device) == last_accel


@pytest.mark.parametrize("mapping", ["none", "device", "function"])
def test_shared_memory_stays_shared(mapping, accel, last_accel):
    map_location = {"device": last_accel, "function": lambda t, _: t.to(accel)}.get(mapping)
    base, other = matrix(), matrix().t()
    obj = [base[:, 1], base.t(), base, base, other, other.detach()]
    column, transposed, whole, same, first, second = round_trip(obj, map_location)
    whole.add_(100), first.add_(100)
    assert same is whole and first is not second and column._version == 1
    assert column.tolist() == [101, 105, 109]
    assert transposed.tolist() == second.tolist() == whole.t().tolist()


def test_only_what_is_viewed_is_written_and_only_once():
    big = make(np.zeros(10_000))
    assert len(saved(big[:10])) < 1000
    assert len(saved([big, big.detach(), big[5:]])) < big.nbytes + 1000


def test_random_views_keep_their_values(rng):
    base = make(np.arange(30.0))
    for _ in range(50):
        views = [base[start : start + rng.integers(12)] for start in rng.integers(30, size=6)]
        obj = {"top": views[0], "rest": views}
        assert described(round_trip(obj)) == described(obj)


@pytest.mark.host
def test_contiguous_data_is_not_copied(path):
    tensor = nbgrad.from_numpy(np.zeros(1 << 20))
    tracemalloc.start()
    nbgrad.save(tensor, path)
    saving = tracemalloc.get_traced_memory()[1]
    nbgrad.load(path)
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < tensor.nbytes / 4 and loading < tensor.nbytes * 1.5


class Sink(io.RawIOBase):
    def write(self, data):
        return len(data)


@pytest.mark.host
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "expanded"])
def test_nothing_is_copied_whole_on_its_way_to_a_stream(layout, monkeypatch):
    monkeypatch.setattr("nbgrad.serialization.tensors._PIECE", 1 << 16)
    square = nbgrad.from_numpy(np.zeros((1024, 1024)))
    tensor = {"transposed": square.t(), "expanded": square[0].expand(1024, -1)}.get(layout, square)
    nbgrad.save(tensor[:16], Sink())  # compiles
    nbgrad.backends.cpu.memory._pool.empty()  # an idle block would hide a copy
    tracemalloc.start()
    nbgrad.save(tensor, Sink())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < square.nbytes / 8


@pytest.mark.parametrize("piece", [16, 40, 100, 400])
def test_pieces_join_up(piece, path, monkeypatch):
    cube = make(np.arange(120.0).reshape(1, 4, 5, 6))
    obj = [cube.clone(), cube.permute(3, 0, 1, 2)[1:], cube[:, 1:, ::2], cube[0, 1, 2].expand(9, 6)]
    whole = saved(obj)
    monkeypatch.setattr("nbgrad.serialization.tensors._PIECE", piece)
    monkeypatch.setattr("nbgrad.serialization.writing._WRITE_BACK", piece)
    nbgrad.save(obj, path)
    assert path.read_bytes() == whole
    assert described(nbgrad.load(path)) == described(obj)


def test_a_structure_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr("nbgrad.serialization.header._MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="100 MB"):
        nbgrad.save("x" * 1000, path)
    assert not list(path.parent.iterdir())


@pytest.mark.host
@pytest.mark.parametrize("mmap", [False, True])
def test_a_writer_may_order_and_pad_as_it_likes(path, mmap):
    header = {
        "wide": {"data_offsets": [3, 11], "shape": [], "dtype": "F64"},
        "nothing": {"dtype": "BF16", "shape": [0, 2], "data_offsets": [11, 11]},
        "__metadata__": None,
        "flägs": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]},
    }
    text = b"\n" + json.dumps(header, indent=1, ensure_ascii=False).encode()
    text = text.ljust(0x280)  # a length that starts as a pickle does
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"\0\1\7" + np.float64(2.5).tobytes())
    back = nbgrad.load(path, mmap=mmap)
    assert (back["wide"].item(), back["nothing"].shape) == (2.5, (0, 2))
    assert back["flägs"].view(nbgrad.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        (None, ["cpu", "mock:0", "mock:1"]),
        ("cpu", ["cpu"] * 3),
        ("meta", ["meta"] * 3),
        (nbgrad.device("mock"), ["mock:0"] * 3),
        ({"mock:0": "cpu", nbgrad.device("cpu"): "mock:1"}, ["mock:1", "cpu", "mock:1"]),
        (lambda t, saved: t, ["cpu"] * 3),
        (
            lambda t, saved: t.to("mock:1") if saved == "cpu" else None,
            ["mock:1", "mock:0", "mock:1"],
        ),
    ],
)
def test_map_location(map_location, expected):
    devices = ("cpu", "mock:0", "mock:1", "meta")
    back = round_trip([nn.Parameter(matrix().to(where)) for where in devices], map_location)
    assert [str(t.device) for t in back] == [*expected, "meta"]
    assert all(type(t) is nn.Parameter and t.is_leaf and t.requires_grad for t in back)


def test_map_location_crosses_to_and_from_an_accelerator(accel):
    data = saved([matrix().cpu(), matrix().to(accel)])
    for map_location, expected in [
        (None, ["cpu", accel]),
        ("cpu", ["cpu", "cpu"]),
        (accel, [accel, accel]),
        ({"cpu": accel, accel: "cpu"}, [accel, "cpu"]),
    ]:
        assert described(loaded(data, map_location)) == described(list(map(matrix().to, expected)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"map_location": 3}, TypeError, "map_location"),
        ({"map_location": "absent"}, RuntimeError, "absent"),
        ({"map_location": lambda t, saved: "cpu"}, TypeError, "must return"),
        ({"map_location": lambda t, saved: t[1:]}, TypeError, "must return"),
        ({"mmap": True}, ValueError, "needs a path"),
        ({"weights_only": "no"}, TypeError, "weights_only"),
    ],
)
def test_bad_load_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        loaded(saved(matrix()), **arguments)


@pytest.mark.parametrize("f", [io.StringIO(), 3, None])
def test_not_a_binary_file(f):
    for call in (lambda: nbgrad.save(1, f), lambda: nbgrad.load(f)):
        with pytest.raises(TypeError, match="path or a binary file"):
            call()


class Subclass(nbgrad.Tensor):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {range(2): 1}, "range"),
        (lambda: np.array(["a"]), "array of <U1"),
        (lambda: np.ma.zeros(2), "MaskedArray"),
        (lambda: np.datetime64(1, "ns"), "datetime64"),
        (lambda: nn.Linear(1, 1), "state_dict"),
        (lambda: collections.defaultdict(lambda: 1), "defaultdict"),
        (lambda: matrix().as_subclass(Subclass), "as_subclass"),
    ],
)
def test_unsupported_values_are_located_before_writing(build, message):
    buffer = io.BytesIO()
    with pytest.raises(TypeError, match=rf"obj\['extra'\]\[1\] .*{message}"):
        nbgrad.save({"weight": matrix(), "extra": [0, build()]}, buffer)
    assert not buffer.getvalue()


def test_cycles_and_depth():
    cycle = {"a": []}
    cycle["a"].append(cycle)
    with pytest.raises(ValueError, match=r"obj\['a'\]\[0\] .* contains itself"):
        saved(cycle)
    deep = 0
    for _ in range(100):
        deep = {"k": deep}
    assert round_trip(deep) == deep
    with pytest.raises(ValueError, match="more than 100 levels"):
        saved([deep])


def test_streams(path):
    with gzip.open(path, "wb") as file:
        nbgrad.save(matrix(), file)
        nbgrad.save("second", file)
    with gzip.open(path) as file:
        assert described([nbgrad.load(file), nbgrad.load(file)]) == described([matrix(), "second"])
    out, into = os.pipe()
    with open(into, "wb", buffering=0) as file:
        nbgrad.save(matrix(), file)
    with open(out, "rb") as file:
        assert described(nbgrad.load(file)) == described(matrix())


@posix_only
def test_modes_and_links(path):
    link, ordinary = path.with_name("latest"), path.with_name("ordinary")
    link.symlink_to(path.name), ordinary.touch()
    nbgrad.save(1, link)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    nbgrad.save(2, link)
    assert link.is_symlink() and nbgrad.load(path) == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert set(path.parent.iterdir()) == {path, link, ordinary}


@posix_only
def test_a_named_pipe_is_written_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        nbgrad.save(1, path)
        assert path.is_fifo() and nbgrad.load(pipe) == 1


@posix_only
def test_a_full_disk_leaves_the_old_file(path):
    import resource

    nbgrad.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            nbgrad.save(make(np.zeros(10_000)), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert nbgrad.load(path) == "old" and list(path.parent.iterdir()) == [path]


def test_missing_paths(path):
    for call in (lambda: nbgrad.load(path), lambda: nbgrad.save(1, path / "file")):
        with pytest.raises(FileNotFoundError, match=path.name):
            call()


def test_every_truncation_is_named():
    data = saved({"w": matrix()})
    for length in range(len(data)):
        with pytest.raises(RuntimeError, match="truncated" if length else "empty"):
            loaded(data[:length])


def test_foreign_files(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.npy", "")
    for data, message in [
        (path.read_bytes(), "zip archive, but not one that torch.save"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"weight,bias\n1,2\n", "not a safetensors file"),
        (saved(1) + b"more", "4 bytes after"),
        (safetensors.numpy.save({"u": np.zeros(1, np.uint32)}), "'u' has the dtype U32"),
    ]:
        path.write_bytes(data)
        with pytest.raises(RuntimeError, match=f"{path.name}.*{message}"):
            nbgrad.load(path, weights_only=False)


def edited(entry=(), manifest=(), record=()):
    """The file of ``{"w": matrix()}``, with fields of its header replaced."""
    data = saved({"w": matrix()})
    header = json.loads(data[8 : -matrix().nbytes])
    contents = json.loads(header["__metadata__"]["nbgrad"])
    header["w"].update(entry), contents["tensors"][0].update(record), contents.update(manifest)
    header["__metadata__"]["nbgrad"] = json.dumps(contents)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[-matrix().nbytes :]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"manifest": {"version": 3, "tensors": None}}, "format version 3"),
        ({"manifest": {"version": "1"}}, "not a format version"),
        ({"manifest": {"root": {"tensor": -1}}}, "no tensor -1"),
        ({"manifest": {"root": {"eval": "1"}}}, "unknown 'eval'"),
        ({"entry": {"shape": [2**40]}}, "needs 8796093022208 bytes"),
        ({"entry": {"shape": [2**40], "data_offsets": [0, 2**43]}}, "truncated"),
        ({"entry": {"shape": [11], "data_offsets": [8, 96]}}, "gap"),
        ({"entry": {"shape": [4, 3]}}, "reshaped"),
        ({"entry": {"dtype": "I64"}}, "holds torch.int64"),
        ({"record": {"offset": 1}}, "needs 104 bytes"),
        ({"record": {"strides": [2**40, 1]}}, "shorter 'w'"),
        ({"record": {"strides": [-4, 1]}}, "non-negative"),
        ({"record": {"strides": [1]}}, "not strides"),
        ({"record": {"entry": "v"}}, "unknown 'v'"),
        ({"record": {"entry": None, "shape": [2**40]}}, "no entry"),
        ({"record": {"conj": True}}, "no conjugate"),
        ({"record": {"device": "absent:0"}}, "absent:0.*map_location='cpu'"),
    ],
)
def test_inconsistent_files(edit, message):
    with pytest.raises(RuntimeError, match=message):
        loaded(edited(**edit))


def test_an_entry_is_not_read_once_for_each_of_many_devices():
    record = {"entry": "w", "shape": [12], "dtype": "float64"}
    records = [record | {"device": f"cuda:{index}"} for index in range(3)]
    with pytest.raises(RuntimeError, match="more than one dtype or device"):
        loaded(edited(manifest={"tensors": records}), "cpu")


@pytest.mark.host
def test_unaligned_entries_are_read_not_mapped(path):
    path.write_bytes(edited())
    assert path.stat().st_size % 8
    back = nbgrad.load(path, mmap=True)["w"]
    assert back.data_ptr() % 8 == 0 and back.tolist() == matrix().tolist()
