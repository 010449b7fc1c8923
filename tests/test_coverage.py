"""Names that nbgrad lacks point to the coverage table, which is current."""

import runpy
from pathlib import Path

import pytest

import nbgrad
from nbgrad.core.coverage import namespaces

ROOT = Path(__file__).parents[1]


def test_the_table_is_current():
    page = runpy.run_path(str(ROOT / "tools" / "coverage.py"))["page"]()
    assert page == (ROOT / "docs" / "coverage.md").read_text("utf-8"), "run tools/coverage.py"
    assert " exp(_) " in page and " DataLoader " in page and "q_scale" not in page
    assert " erfcx " in page  # `special` imports all of its names


@pytest.mark.parametrize("module", namespaces(), ids=lambda module: module.__name__)
def test_modules_point_to_it(module):
    with pytest.raises(AttributeError, match=f"'{module.__name__}'.*'quantized'.*coverage.md"):
        _ = module.quantized


def test_tensors_point_to_it():
    x = nbgrad.ones(2)
    for owner in (x, nbgrad.Tensor, nbgrad.nn.Parameter(x)):
        with pytest.raises(AttributeError, match=r"'q_scale'.*coverage.md"):
            _ = owner.q_scale
    assert "q_scale" not in dir(x)
    x.q_scale = 2
    assert x.q_scale == 2 and "q_scale" in dir(x)


def test_tensors_have_no_hook_that_would_slow_their_attributes():
    assert not hasattr(nbgrad.Tensor, "__getattr__")
    assert nbgrad.Tensor.__getattribute__ is object.__getattribute__


def test_every_attribute_of_torchs_tensors_is_there_or_explained(torch):
    for name in (name for name in dir(torch.Tensor) if not name.startswith("_")):
        try:
            getattr(nbgrad.Tensor, name)
        except AttributeError as error:
            assert "coverage.md" in str(error)


def test_compile_follows_the_lack_of_a_name(traces):
    @nbgrad.compile(fullgraph=True)
    def f(x):
        return x + getattr(x, "q_scale", 1) + hasattr(nbgrad, "quantized")

    x = nbgrad.zeros(())
    assert f(x).item() == f(x).item() == 1 and len(traces) == 1
    x.q_scale = 5
    assert f(x).item() == 5
