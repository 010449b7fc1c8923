"""The modules of convolutional networks, and a whole one in training."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, make, values
from twins import twins

import nbgrad

# Each with the number of spatial dimensions of its input, which has 4 channels.
MODULES = {
    "Conv1d(4, 2, 3, 2, 1, groups=2)": 1,
    "Conv1d(4, 2, 2, padding='same', dilation=3, bias=False, padding_mode='circular')": 1,
    "ConvTranspose1d(4, 2, 3, 2, 1, 1)": 1,
    "MaxPool1d(2, ceil_mode=True)": 1,
    "AvgPool1d(3, 2, 1)": 1,
    "AdaptiveAvgPool1d(3)": 1,
    "AdaptiveMaxPool1d(2)": 1,
    "ConstantPad1d(2, 1.5)": 1,
    "ZeroPad2d((1, 0, 2, 1))": 2,
    "ReflectionPad1d(1)": 1,
    "ReplicationPad1d((1, 2))": 1,
    "Upsample(scale_factor=2)": 1,
    "UpsamplingBilinear2d((3, 4))": 2,
    "PixelShuffle(2)": 2,
    "Unfold(2, stride=2)": 2,
    "BatchNorm1d(4, momentum=0.3, bias=False)": 1,
    "InstanceNorm1d(4, track_running_stats=True)": 1,
    "GroupNorm(2, 4)": 1,
    "RMSNorm(5, 1e-3)": 1,
}
ONLY_BUILT = [
    "Conv2d(4, 6, (3, 1), dilation=2)",
    "Conv3d(1, 2, 2, padding=1, padding_mode='reflect')",
    "ConvTranspose2d(4, 6, 3, groups=2, bias=False)",
    "ConvTranspose3d(1, 2, 2, dilation=2)",
    *(
        f"{kind}Pool{rank}d(2)"
        for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
        for rank in "23"
    ),
    *(
        f"{kind}Pad{rank}d(1)"
        for kind in ("Zero", "Reflection", "Replication", "Circular")
        for rank in "123"
    ),
    *(f"{kind}Norm{rank}d(3)" for kind in ("Batch", "Instance") for rank in "123"),
    "ConstantPad3d(1, 2)",
    "BatchNorm2d(3, affine=False, track_running_stats=False)",
    "UpsamplingNearest2d(scale_factor=(2, 3))",
    "PixelUnshuffle(2)",
]


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for got, expected in zip(ours.state_dict().values(), theirs.state_dict().values()):
        np.testing.assert_allclose(values(got), values(expected), atol=1e-9, strict=True)


@pytest.mark.parametrize("text", [*MODULES, *ONLY_BUILT])
def test_module_is_pytorchs(text, torch, rng):
    ours, theirs = twins(lambda nn: eval(f"nn.{text}"), torch)
    if text in MODULES:
        x = rng.standard_normal((2, 4, *[5] * MODULES[text]))
        assert_close(ours(make(x)), theirs(make(x, lib=torch)))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(("kind", "fan"), [("Conv2d", 8 * 9), ("ConvTranspose2d", 32 * 9)])
def test_weights_start_within_their_bound(kind, fan):
    for parameter in getattr(nbgrad.nn, kind)(16, 64, 3, groups=2).parameters():
        assert 0.9 < abs(values(parameter)).max() * fan**0.5 <= 1


def test_a_transposed_convolution_takes_an_output_size():
    layer = nbgrad.nn.ConvTranspose1d(1, 1, 3, 2, device="meta")
    x = nbgrad.empty(1, 1, 4, device="meta")
    assert layer(x, output_size=(1, 1, 10)).shape == (1, 1, 10)
    with pytest.raises(ValueError, match=r"range from \[9\] to \[10\]"):
        layer(x, output_size=[11])


def network(nn):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, 2, 1, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 3),
    )


def training_step(lib, model):
    optimizer = lib.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(images, labels):
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_training_follows_pytorch(compiled, torch, rng, traces):
    torch.manual_seed(0)
    ours, theirs = twins(network, torch)
    step, reference = training_step(nbgrad, ours), training_step(torch, theirs)
    step = nbgrad.compile(step, fullgraph=True) if compiled else step
    for _ in range(20):
        batch = rng.standard_normal((8, 1, 8, 8)), rng.integers(3, size=8)
        expected = reference(*(make(each, lib=torch) for each in batch)).item()
        assert step(*map(make, batch)).item() == pytest.approx(expected, abs=1e-6)
    assert_same_state(ours, theirs)
    assert len(traces) <= 2  # the first step makes the optimizer's state


def test_the_example_learns_the_digits(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    source = (Path(__file__).parents[1] / "examples" / "cnn.py").read_text()
    monkeypatch.setattr(sys, "argv", ["cnn.py", "--epochs", "3"])
    exec(compile(source, "cnn.py", "exec"), {"__name__": "__main__"})
    last = capsys.readouterr().out.splitlines()[-1]
    assert float(re.fullmatch(r"held-out accuracy: (.+)%", last)[1]) >= 96
