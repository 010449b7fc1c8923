"""Whole programs and training steps."""

import functools

import nbgrad

from .cases import compiled, programs, recurrences, steps
from .timing import SteadyCall


class Programs(SteadyCall):
    params = (list(programs.CASES),)
    param_names = ("program",)

    def build(self, name):
        return programs.CASES[name](nbgrad)

    def time_value_and_grad(self, name):
        self.run_batch()


class Compiled(Programs):
    params = (list(compiled.CASES),)

    def build(self, name):
        return compiled.CASES[name](nbgrad)


class Recurrences(Programs):
    params = (list(recurrences.CASES),)

    def build(self, name):
        return recurrences.CASES[name](nbgrad)


class Steps(SteadyCall):
    params = (list(steps.CASES), ["eager", "compiled"])
    param_names = ("network", "mode")

    def build(self, name, mode):
        return (steps.CASES if mode == "eager" else steps.COMPILED_CASES)[name](nbgrad)

    def time_step(self, name, mode):
        self.run_batch()


class CompiledCall(SteadyCall):
    """What a replay costs beyond its kernels."""

    def build(self):
        x = nbgrad.ones(4)
        return functools.partial(nbgrad.compile(lambda x: x + 1), x)

    def time_trivial(self):
        self.run_batch()


class Memory:
    """Programs with large intermediates. The peak is the process's, Numba's import included."""

    params = (["option_greeks", "gaussian_mixture", "pair_forces"],)
    param_names = ("program",)

    def setup_cache(self):
        # Runs in a process of its own, which keeps the compiler's memory out of the peak.
        for name in self.params[0]:
            programs.CASES[name](nbgrad)()

    def peakmem_value_and_grad(self, name):
        call = programs.CASES[name](nbgrad)
        for _ in range(5):  # so that a leak, or a pool that keeps growing, shows
            call()


class Training(SteadyCall):
    params = (["SGD", "Adam"], [64, 1024])
    param_names = ("optimizer", "width")

    def build(self, optimizer_name, width):
        nn = nbgrad.nn
        nbgrad.manual_seed(0)
        model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
        # The rate is so low that every step sees much the same gradients, however many are timed.
        optimizer = getattr(nbgrad.optim, optimizer_name)(model.parameters(), lr=1e-6)
        x, labels = nbgrad.randn(64, width), nbgrad.randint(0, 10, (64,))

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()

        return step

    def time_step(self, optimizer_name, width):
        self.run_batch()
