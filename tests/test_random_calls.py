"""No call crashes, hangs, leaves its operands' memory, leaks an inner error, or half succeeds."""

import signal
import sys

import pytest
from processes import TIMEOUT, evaluate, start

import nbgrad

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect from the C library"),
]


@pytest.mark.parametrize(
    ("numbers", "where"),
    [
        (range(1600), "meta"),
        (range(0, 1600, 23), "cpu"),
        pytest.param(range(100_000, 160_000), "meta", marks=pytest.mark.slow),
        pytest.param(range(160_000, 200_000), "cpu", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_random_calls(numbers, where, tmp_path):
    log = tmp_path / "calls.txt"
    print(f"After a crash, the call that caused it is the last line of {log}")
    # Numba's own check covers what little is indexed as an array.
    call = f"check({numbers}, {where!r}, {str(log)!r})"
    print(evaluate("random_calls", call, NUMBA_BOUNDSCHECK=1))


@pytest.mark.parametrize(
    ("where", "status", "words"), [("cpu", -signal.SIGSEGV, "Segmentation"), ("meta", 1, "overrun")]
)
def test_the_checks_notice_an_overrun(where, status, words):
    def scenario():
        import os
        import resource
        import sys

        sys.path.append("tests")
        import random_calls

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        random_calls.install_bounds_checks()
        for _ in range(20):  # the page that follows is only sometimes the adjacent one
            x = nbgrad.empty(5, device=os.environ["WHERE"])
            x._offset = 1
            x + 1

    process = start(scenario, WHERE=where, NUMBA_BOUNDSCHECK=1)
    _, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status and words in errors
