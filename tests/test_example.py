import re
import sys
from pathlib import Path

import pytest

SOURCE = (Path(__file__).parents[1] / "examples" / "digits.py").read_text()


def run(source, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["digits.py"])
    exec(compile(source, "digits.py", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("library", ["nbgrad", "torch"])
def test_digits_are_learnt(library, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip(library)
    run(SOURCE.replace("import nbgrad as torch", f"import {library} as torch"), monkeypatch)
    last = capsys.readouterr().out.splitlines()[-1]
    assert float(re.fullmatch(r"held-out accuracy: (.+)%", last)[1]) >= 96


def test_missing_scikit_learn_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match="`examples` extra"):
        run(SOURCE, monkeypatch)
