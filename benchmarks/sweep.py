"""Time the whole surface beside eager PyTorch, in forms drawn from a seed, and print the worst.

    python -m benchmarks.sweep --seed 7
    python -m benchmarks.sweep --match '^large .*sort' --show 100

Each operator is drawn at three sizes, with a shape, a dtype and a layout, with or without its
backward pass, and eager or compiled. Layers are in float32. The worst cases are timed again before
they are shown. A wrong answer or an exception fails the run.
"""

import argparse
import random
import re
import statistics
import sys
from collections import defaultdict

from . import race
from .cases import surface

SAMPLE_SECONDS, RECHECKED_BELOW = 0.003, 1.0


def report(rows: dict[str, race.Row], shown: int) -> bool:
    failures = {name: row.failure for name, row in rows.items() if row.failure}
    ratios = {name: row.ratio for name, row in rows.items() if name not in failures}
    for name, failure in failures.items():
        print(f"failed: {name}: {failure}")
    print(f"{'ratio':>6} {'nbgrad µs':>11} {'PyTorch µs':>11}")
    for name in sorted(ratios, key=ratios.get)[:shown]:
        times = (f"{run.steady * 1e6:11.1f}" for run in rows[name].runs.values())
        print(f"{ratios[name]:6.2f}", *times, name)
    groups = defaultdict(list)
    for name, ratio in ratios.items():
        size, work, *_ = name.split()
        kind = next((each for each in ("nn", "optim", "func") if work.startswith(f"{each}.")), None)
        kind = kind or ("compiled operators" if " compiled " in name else "eager operators")
        for group in (f"{kind}, {size}", kind, "all"):
            groups[group].append(ratio)
    for group, found in sorted(groups.items()):
        behind = sum(each < 0.9 for each in found)
        mean = statistics.geometric_mean(found)
        print(f"{group:28} geometric mean {mean:5.2f}x, {behind} of {len(found)} under 0.9x")
    return not failures


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="new by default")
    parser.add_argument("--match", type=re.compile, default="", help="only cases that this finds")
    parser.add_argument("--show", type=int, default=40, help="how many of the worst (40)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(argv)
    cases = {
        name: case for name, case in surface.drawn(args.seed).items() if args.match.search(name)
    }
    print(f"{len(cases)} cases from the seed {args.seed}", flush=True)
    rows = {name: race.Row() for name in cases}
    for _ in range(2):
        race.run_round(cases, (race.PEER,), rows, args.device, SAMPLE_SECONDS)
        cases = {
            name: case
            for name, case in cases.items()
            if not rows[name].failure and rows[name].ratio < RECHECKED_BELOW
        }
    return 0 if report(rows, args.show) else 1


if __name__ == "__main__":
    sys.exit(main())
