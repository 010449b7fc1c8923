"""The CUDA tests and a sample of the others, on Numba's simulator, which needs its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cases

pytestmark = pytest.mark.host

# An operator or two of each family, which the table's tests run in every layout.
SAMPLE = "add pow where sum argmax cumsum index_select index_add matmul cat flip"
SAMPLED = " or ".join(f"[{name}]" for name in SAMPLE.split())
COMPILED = "cpu_parameter or bad_index or random_numbers or (step and Adam]) or 0] or 5]"
USERS = "(broadcasts and shapes3) or bad_index or unwritten or cpu_parameter or fuses"


def run_pytest(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--device", "cuda"]
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    return subprocess.run(
        [*command, "--exact-blocks", *arguments],
        env=inherited | environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )


@cases(
    "arguments",
    {
        "kernels": ["test_cuda_kernels.py"],
        "runtime": ["test_cuda_runtime.py"],
        "operators": ["test_operators.py", "-k", f"({SAMPLED}) and not derivatives"],
        "crossing": [
            *("test_devices.py", "test_grad_setter.py", "test_optimizer_state.py"),
            *("-k", f"not computes_what_the_cpu_does or {SAMPLED}"),
        ],
        "compile": ["test_compile.py", "test_compile_programs.py", "-k", COMPILED],
        "users": ["test_kernels.py", "-m", "not host", "-k", USERS],
        "gradcheck": ["test_gradcheck.py", "-k", "device"],
    },
)
def test_passes_on_the_simulator(arguments, accel):
    if accel.startswith("cuda"):
        pytest.skip("the suite is on CUDA already")
    outcome = run_pytest(*arguments, NUMBA_ENABLE_CUDASIM="1")
    assert outcome.returncode == 0, outcome.stdout[-4000:] + outcome.stderr


def test_the_suite_fails_on_cuda_without_a_gpu():
    outcome = run_pytest("test_cuda_kernels.py", NUMBA_ENABLE_CUDASIM="0", CUDA_VISIBLE_DEVICES="")
    assert outcome.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--device cuda cannot be used" in outcome.stderr
