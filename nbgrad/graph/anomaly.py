"""Anomaly detection: noting where each node was made, and stopping at the first NaN gradient."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from nbgrad.graph.batching import fully_unwrapped
from nbgrad.graph.node import Node

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_PACKAGE = Path(__file__).parent.parent


class Settings:
    """For the whole process, as in PyTorch. Plans are rebuilt when ``enabled`` changes."""

    enabled = False
    checks_nan = True


def note_origin(node: Node) -> None:
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    frames = [frame for frame in stack if not Path(frame.filename).is_relative_to(_PACKAGE)]
    node.hooked().origin = traceback.StackSummary.from_list(frames[::-1])


def describe_origin(node: Node) -> str:
    if node.hooks is None or node.hooks.origin is None:
        return (
            f"The forward pass of {node.name()} ran outside detect_anomaly, so its place "
            "is unknown."
        )
    lines = "".join(node.hooks.origin.format())
    return f"The forward call that made {node.name()} (most recent call last):\n{lines}"


def check_gradient(node: Node, index: int, gradient: Tensor) -> None:
    found = fully_unwrapped(gradient.detach().isnan().any())
    if Settings.checks_nan and not found.is_meta and found.any():
        raise RuntimeError(f"Function '{node.name()}' returned nan values in its {index}th output.")
