"""Saving and loading 1 GB. `python -m benchmarks.checkpoints` compares them with safetensors."""

import tempfile
from pathlib import Path

import nbgrad

from .checkpoints import tensors_of

MEGABYTES = 1024


class Save:
    number = 1
    repeat = 5
    warmup_time = 0

    def setup(self):
        self.folder = tempfile.TemporaryDirectory()
        self.tensors = tensors_of(MEGABYTES)

    def teardown(self):
        self.tensors = None
        self.folder.cleanup()

    def time_save(self):
        nbgrad.save(self.tensors, Path(self.folder.name, "checkpoint"))

    def peakmem_save(self):
        self.time_save()


class Load:
    number = 1
    repeat = 5
    warmup_time = 0

    def setup_cache(self):
        # Runs in a process of its own, in a folder that asv removes.
        nbgrad.save(tensors_of(MEGABYTES), "checkpoint")
        return str(Path("checkpoint").resolve())

    def time_load(self, path):
        nbgrad.load(path)

    def peakmem_load(self, path):
        nbgrad.load(path)
