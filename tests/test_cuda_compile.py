"""The CUDA kernels as compiled for an H100, which needs the extra ``cuda`` but no GPU."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile

import numpy as np
import pytest
from helpers import DTYPES, cases, outputs
from operator_table import OPS
from test_kernels import energy, halvings, huber, root, smooth

import nbgrad
from nbgrad.backends import CpuBackend, register_backend
from nbgrad.backends.cuda import CudaBackend
from nbgrad.graph.plans import clear_plans
from nbgrad.kernels.cuda import jit, jobs, product, sort
from nbgrad.kernels.cuda.frame import Geometry
from nbgrad.kernels.cuda.schedule import schedule
from nbgrad.kernels.routines.jobs import addressing

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(
        not importlib.util.find_spec("numba_cuda") or "NUMBA_ENABLE_CUDASIM" in os.environ,
        reason="needs the extra 'cuda', and not the simulator",
    ),
]

H100 = (9, 0)
AS_IF_LARGE = Geometry(small=0)  # so that small samples get the unrolled kernels
# These give float32 results from float64 on purpose, so that they round as they do on the CPU.
USES_FLOAT64 = {"arange", "linspace"}


class Recorder(CpuBackend):
    """Runs on the CPU, and notes the kernels that a GPU would have been given."""

    widens_totals = CudaBackend.widens_totals
    multiplies_narrow_floats = CudaBackend.multiplies_narrow_floats
    has_host_libraries = CudaBackend.has_host_libraries
    has_lanes = CudaBackend.has_lanes
    multiplies_windows = CudaBackend.multiplies_windows

    def __init__(self):
        self.steps, self.jobs = [], []

    def job_stage(self, job, where):
        pattern, _, operands, _ = addressing(job, 1)
        self.jobs.append(jobs.kernel_of(pattern, operands, AS_IF_LARGE))
        return super().job_stage(job, where)

    def stages(self, loop, argument_count, where):
        self.steps += schedule(loop, argument_count, AS_IF_LARGE)
        return super().stages(loop, argument_count, where)

    def product_stages(self, given, argument_count, where):
        self.steps.append(product.tiled(given.shape, list(given[1:]), AS_IF_LARGE))
        return []

    def argsort_rows(self, storage, rows, length):
        dtype = nbgrad.from_numpy(storage).dtype
        for loop in (sort.itemise(dtype, rows, length), sort.positions(rows * length)):
            self.steps += schedule(loop, 1, AS_IF_LARGE)
        self.steps.append(sort.merging(rows, length, AS_IF_LARGE))
        return super().argsort_rows(storage, rows, length)


recorder = Recorder()
register_backend("recorder", recorder)


def kernels_of(function):
    clear_plans()
    recorder.steps, recorder.jobs = [], []
    with nbgrad.device("recorder"):
        function()
    return [step.frame for step in recorder.steps] + recorder.jobs


@functools.cache
def ptxas():
    """NVIDIA's assembler, which reports on registers."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        return shutil.which("ptxas") or pytest.skip("needs ptxas, from nvidia-cuda-nvcc")
    return next(str(file.locate()) for file in files if file.stem == "ptxas")


_compiled = {}


def compiled(frame):
    """The PTX, once it is known to make a cubin without spills."""
    listing = frame.program.listing()
    if listing not in _compiled:
        ptx = jit.ptx(frame.program, H100)
        with tempfile.TemporaryDirectory() as folder:
            source = os.path.join(folder, "kernel.ptx")
            with open(source, "w") as file:
                file.write(ptx)
            command = [ptxas(), "-v", "-arch=sm_90", source, "-o", os.path.join(folder, "cubin")]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert usage
        if not has_trigonometry(frame):
            assert set(usage) == {("0", "0")}, report
        _compiled[listing] = ptx
    return _compiled[listing]


def has_trigonometry(frame):
    """libdevice reduces large angles in float64 and local memory."""
    return bool(re.search(r"\b(sin|cos|tan)\b", frame.program.listing()))


def assert_no_float64(frames):
    for frame in frames:
        assert has_trigonometry(frame) or not re.search(
            r"\t(?!ld|st|mov)\w[\w.]*\.f64", compiled(frame)
        )


def run_with_gradients(op, sample):
    if op.differentiable and op.name not in ("item", "floor_divide", "//"):
        for tensor in sample.find():
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
    for result in outputs(op(sample)):
        if getattr(result, "requires_grad", False):
            result.backward(nbgrad.ones_like(result), retain_graph=True)


@pytest.mark.parametrize("op", OPS, ids=str)
def test_every_operator_compiles(op):
    """Forward in each dtype of its row, and backward too in float32."""
    for dtype in op.dtypes:
        run = functools.partial(run_with_gradients, op) if dtype == "float32" else op
        samples = [arrays.tensors(device="recorder") for arrays in op.arrays(dtype)]
        frames = kernels_of(lambda: [run(each) for each in samples[: None if run is not op else 1]])  # noqa: B023
        for frame in frames:
            compiled(frame)
        is_single = all(
            each.dtype not in (nbgrad.float64, nbgrad.complex128)
            for sample in samples
            for each in [*sample.find(), *outputs(op(sample))]
            if nbgrad.is_tensor(each)
        )
        if dtype == "float32" and is_single:
            assert_no_float64(frames)


@cases(
    "factory",
    {
        "full": lambda: nbgrad.full((9,), 0.1),
        "arange": lambda: nbgrad.arange(0, 1, 0.1),
        "linspace": lambda: nbgrad.linspace(0, 1, 9),
        "rand": lambda: nbgrad.rand(9),
        "randn": lambda: nbgrad.randn(9),
        "randint": lambda: nbgrad.randint(5, (9,)),
        "randperm": lambda: nbgrad.randperm(9),
    },
)
def test_factories_compile(factory, request):
    frames = kernels_of(factory)
    assert all(map(compiled, frames))
    if request.node.callspec.id not in USES_FLOAT64:
        assert_no_float64(frames)


def test_convolutional_layers_compile():
    nn = nbgrad.nn

    def train():
        dense, depthwise = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, groups=4)
        resize = nn.Upsample(scale_factor=2, mode="bilinear")
        model = nn.Sequential(dense, depthwise, nn.MaxPool2d(3, 2), resize)
        model(nbgrad.ones(2, 3, 20, 20, requires_grad=True)).sum().backward()

    frames = kernels_of(train)
    assert all(map(compiled, frames))
    assert_no_float64(frames)


def test_users_kernels_compile():
    def train():
        for kernel in (huber, root, smooth, halvings, energy):
            x, rate = (nbgrad.ones(shape, requires_grad=True) for shape in ((40, 40), 40))
            outputs(kernel(x, rate))[0].sum().backward()

    frames = kernels_of(train)
    assert sum(frame.program.name == "routine" for frame in frames) >= 6
    assert_no_float64(frames)


def every_nest(x):
    rows = nbgrad.tensor([0, 1])
    x.T.contiguous(), x[:, ::2].clone(), x[rows], x.index_add(0, rows, x[:2]), x.any(0)
    x.sum(), x.sum(0), x.cumsum(1), x.view(-1).cumsum(0)
    if x.dtype is not nbgrad.bool:
        x[:4, :4] @ x[:4, :4]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_nest_compiles_in_every_dtype(dtype):
    x = nbgrad.ones(256, 256, dtype=getattr(nbgrad, dtype), device="recorder")
    frames = kernels_of(lambda: every_nest(x))
    assert all(map(compiled, frames))
    assert {"map_elements", "map_tiles", "reduce", "scan"} <= {f.program.name for f in frames}


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_contiguous_maps_and_sums_use_128_bit_accesses(dtype):
    x = nbgrad.ones(4096, dtype=getattr(nbgrad, dtype), device="recorder")
    wide = r"\.global\.(v4\.[bfu]32|v2\.[bfu]64)"
    (add,) = kernels_of(lambda: x + x)
    assert len(re.findall("ld" + wide, compiled(add))) == 2
    assert len(re.findall("st" + wide, compiled(add))) == 1
    assert re.search("ld" + wide, compiled(kernels_of(x.sum)[0]))


def test_products_are_not_fused_with_sums():
    x = nbgrad.ones(8, device="recorder")
    (frame,) = kernels_of(lambda: x.add(x, alpha=0.1))
    assert "mul.rn.f32" in compiled(frame)
    assert "fma" not in compiled(frame)


def test_a_cubin_is_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
    x = nbgrad.from_numpy(np.ones(8, np.float32)).to("recorder")
    (frame,) = kernels_of(x.exp)
    cubin = jit.cubin(frame.program, H100)
    assert cubin.startswith(b"\x7fELF")
    monkeypatch.setattr(jit, "ptx", None)
    assert jit.cubin(frame.program, H100) == cubin
