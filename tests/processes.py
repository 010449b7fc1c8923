"""Running a scenario in an interpreter of its own."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import nbgrad

TIMEOUT = 60  # only so that a deadlock fails rather than hangs


def start(scenario, **environment):
    """Run a function's source, which may use `nbgrad` and must import all else that it needs."""
    source = f"import nbgrad\n{textwrap.dedent(inspect.getsource(scenario))}\n{scenario.__name__}()"
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", source],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(nbgrad.__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=TIMEOUT):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output.strip()


def evaluate(module, call, **environment):
    """What a call to a function in one of the tests' modules prints. It may take minutes."""

    def scenario():
        import importlib
        import os
        import sys

        sys.path.append(os.environ["TESTS"])
        eval(os.environ["CALL"], vars(importlib.import_module(os.environ["MODULE"])))

    process = start(scenario, TESTS=Path(__file__).parent, MODULE=module, CALL=call, **environment)
    return finish(process, 15 * TIMEOUT)


def run(scenario, **environment):
    return finish(start(scenario, **environment))
