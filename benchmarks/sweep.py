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
KINDS = {"nn": "layers", "optim": "optimizers", "func": "transforms"}


def kind_of(name: str) -> str:
    prefix = name.split()[1].partition(".")[0]
    return KINDS.get(prefix, "compiled operators" if " compiled " in name else "eager operators")


def report(rows: dict[str, race.Row], ratios: dict[str, float], shown: int) -> None:
    for name in rows.keys() - ratios.keys():
        print(f"failed: {name}: {rows[name].failure}")
    print(f"{'ratio':>6} {'nbgrad µs':>11} {'PyTorch µs':>11}")
    for name in sorted(ratios, key=ratios.get)[:shown]:
        times = (f"{run.steady * 1e6:11.1f}" for run in rows[name].runs.values())
        print(f"{ratios[name]:6.2f}", *times, name)
    groups = defaultdict(list)
    for name, ratio in ratios.items():
        for group in (f"{kind_of(name)}, {name.split()[0]}", kind_of(name), "all"):
            groups[group].append(ratio)
    for group, found in sorted(groups.items()):
        behind = sum(each < 0.9 for each in found)
        mean = statistics.geometric_mean(found)
        print(f"{group:28} geometric mean {mean:5.2f}x, {behind} of {len(found)} under 0.9x")


def chart(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.5), layout="constrained").subplots()
    for kind in sorted(set(map(kind_of, ratios))):
        found = sorted(ratio for name, ratio in ratios.items() if kind_of(name) == kind)
        shares = [100 * (i + 0.5) / len(found) for i in range(len(found))]
        axes.plot(shares, found, label=f"{kind} ({len(found)})")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Per cent of cases, from the worst", ylabel="PyTorch's time over nbgrad's")
    axes.set(yscale="log", xlim=(0, 100), ylim=(0.1, 100))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
    axes.figure.savefig(path)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="new by default")
    parser.add_argument("--match", type=re.compile, default="", help="only cases that this finds")
    parser.add_argument("--show", type=int, default=40, help="how many of the worst (40)")
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios, with matplotlib")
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
    ratios = {name: row.ratio for name, row in rows.items() if not row.failure}
    report(rows, ratios, args.show)
    if args.chart:
        chart(ratios, args.chart)
    return 0 if len(ratios) == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
