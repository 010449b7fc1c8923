"""Time nbgrad beside PyTorch on the same work, and check that the answers agree.

    python -m benchmarks.race programs
    python -m benchmarks.race operators --match 'exp|sum'
    python -m benchmarks.race matmul --mean 1.0 --worst 0.8
    python -m benchmarks.race operators --device cuda
    python -m benchmarks.race compiled
    python -m benchmarks.race layers --match LSTM
    python -m benchmarks.race compiled-steps --mean 2

Each library runs in a process of its own, so that their thread pools do not fight, and the two
take turns for several rounds. A ratio is PyTorch's time over nbgrad's: above 1, nbgrad is ahead.
The suite "compiled" takes the better of torch.compile and jax.jit instead. Users' own
kernels are raced against JAX in "recurrences", and against hand-written Numba in "adjoints".
In "compiled-steps" nbgrad compiles whole training steps, and PyTorch runs them eagerly.
A wrong answer, an exception or a ratio under --mean or --worst fails the run.

Peak memory is the process's high-water mark, the library's import included. On the CPU, each
program gets a fresh process. Other cases share one, so their peak covers the rows above too. On a
GPU, a sample is many calls and then one wait for the device.
"""

import argparse
import gc
import importlib
import importlib.util
import multiprocessing
import re
import resource
import statistics
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import numpy as np

from .cases import (
    Case,
    compiled,
    convolution,
    layers,
    matmul,
    operators,
    programs,
    recurrences,
    steps,
    transforms,
)

SUITES = {
    "operators": operators.CASES,
    "programs": programs.CASES,
    "compiled": compiled.CASES,
    "recurrences": recurrences.CASES,
    "adjoints": recurrences.CASES,
    "layers": layers.CASES,
    "steps": steps.CASES,
    "compiled-steps": steps.COMPILED_CASES,
    "matmul": matmul.CASES,
    "convolution": convolution.CASES,
    "transforms": transforms.CASES,
}
GPU_SUITES = SUITES | {"operators": operators.GPU_CASES}
OURS, PEER = "nbgrad", "torch"
OTHER_PEERS = {"compiled": (PEER, "jax"), "recurrences": ("jax",), "adjoints": ("numba",)}

PROBES = 512  # elements of each result that are compared
# Relative to those elements' norm. Other dtypes must be equal.
TOLERANCES = {"float32": 2e-3, "complex64": 2e-3, "float64": 1e-8, "complex128": 1e-8}
SAMPLES, SAMPLE_SECONDS = 7, 0.02
RETRIES = 3  # further rounds for cases under --worst, so that noise alone does not fail them


@dataclass
class Probe:
    """Enough of a result to compare it with one from another process."""

    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray

    @classmethod
    def of(cls, tensor) -> Probe:
        # The clone gives a zero tensor storage.
        array = np.asarray(tensor.detach().clone().cpu() if hasattr(tensor, "detach") else tensor)
        picks = np.random.default_rng(0).integers(array.size or 1, size=PROBES * bool(array.size))
        return cls(array.shape, array.dtype.name, array.flat[picks].astype(complex))

    def agrees(self, reference: Probe) -> bool:
        if (self.shape, self.dtype) != (reference.shape, reference.dtype):
            return False
        allowed = TOLERANCES.get(self.dtype, 0) * np.linalg.norm(reference.values)
        return bool(np.linalg.norm(self.values - reference.values) <= allowed)


@dataclass
class Run:
    """One library's measurement of one case, in seconds and megabytes."""

    first: float = 0
    steady: float = 0
    peak: float = 0
    probes: list[Probe] = field(default_factory=list)
    error: str = ""

    def __str__(self) -> str:
        if self.error:
            return "failed"
        return f"{self.steady * 1e6:.2f} ({self.first:.2f}, {self.peak:.0f})"


@dataclass
class Row:
    """The libraries' measurements of one case."""

    runs: dict[str, Run] = field(default_factory=dict)

    def record(self, library: str, run: Run) -> None:
        """Keep the first round's run, with the best time and the first error of any round."""
        kept = self.runs.setdefault(library, run)
        kept.steady = min(kept.steady, run.steady)
        kept.error = kept.error or run.error

    @property
    def failure(self) -> str:
        if errors := [f"{library}: {run.error}" for library, run in self.runs.items() if run.error]:
            return "; ".join(errors)
        reference = next(run for library, run in self.runs.items() if library != OURS).probes
        do_agree = all(agree(run.probes, reference) for run in self.runs.values())
        return "" if do_agree else "answers differ"

    @property
    def ratio(self) -> float:
        best = min(run.steady for library, run in self.runs.items() if library != OURS)
        return best / self.runs[OURS].steady


def probe(result) -> list[Probe]:
    return [Probe.of(t) for t in (result if isinstance(result, list | tuple) else [result])]


def agree(ours: list[Probe], reference: list[Probe]) -> bool:
    return len(ours) == len(reference) and all(map(Probe.agrees, ours, reference))


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def measure(case: Case, library: str, device: str = "cpu", seconds: float = SAMPLE_SECONDS) -> Run:
    try:
        xp = importlib.import_module(library)
        call = case(xp, device)

        def clock() -> float:
            if device != "cpu" and library != "jax":  # whose calls wait by themselves
                xp.cuda.synchronize()
            return time.perf_counter()

        timer = timeit.Timer(call, "gc.enable()", clock, {"gc": gc})  # users pay for collection
        first = timer.timeit(1)
        once = timer.timeit(2) / 2
        number = max(1, int(seconds / once))
        samples = SAMPLES if once < 10 * seconds else SAMPLES // 2
        steady = min(timer.repeat(samples, number)) / number
        return Run(first, steady, peak_megabytes(), probe(call()))
    except Exception as error:
        return Run(error=f"{type(error).__name__}: {error}".splitlines()[0][:120])


def peers_of(suite: str) -> tuple[str, ...]:
    return OTHER_PEERS.get(suite, (PEER,))


def cases_of(suite: str, device: str) -> dict[str, Case]:
    return (SUITES if device == "cpu" else GPU_SUITES)[suite]


def run_round(
    cases: dict[str, Case],
    peers: tuple[str, ...],
    rows: dict[str, Row],
    device: str,
    seconds: float = SAMPLE_SECONDS,
) -> None:
    spawn = multiprocessing.get_context("spawn")
    for library in (OURS, *peers):
        with ProcessPoolExecutor(1, spawn) as process:
            for name, case in cases.items():
                try:
                    run = process.submit(measure, case, library, device, seconds).result()
                except BrokenProcessPool:
                    sys.exit(f"{library} crashed in {name}")
                rows[name].record(library, run)


def race(suite: str, names: list[str], rounds: int, worst: float, device: str) -> dict[str, Row]:
    rows, cases, peers = {name: Row() for name in names}, cases_of(suite, device), peers_of(suite)
    groups = (
        [[name] for name in names]
        if suite in ("programs", "compiled", "steps", "compiled-steps") and device == "cpu"
        else [names]
    )
    for group in groups * rounds:
        run_round({name: cases[name] for name in group}, peers, rows, device)
    for _ in range(RETRIES):
        for name, row in rows.items():
            if not row.failure and row.ratio < worst:
                run_round({name: cases[name]}, peers, rows, device)
    return rows


def report(rows: dict[str, Row], mean: float, worst: float) -> bool:
    """Print the table, and tell whether every case passed and both floors were met."""
    libraries = (f"{library:>24}" for library in next(iter(rows.values())).runs)
    print(f"{'µs (first call s, peak MB)':30}", *libraries, f"{'ratio':>7}")
    for name, row in rows.items():
        verdict = row.failure or f"{row.ratio:7.2f}"
        print(f"{name:30}", *(f"{run!s:>24}" for run in row.runs.values()), verdict)
    ratios = {name: row.ratio for name, row in rows.items() if not row.failure}
    failed = len(rows) - len(ratios)
    if not ratios:
        print("every case failed")
        return False
    average, slowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(
        f"geometric mean {average:.2f}x, worst {ratios[slowest]:.2f}x ({slowest}), "
        f"{failed} of {len(rows)} failed"
    )
    return not failed and average >= mean and ratios[slowest] >= worst


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.race",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--match", default="", help="only cases that this pattern finds")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each library (3)")
    parser.add_argument("--mean", type=float, default=0, help="geometric mean ratio to require")
    parser.add_argument("--worst", type=float, default=0, help="lowest ratio to require")
    args = parser.parse_args(argv)
    try:
        names = [name for name in cases_of(args.suite, args.device) if re.search(args.match, name)]
    except re.error as error:
        parser.error(f"--match is not a regular expression: {error}")
    if not names:
        parser.error(f"no case of {args.suite} matches {args.match!r}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for peer in peers_of(args.suite):
        if importlib.util.find_spec(peer) is None:
            parser.error(f"{peer} is not installed: pip install {peer}")
    rows = race(args.suite, names, args.rounds, args.worst, args.device)
    return 0 if report(rows, args.mean, args.worst) else 1


if __name__ == "__main__":
    sys.exit(main())
