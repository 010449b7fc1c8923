"""Write docs/coverage.md from the code, and nbgrad/core/absent.py too if PyTorch is installed.

python tools/coverage.py
"""

import importlib.util
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from typing import TypeAliasType

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)  # or Numba would import this file, taking it for the package `coverage`

import nbgrad  # noqa: E402
from nbgrad.core.coverage import namespaces  # noqa: E402

HEADING = """\
# Coverage

These are nbgrad's public names, apart from those of [`optimize`](interop.md) and of
[back ends](devices.md#registering-a-back-end). Any other name of PyTorch's raises an
`AttributeError` that points here. `exp(_)` stands for `exp` and `exp_`.
[Differences](differences.md) lists where behaviour departs from PyTorch's.
`python tools/coverage.py` writes this page from the code.

| Namespace | Names |
|---|---|
"""


def public_names(module: ModuleType) -> set[str]:
    """A plain module offers what it defines. A package, or one that only gathers, offers all."""
    everything = vars(module)
    own = [n for n in everything if getattr(everything[n], "__module__", None) == module.__name__]
    gathers = hasattr(module, "__path__") or not own
    names = getattr(module, "__all__", everything if gathers else own)
    hidden = ModuleType, TypeAliasType
    return {n for n in names if n[0] != "_" and not isinstance(getattr(module, n), hidden)}


def row(label: str, names: set[str]) -> str:
    shown = [
        f"{name}(_)" if f"{name}_" in names else name
        for name in sorted(names, key=lambda name: (name.lower(), name))
        if not (name.endswith("_") and name[:-1] in names)
    ]
    return f"| {label} | `{' '.join(shown)}` |\n" if shown else ""


def page() -> str:
    functions = public_names(nbgrad)
    methods = {name for name in dir(nbgrad.empty(0, device="cpu")) if name[0] != "_"}
    rows = [
        row("`nbgrad` and `Tensor`", functions & methods),
        row("`nbgrad` only", functions - methods),
        row("`Tensor` only", methods - functions),
        *(row(f"`{each.__name__}`", public_names(each)) for each in namespaces()[1:]),
    ]
    return HEADING + "".join(rows)


def absent_module() -> str:
    import torch

    names = [n for n in dir(torch.Tensor) if n[0] != "_" and not hasattr(nbgrad.Tensor, n)]
    return (
        '"""What PyTorch\'s tensors have and nbgrad\'s lack. Written by tools/coverage.py."""\n\n'
        f'TENSOR_ATTRIBUTES = """\n{textwrap.fill(" ".join(names), 100)}\n"""\n'
    )


if __name__ == "__main__":
    (ROOT / "docs" / "coverage.md").write_text(page(), "utf-8")
    if importlib.util.find_spec("torch"):
        (ROOT / "nbgrad" / "core" / "absent.py").write_text(absent_module(), "utf-8")
