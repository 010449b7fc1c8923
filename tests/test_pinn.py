import re
import sys
from pathlib import Path

import pytest
from helpers import make, values
from numpy.testing import assert_allclose

import nbgrad

SOURCE = (Path(__file__).parents[1] / "examples" / "pinn.py").read_text()


def example(library="nbgrad"):
    variables = {"__name__": "pinn"}
    source = SOURCE.replace("import nbgrad as torch", f"import {library} as torch")
    exec(compile(source, "pinn.py", "exec"), variables)
    return variables


def test_the_equation_is_solved_and_plotted(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["pinn.py", "--plot", str(tmp_path / "u.png")])
    example()["main"]()
    assert float(re.search(r"largest error: (.+)", capsys.readouterr().out)[1]) < 0.02
    assert (tmp_path / "u.png").read_bytes().startswith(b"\x89PNG")


def test_missing_matplotlib_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit, match="`examples` extra"):
        example()["plot"](None, None, [], "u.png")


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_loss_follows_torch(compiles, torch, traces):
    ours, theirs = example(), example("torch")
    nbgrad.set_default_dtype(nbgrad.float64)
    torch.set_default_dtype(torch.float64)
    try:
        model, reference = ours["Solution"](), theirs["Solution"]()
        weights = {k: make(values(v), lib=torch) for k, v in model.state_dict().items()}
        reference.load_state_dict(weights)
        expected = theirs["train"](reference, 20, False)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_allclose(ours["train"](model, 20, compiles), expected, rtol=0, atol=1e-8)
    assert len(traces) == (2 if compiles else 0) and expected[-1] < expected[0] / 2
