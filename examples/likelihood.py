"""Fit a peak over a background by maximum likelihood, and plot it with standard errors.

    python examples/likelihood.py [--seed N] [--plot FILE]

The counts in each bin are Poisson. The model is ordinary NumPy code, which draws the data from
arrays and is differentiated on tensors. SciPy minimises, with compiled derivatives, and the inverse
of the Hessian at the minimum is the covariance of the estimates.
"""

import argparse
import sys
from typing import Any

import numpy as np
from scipy.optimize import minimize

from nbgrad.optimize import Objective

NAMES = ("log height", "centre", "log width", "log background", "decay")
TRUTH = np.array([np.log(40), 5.0, np.log(0.5), np.log(60), 0.25])
GUESS = np.array([3.0, 4.5, 0.0, 4.0, 0.1])
ENERGIES = np.linspace(0, 10, 80)


def expected_counts(parameters: Any) -> Any:
    log_height, centre, log_width, log_background, decay = parameters
    distance = (ENERGIES - centre) / np.exp(log_width)
    return np.exp(log_height - distance**2 / 2) + np.exp(log_background - decay * ENERGIES)


def negative_log_likelihood(parameters: Any, counts: Any) -> Any:
    rate = expected_counts(parameters)
    return np.sum(rate - counts * np.log(rate))


def fit(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimates and their covariance."""
    loss = Objective(negative_log_likelihood, fullgraph=True)
    found = minimize(
        loss.fun_and_jac, GUESS, args=(counts,), jac=True, hess=loss.hess, method="trust-exact"
    )
    if not found.success:
        sys.exit(f"The fit failed: {found.message}")
    return found.x, np.linalg.inv(loss.hess(found.x, counts))


def plot(counts: np.ndarray, estimates: np.ndarray, covariance: np.ndarray, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("The plot needs matplotlib, which nbgrad's `examples` extra installs")
    curve, slopes = Objective(expected_counts).fun_and_jac(estimates)
    band = np.sqrt(np.sum(slopes @ covariance * slopes, axis=1))  # the delta method
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    left.plot(ENERGIES, counts, ".", color="0.4", label="counts")
    left.plot(ENERGIES, curve, label="fit")
    left.fill_between(
        ENERGIES, curve - 2 * band, curve + 2 * band, alpha=0.3, label="two standard errors"
    )
    left.set(xlabel="energy", ylabel="count", title="A peak over a background")
    left.legend()
    right.errorbar(estimates - TRUTH, NAMES, xerr=np.sqrt(np.diag(covariance)), fmt="o", capsize=3)
    right.axvline(0, color="0.75", zorder=0)
    right.set(xlabel="estimate - truth", title="One standard error")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a peak by maximum likelihood.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="likelihood.png", help="the file to draw in")
    options = parser.parse_args()

    counts = np.random.default_rng(options.seed).poisson(expected_counts(TRUTH))
    estimates, covariance = fit(counts)
    for name, estimate, error, truth in zip(NAMES, estimates, np.sqrt(np.diag(covariance)), TRUTH):
        print(f"{name:>14}: {estimate:7.4f} +- {error:.4f} (truth {truth:.4f})")
    plot(counts, estimates, covariance, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
