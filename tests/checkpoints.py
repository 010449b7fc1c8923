"""What the stored PyTorch files hold. With PyTorch installed, running this writes them again."""

import collections
import copy
import math
import zipfile
from io import BytesIO
from pathlib import Path
from unittest import mock

import numpy as np

import nbgrad

DATA = Path(__file__).parent / "data"
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
STREAM = {"_use_new_zipfile_serialization": False}


def described(value):
    """Something to compare with ==, which tells types, NaN and -0.0 apart."""
    if isinstance(value, nbgrad.Tensor):
        elements = None if value.is_meta else repr(value.tolist())
        traits = value.shape, value.dtype, value.device, value.requires_grad, value.is_zerotensor()
        return type(value), traits, elements
    if isinstance(value, dict):
        return type(value), [described(item) for item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [described(item) for item in value]
    return type(value), value if type(value) is int else repr(value)


def in_either(value):
    """Like `described`, with the strides, and the same for nbgrad's objects as for PyTorch's."""
    if hasattr(value, "requires_grad"):
        traits = str(value.dtype), str(value.device), value.requires_grad, tuple(value.shape)
        elements = None if value.is_meta or not value.numel() else repr(value.tolist())
        return type(value).__name__, traits, value.stride(), elements
    if isinstance(value, dict):
        return type(value).__name__, [in_either(item) for item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [in_either(item) for item in value]
    return type(value).__name__, repr(value)


def contents(xp):
    base = xp.tensor(np.arange(12.0).reshape(3, 4))
    z = xp.tensor([1 + 2j, -3j], dtype=xp.complex128)
    return {
        "base": base,
        "tied": base,
        "views": [base.t(), base[1:, ::2], base[2, 3], base[1].expand(2, 4), base[3:, 2:]],
        "lazy": (z, z.conj(), xp.tensor([1 + 2j, 3j]).conj().imag),
        "dtypes": collections.OrderedDict(
            (name, xp.tensor([0, 1, 100], dtype=getattr(xp, name))) for name in DTYPES
        ),
        "parameters": [xp.nn.Parameter(base), xp.nn.Parameter(xp.tensor(2), requires_grad=False)],
        "leaf": xp.tensor([2.5], requires_grad=True),
        "empty": xp.empty(0, 3),
        "meta": xp.empty(2, 3, device="meta").t(),
        "plain": [None, True, -7, -(2**70), -0.0, math.nan, 1j, "é", b"", b"\0\xff", {1, 2}],
        (1, None): (xp.bfloat16, xp.device("cuda:3"), xp.Size([2, 3]), collections.Counter("aab")),
    }


class Run:
    """A small training run, with a tied weight and running statistics."""

    def __init__(self, xp):
        nn, self.xp = xp.nn, xp
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).double()
        self.model[2].weight = self.model[0].weight
        self.optimizer = xp.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.scheduler = xp.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])
        self.parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler")}

    def train(self, steps):
        x = self.xp.tensor(np.sin(np.arange(8.0)).reshape(4, 2))
        for _ in range(steps):
            self.optimizer.zero_grad()
            (self.model(x) - x).square().sum().backward()
            self.optimizer.step()
            self.scheduler.step()


def from_cuda(torch):
    """A tensor's device reaches the file only as its storage's tag, so no GPU is needed."""
    return mock.patch.object(torch.serialization, "location_tag", lambda storage: "cuda:1")


def members_of(data):
    with zipfile.ZipFile(BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members, **options):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, archive.compression)
    return buffer.getvalue()


def main():
    import torch

    torch.save(contents(torch), DATA / "torch_zip.pt")
    torch.save(contents(torch), DATA / "torch_stream.pt", **STREAM)
    torch.manual_seed(0)
    run = Run(torch)
    run.train(2)
    state = {name: part.state_dict() for name, part in run.parts.items()}
    later = Run(torch)
    for name, part in later.parts.items():
        part.load_state_dict(copy.deepcopy(state[name]))
    later.train(3)
    with from_cuda(torch):
        torch.save(state | {"later": later.model.state_dict()}, DATA / "torch_run_tagged_cuda.pt")


if __name__ == "__main__":
    main()
