"""Whole training steps in float32: forward, backward and the optimizer.

A network takes the library, an `Operands` and its sizes, and returns its model and its loss.
"""

from functools import partial

from . import Case
from .layers import Operands, first

# The libraries take different numbers of steps, so the weights must not move enough to show.
RATE = 1e-9


def cnn(xp, operands, side):
    """Three stages of convolution, batch norm and pooling, each twice as wide as the last."""
    nn, width = xp.nn, operands.width
    model = nn.Sequential()
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        model.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        model.extend([nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(4 * width * (side // 8) ** 2, width)])
    images, labels = operands.normal(operands.batch, 3, side, side), operands.classes()
    return model, lambda: nn.functional.cross_entropy(model(images), labels)


def language_model(xp, operands, body):
    nn, width = xp.nn, operands.width
    embed, head = nn.Embedding(width, width), nn.Linear(width, width)
    tokens, labels = operands.classes().view(operands.length, operands.batch), operands.classes()

    def loss():
        logits = head(first(body(embed(tokens))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels)

    return nn.ModuleList([embed, body, head]), loss


def transformer(xp, operands):
    layer = xp.nn.TransformerEncoderLayer(operands.width, 4, 4 * operands.width, 0.0)
    body = xp.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return language_model(xp, operands, body)


def lstm(xp, operands):
    return language_model(xp, operands, xp.nn.LSTM(operands.width, operands.width, 2))


def pinn(xp, operands):
    """The residual of Burgers' equation, which holds the network's second derivative."""
    nn, width = xp.nn, operands.width
    model = nn.Sequential()
    for inputs in (2, width, width):
        model.extend([nn.Linear(inputs, width), nn.Tanh()])
    model.append(nn.Linear(width, 1))
    places, times = operands.normal(operands.batch, 1), operands.normal(operands.batch, 1)

    def slopes(u, variables):
        return xp.autograd.grad(u, variables, xp.ones_like(u), create_graph=True)

    def loss():
        x, t = places.detach().requires_grad_(), times.detach().requires_grad_()
        u = model(xp.cat([x, t], 1))
        u_x, u_t = slopes(u, (x, t))
        (u_xx,) = slopes(u_x, x)
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()

    return model, loss


# The batch, the length of a sequence and the width.
NETWORKS = {
    "cnn/small": (partial(cnn, side=8), (16, 1, 8)),
    "cnn/large": (partial(cnn, side=32), (64, 1, 32)),
    "transformer/small": (transformer, (8, 16, 32)),
    "transformer/large": (transformer, (32, 128, 256)),
    "lstm/small": (lstm, (8, 16, 32)),
    "lstm/large": (lstm, (32, 128, 256)),
    "pinn/small": (pinn, (128, 1, 32)),
    "pinn/large": (pinn, (8192, 1, 128)),
}


def eager(network, size, xp, device="cpu"):
    operands = Operands(size, xp, device)
    model, loss_of_model = network(xp, operands)
    parameters = operands.parameters_of(model)
    optimizer = xp.optim.Adam(parameters, lr=RATE)

    def step():
        optimizer.zero_grad()
        loss = loss_of_model()
        loss.backward()
        optimizer.step()
        return loss.detach(), parameters[0].grad  # which the whole backward pass goes into

    return step


def compiled(network, size, xp, device="cpu"):
    """Only nbgrad compiles: its peer is eager."""
    step = eager(network, size, xp, device)
    if xp.__name__ != "nbgrad":
        return step
    step()  # makes the optimizer's state, so that the first timed call is the only trace
    return xp.compile(step, fullgraph=True)


CASES: dict[str, Case] = {name: partial(eager, *each) for name, each in NETWORKS.items()}
COMPILED_CASES: dict[str, Case] = {
    name: partial(compiled, *each) for name, each in NETWORKS.items()
}
