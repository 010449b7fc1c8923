"""Solve a differential equation with a physics-informed network, and plot the answer.

    python examples/pinn.py [--seed N] [--steps N] [--plot FILE] [--compile]

To run it on PyTorch, change the import of nbgrad to ``import torch``.

The equation is a damped oscillator's, u'' + 2 DAMPING u' + FREQUENCY^2 u = 0, with u(0) = 1 and
u'(0) = 0. The network sees no values of the solution: its loss is how far its own derivatives are
from satisfying the equation.
"""

import argparse
import math
import sys

import nbgrad as torch

nn = torch.nn
DAMPING, FREQUENCY = 1.0, 10.0
POINTS, WIDTH = 64, 32


class Solution(nn.Module):
    """A function of time on [0, 1], which meets the initial conditions whatever its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)
        )

    def forward(self, t: torch.Tensor) -> torch.Tensor:
        return 1 + (FREQUENCY * t).tanh() ** 2 * self.net(FREQUENCY * (t - 0.5))


def derivative(u: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)[0]


def physics_loss(model: nn.Module, times: torch.Tensor) -> torch.Tensor:
    t = times.detach().requires_grad_()
    u = model(t)
    speed = derivative(u, t)
    residual = derivative(speed, t) + 2 * DAMPING * speed + FREQUENCY**2 * u
    return (residual / FREQUENCY**2).square().mean()


def exact(t: torch.Tensor) -> torch.Tensor:
    rate = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return (-DAMPING * t).exp() * ((rate * t).cos() + DAMPING / rate * (rate * t).sin())


def train(model: nn.Module, steps: int, compiles: bool) -> list[float]:
    times = torch.linspace(0, 1, POINTS)[:, None]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = physics_loss(model, times)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = torch.compile(step, fullgraph=True) if compiles else step
    losses = []
    for number in range(1, steps + 1):
        losses.append(run().item())
        scheduler.step()
        if number % 200 == 0:
            print(f"step {number:4}/{steps}  loss {losses[-1]:.2e}", flush=True)
    return losses


def plot(t: torch.Tensor, u: torch.Tensor, losses: list[float], path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("The plot needs matplotlib, which nbgrad's `examples` extra installs")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(t.tolist(), exact(t).tolist(), color="0.75", linewidth=5, label="exact")
    left.plot(t.tolist(), u.tolist(), label="network")
    left.set(xlabel="t", ylabel="u", title="A damped oscillator")
    left.legend()
    right.semilogy(losses)
    right.set(xlabel="step", title="Mean squared residual")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve an oscillator's equation with a network.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", default="pinn.png", help="the file to draw in")
    parser.add_argument("--compile", action="store_true", help="fuse the training step")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    model = Solution()
    losses = train(model, options.steps, options.compile)

    t = torch.linspace(0, 1, 200)[:, None]
    with torch.no_grad():
        u = model(t)
    print(f"largest error: {(u - exact(t)).abs().max().item():.4f}")
    plot(t, u, losses, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
