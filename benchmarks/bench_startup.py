"""The wait before the first result. Every sample is a new interpreter."""

import subprocess
import sys
import tempfile

FIRST_CALL = """
x = nbgrad.ones(8, 8, requires_grad=True)
(x @ x + 1).tanh().sum().backward()
"""


def timeraw_import():
    return "import nbgrad"


class FirstCall:
    """A small forward and backward pass, with the kernel cache empty or already filled."""

    params = (["cold", "warm"],)
    param_names = ("cache",)
    repeat = 3
    warmup_time = 0

    def setup(self, cache):
        self.folder = tempfile.TemporaryDirectory()
        self.prelude = f"import os; os.environ['NBGRAD_CACHE_DIR'] = {self.folder.name!r}\n"
        self.prelude += "import nbgrad\n"
        if cache == "warm":
            subprocess.run([sys.executable, "-c", self.prelude + FIRST_CALL], check=True)

    def teardown(self, cache):
        self.folder.cleanup()

    def timeraw_first_call(self, cache):
        return FIRST_CALL, self.prelude
