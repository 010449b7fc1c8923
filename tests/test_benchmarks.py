"""The benchmarks run, and the race fails when it should. Nothing here judges a speed."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from operator_table import OPS

import nbgrad
from benchmarks import (
    bench_autograd,
    bench_checkpoints,
    bench_cuda,
    bench_programs,
    bench_startup,
    checkpoints,
    race,
    sweep,
)
from benchmarks.cases import layers, matmul, operators, programs, steps, surface, transforms

pytestmark = pytest.mark.host  # the cases and the race go through NumPy

ROOT = Path(__file__).parents[1]

QUICK_CASES = {
    **{name: layers.CASES[name] for name in ("PReLU/small", "L1Loss/small", "RNNCell/small")},
    **{name: case for name, case in operators.CASES.items() if name.endswith("/small")},
    **{name: case for name, case in transforms.CASES.items() if name.endswith("/small")},
    "pinn": steps.CASES["pinn/small"],
    "compiled_pinn": steps.COMPILED_CASES["pinn/small"],
    **{name: programs.CASES[name] for name in ("curve_fit", "mlp_small", "pendulum_rollout")},
    **{
        f"{name}/{dtype}": matmul.CASES[f"{name}/{dtype}"]
        for name in ("square_4", "batched_3", "transposed_batched")
        for dtype in matmul.DTYPES
    },
}


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)


def row(ours=1.0, peer=1.0, answer=1.0, error=""):
    result = race.Row()
    result.record(race.OURS, race.Run(0, ours, 0, race.probe(nbgrad.tensor([answer])), error))
    result.record(race.PEER, race.Run(0, peer, 0, race.probe(nbgrad.tensor([1.0]))))
    return result


@pytest.mark.parametrize("name", QUICK_CASES)
def test_case_gives_the_same_answer_every_time(name):
    call = QUICK_CASES[name](nbgrad)
    assert race.agree(race.probe(call()), race.probe(call()))


@pytest.mark.parametrize("name", QUICK_CASES)
def test_case_agrees_with_pytorch(name):
    torch = pytest.importorskip("torch")
    case = QUICK_CASES[name]
    assert race.agree(race.probe(case(nbgrad)()), race.probe(case(torch)()))


@pytest.mark.parametrize(
    ("suite", "params"),
    [(bench_autograd.Overhead, (mode,)) for mode in bench_autograd.Overhead.params[0]]
    + [(bench_programs.Training, (name, 64)) for name in bench_programs.Training.params[0]],
)
def test_asv_benchmark_runs(suite, params):
    instance = suite()
    instance.setup(*params)
    instance.run_batch()


def test_asv_skips_cuda_without_a_gpu(monkeypatch):
    monkeypatch.setattr(nbgrad.cuda, "is_available", lambda: False)
    with pytest.raises(NotImplementedError):
        bench_cuda.Operators().setup("add/small")


def test_checkpoint_benchmarks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench_checkpoints, "MEGABYTES", 3)
    saving, loading = bench_checkpoints.Save(), bench_checkpoints.Load()
    saving.setup(), saving.peakmem_save(), saving.teardown()
    loading.time_load(path := loading.setup_cache())
    assert sum(tensor.nbytes for tensor in nbgrad.load(path).values()) == 3 << 20
    assert all(checkpoints.sample(*turn, tmp_path / "file", 3)[0] for turn in checkpoints.TURNS)


@pytest.mark.parametrize(
    ("load", "passes"), [((1.1, 1030), True), ((1.3, 1030), False), ((1.1, 2000), False)]
)
def test_checkpoint_limits(load, passes):
    samples = {turn: [(1.0, 0)] for turn in checkpoints.TURNS} | {("load", "nbgrad"): [load]}
    assert checkpoints.report(samples, 1024) is passes


def test_the_sweep_names_every_operator():
    tables = surface.SMOOTH, surface.OTHERS, surface.MEASURING, surface.UNCOMPARED
    words = set(re.findall(r"\w+", " ".join(each for table in tables for each in table)))
    assert {op.name.split(".")[-1] for op in OPS if op.name[0].isalpha()} - words == set()


def test_the_sweep_draws_other_cases_from_another_seed():
    assert list(surface.drawn(1)) == list(surface.drawn(1)) != list(surface.drawn(2))


def test_sweep_command(capsys):
    pytest.importorskip("torch")
    assert sweep.main(["--seed", "0", "--match", r"^small (mul\(|optim.SGD)"]) == 0
    assert "2 cases" in capsys.readouterr().out


def test_every_case_can_be_sent_to_another_process():
    for cases in (*race.SUITES.values(), surface.drawn(0)):
        assert pickle.loads(pickle.dumps(cases)).keys() == cases.keys()


def test_first_call_runs():
    exec(bench_startup.FIRST_CALL, {"nbgrad": nbgrad})


def test_asv_discovery_does_not_import_pytorch():
    done = python(
        "-c",
        "import importlib, pkgutil, sys, benchmarks\n"
        "for module in pkgutil.walk_packages(benchmarks.__path__, 'benchmarks.'):\n"
        "    importlib.import_module(module.name)\n"
        "assert 'torch' not in sys.modules",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "wrong",
    [
        np.full(4, 1.01, "float32"),
        np.full(4, np.nan, "float32"),
        np.ones(4, "float64"),
        np.ones((4, 1), "float32"),
    ],
    ids=["values", "nan", "dtype", "shape"],
)
def test_wrong_answers_are_noticed(wrong):
    assert not race.agree(race.probe(nbgrad.from_numpy(wrong)), race.probe(nbgrad.ones(4)))


@pytest.mark.parametrize(
    ("mean", "worst", "passes"), [(1.9, 0.4, True), (2.1, 0, False), (0, 0.6, False)]
)
def test_floors(mean, worst, passes, capsys):
    assert race.report({"fast": row(peer=8), "slow": row(ours=2)}, mean, worst) is passes
    assert "geometric mean 2.00x, worst 0.50x (slow)" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [{"answer": 2.0}, {"error": "RuntimeError"}])
def test_one_failed_case_fails_the_race(fault):
    assert not race.report({"good": row(), "bad": row(**fault)}, mean=0, worst=0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--match", "nothing"], "no case of operators matches"),
        (["--match", "("], "not a regular expression"),
        (["--rounds", "0"], "at least 1"),
    ],
)
def test_bad_options_are_refused(option, message, capsys):
    with pytest.raises(SystemExit):
        race.main(["operators", *option])
    assert message in capsys.readouterr().err


def test_race_command():
    pytest.importorskip("torch")
    done = python("-m", "benchmarks.race", "operators", "--match", "^add/small", "--rounds", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 of 1 failed" in done.stdout
