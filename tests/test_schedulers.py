import io
import math

import pytest
from helpers import cases
from numpy.testing import assert_allclose

import nbgrad
from nbgrad.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def warm_up(s, o, then):
    return s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=3), then], [3])


def custom(s, o, **options):
    class InverseRoot(s._LRScheduler):
        def get_lr(self):
            return [base / math.sqrt(self._step_count) for base in self.base_lrs]

    return InverseRoot(o, **options)


# From the module of schedulers and an optimizer. These take `last_epoch`.
SINGLE = {
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "multi-step": lambda s, o, **k: s.MultiStepLR(o, [0, 6, 2, 6, 11], **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 4, 0.01, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.7, 8, **k),
    "to zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 8, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.25, 6, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 9, 2, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda t: t, lambda t: 0.9**t], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda t: 1 / (1 + t / 9), **k),
    "one cycle": lambda s, o, **k: s.OneCycleLR(o, [1.0, 0.5], 20, **k),
    "three phases": lambda s, o, **k: s.OneCycleLR(
        o, 1.0, None, 4, 5, 0.2, "linear", three_phase=True, **k
    ),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 7, **k),
    "subclass": custom,
}
SCHEDULES = SINGLE | {
    "slowing restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.01),
    "sequential": lambda s, o: warm_up(s, o, s.CosineAnnealingLR(o, 9)),
    "then restarts": lambda s, o: warm_up(s, o, s.CosineAnnealingWarmRestarts(o, 4)),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o), s.CosineAnnealingLR(o, 5)]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0, 0.003]),
    "plateau of a maximum": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 0, 0.3, "abs"),
}


def optimizer_in(lib, kind="Adam", **options):
    a, b = (lib.ones(2, requires_grad=True) for _ in range(2))
    return getattr(lib.optim, kind)([{"params": [a]}, {"params": [b], "lr": 0.3}], **options)


def advance(scheduler, steps):
    """The settings at each step."""
    history = []
    for _ in range(steps):
        for group, lr in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr()):
            history += [float(lr), float(group["lr"]), group.get("momentum") or group["betas"][0]]
        is_plateau = hasattr(scheduler, "patience")
        scheduler.step(*[math.cos(scheduler.last_epoch)] if is_plateau else [])
    return history


@cases("build", SCHEDULES)
def test_matches_torch(build, torch):
    def history(lib):
        scheduler = build(lib.optim.lr_scheduler, optimizer_in(lib, "SGD", lr=1, momentum=0.9))
        first = advance(scheduler, 7)
        scheduler.optimizer.param_groups[1]["lr"] = 0.7  # which some keep, and some overwrite
        return first + advance(scheduler, 13)

    assert_allclose(history(nbgrad), history(torch), rtol=1e-12, atol=1e-15)


@cases("build", SINGLE)
def test_last_epoch_matches_torch(build, torch):
    def history(lib):
        optimizer = optimizer_in(lib)
        advance(build(lib.optim.lr_scheduler, optimizer), 5)
        return advance(build(lib.optim.lr_scheduler, optimizer, last_epoch=5), 8)

    assert_allclose(history(nbgrad), history(torch), rtol=1e-12, atol=1e-15)


@cases("build", SCHEDULES)
def test_resuming_from_a_file(build):
    first, second = (build(lr_scheduler, optimizer_in(nbgrad)) for _ in range(2))
    advance(first, 5)
    nbgrad.save([first.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    file.seek(0)
    for owner, state in zip((second, second.optimizer), nbgrad.load(file)):
        owner.load_state_dict(state)
    assert advance(second, 10) == advance(first, 10)


@cases("build", SCHEDULES)
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_a_compiled_step_is_not_traced_again(build, kind, traces):
    def train(wrap):
        optimizer = optimizer_in(nbgrad, kind, lr=1, **{"momentum": 0.9} if kind == "SGD" else {})
        scheduler = build(lr_scheduler, optimizer)
        a, b = (group["params"][0] for group in optimizer.param_groups)

        @wrap
        def step():
            optimizer.zero_grad()
            (a + b).sum().backward()
            optimizer.step()

        for _ in range(12):
            step()
            advance(scheduler, 1)
        return a.tolist() + b.tolist()

    assert_allclose(train(nbgrad.compile(fullgraph=True)), train(lambda f: f), 1e-5, 1e-5)
    assert len(traces) == 2  # the first call makes the optimizer's state


def test_stepping_inside_a_compiled_function_is_eager():
    scheduler = lr_scheduler.ExponentialLR(optimizer_in(nbgrad), 0.5)
    step = nbgrad.compile(lambda: scheduler.step())
    for _ in range(4):
        step()
    assert scheduler.get_last_lr() == [0.001 / 16, 0.3 / 16]


def test_a_tensor_rate_is_written_in_place():
    rate = nbgrad.tensor(1.0)
    scheduler = lr_scheduler.StepLR(optimizer_in(nbgrad, lr=rate), 1, 0.5)
    assert advance(scheduler, 3)[::6] == [1, 0.5, 0.25]
    assert rate.item() == 0.125 and scheduler.base_lrs[0].item() == 1


def test_jumping_to_an_epoch():
    scheduler = lr_scheduler.StepLR(optimizer_in(nbgrad, lr=1.0), 2, 0.5)
    with pytest.warns(UserWarning, match="deprecated"):
        scheduler.step(5)
    assert scheduler.get_last_lr()[0] == 0.25
    restarts = lr_scheduler.CosineAnnealingWarmRestarts(scheduler.optimizer, 1, 3)
    restarts.step(2.5)
    assert_allclose(restarts.get_last_lr()[0], 0.5)


def test_combinations_nest():
    s, o = lr_scheduler, optimizer_in(nbgrad, lr=1.0)
    chain = s.ChainedScheduler([s.ConstantLR(o, 0.5, 1), s.ExponentialLR(o, 0.1)])
    inner = s.SequentialLR(o, [s.ConstantLR(o, 0.25), s.ExponentialLR(o, 0.5)], [1])
    outer = s.SequentialLR(o, [inner, chain], [3])
    assert_allclose(advance(outer, 6)[::6], [0.25, 1, 0.5, 0.5, 0.1, 0.01])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda s, o: s.StepLR([], 1), TypeError, "not an Optimizer"),
        (lambda s, o: s.StepLR(o, 0), ValueError, "step_size"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), KeyError, "initial_lr"),
        (lambda s, o: s.LambdaLR(o, [abs]), ValueError, "2 values"),
        (lambda s, o: s.LinearLR(o, 0), ValueError, "start_factor"),
        (lambda s, o: s.OneCycleLR(o, 1.0), ValueError, "total_steps"),
        (lambda s, o: s.OneCycleLR(o, 1.0, 9, base_momentum=[1]), ValueError, "base_momentum"),
        (lambda s, o: s.ReduceLROnPlateau(o, "low"), ValueError, "mode"),
        (lambda s, o: s.ChainedScheduler([s.ReduceLROnPlateau(o)]), ValueError, "metric"),
    ],
)
def test_bad_arguments_change_nothing(build, error, message):
    optimizer = optimizer_in(nbgrad)
    before = optimizer.state_dict()
    with pytest.raises(error, match=message):
        build(lr_scheduler, optimizer)
    assert optimizer.state_dict() == before


def test_one_cycle_ends():
    scheduler = lr_scheduler.OneCycleLR(optimizer_in(nbgrad), 1.0, 10)
    assert_allclose(advance(scheduler, 10)[::6][:3], [0.04, 0.52, 1])
    with pytest.raises(ValueError, match="11 times"):
        scheduler.step()
