"""Where an optimizer's state lives, across devices and checkpoints."""

import io

import numpy as np
import pytest

import nbgrad
from nbgrad import float16, float32, float64, optim

WITH_SCALARS = ["Adam", "NAdam", "ASGD"]
OPTIMIZERS = [*WITH_SCALARS, "SGD", "AdamW", "RMSprop", "Adagrad", "Adadelta"]
SCALARS = ("step", "mu_product", "eta", "mu")

on_each_device = pytest.mark.parametrize("home", ["cpu", "accel"], indirect=True)
vector_and_scalar = pytest.mark.parametrize("data", [(1.0, 2.0), 1.0], ids=["vector", "0dim"])


def tensor(data, dtype=float64, where="cpu"):
    return nbgrad.tensor(data, dtype=dtype, device=where)


def build(name="Adam", data=(1.0, 2.0), dtype=float64, where="cpu"):
    settings = {"momentum": 0.9} if name == "SGD" else {}
    return getattr(optim, name)([tensor(data, dtype, where).requires_grad_()], lr=0.1, **settings)


def param_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def train(optimizer, steps=1):
    param = param_of(optimizer)
    for _ in range(steps):
        param.grad = param.detach() * 2
        optimizer.step()
    return optimizer


def checkpoint(name="Adam", data=(1.0, 2.0), **entries):
    saved = train(build(name, data)).state_dict()
    saved["state"][0].update(entries)
    return saved


def resume(saved, *args, **kwargs):
    optimizer = build(*args, **kwargs)
    optimizer.load_state_dict(saved)
    return optimizer


def state(optimizer):
    return optimizer.state_dict()["state"][0]


def place(value):
    return str(value.device), value.dtype


def scalar_places(optimizer):
    return {place(value) for key, value in state(optimizer).items() if key in SCALARS}


def buffer_places(optimizer):
    return {place(value) for key, value in state(optimizer).items() if key not in SCALARS}


@pytest.mark.parametrize("name", WITH_SCALARS)
def test_fresh_scalars_are_on_the_cpu_and_wide(name, accel):
    nbgrad.set_default_dtype(float16)
    with nbgrad.device(accel):
        optimizer = train(build(name, where=accel))
    assert scalar_places(optimizer) == {("cpu", float32)}


@on_each_device
@vector_and_scalar
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_buffers_follow_the_parameter(name, data, home):
    optimizer = resume(checkpoint(name, data), name, data, float32, home)
    assert buffer_places(optimizer) == {(home, float32)}
    assert scalar_places(optimizer) <= {("cpu", float32)}


@pytest.mark.parametrize("name", WITH_SCALARS)
def test_scalars_stay_on_the_cpu_through_later_steps(name, accel):
    optimizer = train(resume(checkpoint(name), name, where=accel), 2)
    assert scalar_places(optimizer) == {("cpu", float32)}


def test_custom_and_nested_scalars_stay_on_the_cpu(accel):
    saved = checkpoint(norm=tensor(1.0), history=[{"last": tensor(2.0)}], single=tensor([3.0]))
    loaded = state(resume(saved, where=accel))
    assert place(loaded["single"]) == (accel, float64)
    assert place(loaded["norm"]) == place(loaded["history"][0]["last"]) == ("cpu", float64)


def test_scalars_are_not_cast():
    saved = checkpoint("ASGD", step=tensor(2049.0, float32), eta=tensor(2.0**-30, float32))
    optimizer = resume(saved, "ASGD", dtype=float16)
    assert buffer_places(optimizer) == {("cpu", float16)}
    assert (state(optimizer)["step"].item(), state(optimizer)["eta"].item()) == (2049, 2.0**-30)


@pytest.mark.parametrize("home", ["cpu", "accel", "accel2"], indirect=True)
def test_a_scalar_saved_on_an_accelerator_joins_the_parameter(home, accel):
    saved = checkpoint(step=tensor(1.0, where=accel))
    assert scalar_places(resume(saved, where=home)) == {(home, float64)}


@on_each_device
@pytest.mark.parametrize("flag", ["capturable", "fused"])
def test_capturable_or_fused_scalars_join_the_parameter(flag, home):
    saved = checkpoint(step=tensor(1.0))
    saved["param_groups"][0][flag] = True
    assert scalar_places(resume(saved, where=home)) == {(home, float32)}


@on_each_device
def test_containers_keep_their_types_and_plain_values_pass(home):
    extra = {"pair": (tensor([1.0], float32), 4), "items": [tensor([1.0]), None, "warmup"]}
    loaded = state(resume(checkpoint(step=3, extra=extra), where=home))
    pair, items = loaded["extra"]["pair"], loaded["extra"]["items"]
    assert type(pair) is tuple and place(pair[0]) == (home, float64) and pair[1] == 4
    assert type(items) is list and place(items[0]) == (home, float64)
    assert items[1:] == [None, "warmup"]
    assert place(loaded["step"]) == ("cpu", float32) and loaded["step"].item() == 3


@on_each_device
@pytest.mark.parametrize("dtype", [nbgrad.int64, nbgrad.bool], ids=str)
def test_integer_and_bool_state_keeps_its_dtype(dtype, home):
    loaded = state(resume(checkpoint(extra=tensor([1, 0], dtype)), where=home))
    assert place(loaded["extra"]) == (home, dtype)


def test_complex_buffers_take_the_dtype_of_a_complex_parameter():
    saved = checkpoint("SGD", momentum_buffer=tensor([1j, 2j], nbgrad.complex64))
    optimizer = resume(saved, "SGD", dtype=nbgrad.complex128)
    assert buffer_places(optimizer) == {("cpu", nbgrad.complex128)}


@on_each_device
def test_loading_copies(home):
    saved = checkpoint()

    def snapshot():
        return {key: (place(value), value.tolist()) for key, value in saved["state"][0].items()}

    before = snapshot()
    train(resume(saved, where=home))
    assert snapshot() == before


@on_each_device
@vector_and_scalar
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumed_from_a_file_equals_the_uninterrupted_one(name, data, home):
    first, file = train(build(name, data), 2), io.BytesIO()
    nbgrad.save(first.state_dict(), file)
    file.seek(0)
    second = resume(nbgrad.load(file), name, param_of(first).tolist(), where=home)
    expected, got = (param_of(train(each, 3)).tolist() for each in (first, second))
    np.testing.assert_allclose(got, expected, rtol=1e-12)
