"""How much faster two ranks train than one.

    python -m benchmarks.scaling [--ranks N] [--seconds S]

Each rank has one thread and a batch of fixed size. Efficiency is a lone rank's time for a step over
the time that it takes among several: 100% means that N ranks train on N times the samples.
"Apart" is that figure with no communication, which is all that the machine's cores allow.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import nbgrad
import nbgrad.distributed as dist
from nbgrad import nn

# The widths of a perceptron's layers, and the batch of each rank.
CASES = {
    "small": ((64, 128, 10), 64),
    "medium": ((256, 512, 512, 10), 256),
    "large": ((784, 1024, 1024, 10), 1024),
}
SAMPLES = 7


def find_mpiexec():
    """This environment's own comes first, even if the environment is not activated."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def training_step(widths, batch):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers[:-1]))
    optimizer = nbgrad.optim.SGD(model.parameters(), lr=1e-3)
    x, labels = nbgrad.randn(batch, widths[0]), nbgrad.randint(widths[-1], (batch,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return model, step


def seconds_per_step(step, steps):
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    elapsed = nbgrad.tensor(time.perf_counter() - start, dtype=nbgrad.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / steps


def median_time(step, seconds):
    seconds_per_step(step, 3)  # which compiles
    steps = max(1, int(seconds / SAMPLES / seconds_per_step(step, 3)))
    return statistics.median(seconds_per_step(step, steps) for _ in range(SAMPLES))


def measure(cases, seconds):
    """Run on every rank. The first prints each case's time together and apart."""
    dist.init_process_group()
    nbgrad.manual_seed(dist.get_rank())
    times = {}
    for name in cases:
        for style in ("eager", "compiled"):
            model, step = training_step(*CASES[name])
            step = nbgrad.compile(step, fullgraph=True, disable=style == "eager")
            for context in (contextlib.nullcontext, model.no_sync):
                with context():
                    times.setdefault(f"{name}, {style}", []).append(median_time(step, seconds))
    if dist.get_rank() == 0:
        print(json.dumps(times))


def times_with(ranks, cases, seconds):
    worker = ["-m", "benchmarks.scaling", "--worker", "--seconds", str(seconds), "--cases", *cases]
    job = subprocess.run(
        [find_mpiexec(), "-n", str(ranks), sys.executable, *worker],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(job.stdout.splitlines()[-1])


def table(alone, several, ranks):
    lines = [f"| Case | 1 rank, ms | {ranks} ranks, ms | Efficiency | Apart |", "|---" * 5 + "|"]
    for name, (one, _) in alone.items():
        together, apart = several[name]
        times = f"{one * 1e3:.3f} | {together * 1e3:.3f}"
        lines.append(f"| {name} | {times} | {one / together:.0%} | {one / apart:.0%} |")
    mean = statistics.geometric_mean(alone[name][0] / several[name][0] for name in alone)
    return "\n".join(
        [*lines, "", f"Scaling efficiency on {ranks} ranks, geometric mean: {mean:.0%}"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each timing")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure(options.cases, options.seconds)
    elif not dist.is_available() or find_mpiexec() is None:
        sys.exit("This needs nbgrad's `mpi` extra, and an mpiexec such as the `mpich` wheel's")
    else:
        times = [times_with(n, options.cases, options.seconds) for n in (1, options.ranks)]
        print(table(*times, options.ranks))


if __name__ == "__main__":
    main()
