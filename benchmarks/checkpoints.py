"""Saving and loading, against the safetensors library on the same arrays.

    python -m benchmarks.checkpoints [--megabytes 1024] [--rounds 5] [--folder FOLDER]

Each sample is a new process, and the libraries take turns. Times are medians. The peak is what the
call adds to the process's high-water mark. A load reads the file that was just saved, so from the
page cache. A save makes a new file, after an untimed one.
It fails if nbgrad takes over 1.2 times as long as the library's quicker way, or holds a copy.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import nbgrad

from .race import peak_megabytes

MOST_TIME = 1.2
SLACK_SHARE, SLACK_MEGABYTES = 0.1, 32  # of memory, beyond the arrays
WIDTH = 768
ROWS = (3 * WIDTH, WIDTH, 4 * WIDTH, 4 * WIDTH, 1, 1, 1, 1)  # much like a block of GPT-2
TURNS = [
    ("save", "nbgrad"),
    ("load", "nbgrad"),
    ("save", "safetensors"),
    ("load", "safetensors"),
    ("load", "safetensors pread"),
]


def arrays_of(megabytes):
    arrays, left = {}, megabytes * 2**20 // (4 * WIDTH)
    for number, rows in enumerate(itertools.cycle(ROWS)):
        if not left:
            return arrays
        arrays[f"weight{number}"] = np.full((min(rows, left), WIDTH), number + 1, np.float32)
        left -= min(rows, left)


def tensors_of(megabytes):
    return {name: nbgrad.from_numpy(array) for name, array in arrays_of(megabytes).items()}


def prepared(action, library, path, megabytes):
    from safetensors.numpy import load_file, save_file

    match action, library:
        case "save", "nbgrad":
            return partial(nbgrad.save, tensors_of(megabytes), path)
        case "save", _:
            return partial(save_file, arrays_of(megabytes), path)
        case "load", "nbgrad":
            return partial(nbgrad.load, path)
    return partial(load_file, path, backend="pread" if "pread" in library else "mmap")


def sample(action, library, path, megabytes):
    """The seconds that one call takes, and the megabytes that it adds to the peak."""
    call, before = prepared(action, library, path, megabytes), peak_megabytes()
    if action == "save":  # a virtual machine is slow to give out pages that have not just been used
        path.unlink(missing_ok=True)
        call()
        path.unlink()
    start = time.perf_counter()
    loaded = call()
    measured = time.perf_counter() - start, peak_megabytes() - before
    for name, values in (loaded or {}).items():
        assert (np.asarray(values) == int(name.removeprefix("weight")) + 1).all(), name
    return measured


def report(samples, megabytes):
    seconds = {turn: statistics.median(s for s, _ in taken) for turn, taken in samples.items()}
    peaks = {turn: max(peak for _, peak in taken) for turn, taken in samples.items()}
    for (action, library), taken in sorted(samples.items()):
        spread = f"({min(taken)[0]:.3f} to {max(taken)[0]:.3f})"
        timing = f"{seconds[action, library]:.3f} s {spread}"
        print(f"{action} {library:18} {timing}, peak +{peaks[action, library]:.0f} MB")
    passes = True
    for action, needed in (("save", 0), ("load", megabytes)):
        ours = action, "nbgrad"
        theirs = min(seconds[turn] for turn in TURNS if turn[0] == action and turn != ours)
        ratio, extra = seconds[ours] / theirs, peaks[ours] - needed
        print(f"{action}: {ratio:.2f}x the library's time, {extra:+.0f} MB beside the arrays")
        passes &= ratio <= MOST_TIME and extra <= SLACK_SHARE * megabytes + SLACK_MEGABYTES
    return passes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    options = parser.parse_args(arguments)
    if min(options.megabytes, options.rounds) < 1:
        parser.error("--megabytes and --rounds must be at least 1")
    samples = {turn: [] for turn in TURNS}
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        for turn in TURNS * options.rounds:
            taken = pool.submit(sample, *turn, Path(folder, "checkpoint"), options.megabytes)
            samples[turn].append(taken.result())
    return 0 if report(samples, options.megabytes) else 1


if __name__ == "__main__":
    sys.exit(main())
