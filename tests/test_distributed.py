"""Real jobs of two ranks on this machine, and the parts of distributed training without MPI."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import two_ranks
from processes import run

import nbgrad
import nbgrad.distributed as dist
from benchmarks import scaling
from nbgrad.distributed.buckets import in_buckets
from nbgrad.distributed.world import fair_share
from nbgrad.utils.data import DistributedSampler

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "data_parallel.py"
TIMEOUT = 240  # only so that a deadlock fails rather than hangs


def job(folder, *arguments, ranks=2):
    pytest.importorskip("mpi4py")
    if (mpiexec := scaling.find_mpiexec()) is None:
        pytest.skip("needs mpiexec")
    environment = os.environ | {"PYTHONPATH": str(Path(nbgrad.__file__).parents[1])}
    environment.pop("OMP_NUM_THREADS", None)
    command = [*([mpiexec, "-n", str(ranks)] if ranks else []), sys.executable, *arguments]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, text=True, **pipes
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # which mpiexec passes on to the ranks
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def test_scenarios_on_two_ranks(tmp_path, device):
    """One test, as each job has to start MPI and load its kernels."""
    done = job(tmp_path, two_ranks.__file__, device, *two_ranks.PASSING)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [f"passed {name}" for name in two_ranks.PASSING]


@pytest.mark.parametrize(
    ("scenario", "texts"),
    [
        ("raises", ["Traceback", "in raises", "TimeoutError", "0.2 seconds", "on rank 1 of 2"]),
        ("exits", ["rank 0 is in barrier, but rank 1 is exiting"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.host
def test_a_failing_rank_ends_the_job(scenario, texts, tmp_path):
    done = job(tmp_path, two_ranks.__file__, "cpu", scenario)
    assert done.returncode != 0 and all(text in done.stderr for text in texts), done.stderr


@pytest.mark.host
def test_a_rank_that_never_joins_is_waited_for_only_so_long(tmp_path):
    joins = (
        "import datetime, nbgrad; "
        "nbgrad.distributed.init_process_group(timeout=datetime.timedelta(seconds=0.5))"
    )
    done = job(tmp_path, "-c", joins, ":", "-n", "1", sys.executable, "-c", "1 / 0", ranks=1)
    assert done.returncode != 0 and "ZeroDivisionError" in done.stderr, done.stderr


@pytest.mark.host
def test_the_example_equals_one_process_and_survives_a_kill(tmp_path):
    def saved(name):
        return nbgrad.load(tmp_path / name)

    killed = job(tmp_path, two_ranks.__file__, "cpu", "trains_and_is_killed")
    assert killed.returncode != 0 and saved("killed")["epochs"] == 1, killed.stderr
    resumed = job(tmp_path, EXAMPLE, "--epochs", "3", "--checkpoint", "killed")
    assert resumed.returncode == 0 and resumed.stdout.startswith("epoch  2/3"), resumed.stderr
    for part in (lambda state: state["network"], lambda state: state["optimizer"]["state"]):
        nbgrad.testing.assert_close(part(saved("killed")), part(saved("eager")), rtol=0, atol=0)

    alone = job(tmp_path, EXAMPLE, "--epochs", "3", "--checkpoint", "alone", ranks=None)
    losses = [float(line.split()[-1]) for line in alone.stdout.splitlines()]
    assert len(losses) == 3 and losses[-1] < losses[0] / 2, alone.stderr
    expected = saved("alone")["network"]
    assert all(each.dtype is nbgrad.float64 for each in expected.values())
    for name in ("eager", "compiled"):
        nbgrad.testing.assert_close(saved(name)["network"], expected, rtol=0, atol=1e-10)


@pytest.mark.host
def test_mpi4py_is_imported_only_to_join_a_job():
    def scenario():
        import sys

        assert "mpi4py" not in sys.modules
        sys.modules["mpi4py"] = None
        try:
            nbgrad.distributed.init_process_group()
        except ImportError as error:
            print(*error.__notes__, nbgrad.distributed.is_initialized())

    assert run(scenario).endswith("extra `mpi` False")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (dist.get_rank, ValueError, "init_process_group"),
        (lambda: DistributedSampler(range(3)), ValueError, "init_process_group"),
        (lambda: DistributedSampler(range(3), 2, 2), ValueError, "Invalid rank 2"),
        (lambda: dist.init_process_group("nccl"), ValueError, "'nccl'.*mpiexec"),
        (lambda: dist.init_process_group(init_method="env://"), ValueError, "init_method"),
        (lambda: dist.init_process_group(timeout=5), TypeError, "timedelta"),
        (lambda: dist.init_process_group(timeout=timedelta(0)), ValueError, "positive"),
    ],
)
def test_refusals_outside_a_job(call, error, text):
    with pytest.raises(error, match=text):
        call()
    assert not dist.is_initialized()


def test_each_core_is_split_among_the_ranks_that_may_use_it():
    eight, low, high = set(range(8)), set(range(4)), set(range(4, 8))
    assert [fair_share(eight, [eight] * ranks) for ranks in (1, 2, 3, 8, 9)] == [8, 4, 2, 1, 1]
    assert fair_share(low, [low, high]) == 4
    assert fair_share(low, [low, low, high, high]) == 2


def test_buckets_have_one_dtype_and_a_limit():
    sizes = [(2, "float32"), (1, "float64"), (2, "float32"), (1, "float32"), (9, "float32")]
    tensors = [nbgrad.empty(size, dtype=getattr(nbgrad, name)) for size, name in sizes]
    assert in_buckets(tensors, 16) == [[0, 2], [1], [3], [4]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_samplers_deal_as_torchs_do(drop_last, torch):
    for length in range(8):
        for ranks, rank in [(1, 0), (2, 1), (3, 0), (5, 4)]:
            ours, theirs = (
                cls(range(length), ranks, rank, shuffle=False, drop_last=drop_last)
                for cls in (DistributedSampler, torch.utils.data.DistributedSampler)
            )
            assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_shuffled_shares_make_up_the_dataset():
    def shares(epoch):
        samplers = [DistributedSampler(range(21), 3, rank, seed=5) for rank in range(3)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        return [index for sampler in samplers for index in sampler]

    state = nbgrad.get_rng_state().tolist()
    assert sorted(shares(0)) == sorted(shares(1)) == list(range(21))
    assert shares(0) == shares(0) != shares(1)
    assert nbgrad.get_rng_state().tolist() == state


def test_scaling_efficiency_is_the_ratio_of_step_times():
    text = scaling.table({"case": [0.002, 0.002]}, {"case": [0.004, 0.0025]}, 2)
    assert "| case | 2.000 | 4.000 | 50% | 80% |" in text and text.endswith("50%")
