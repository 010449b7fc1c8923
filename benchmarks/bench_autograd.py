"""What differentiation costs on top of the arithmetic."""

import nbgrad
from nbgrad.autograd import forward_ad

from .timing import SteadyCall


def chain(x, scale):
    """100 operators on so few elements that bookkeeping is nearly all of their time."""
    for _ in range(50):
        x = (x * scale).sin()
    return x


class Overhead(SteadyCall):
    params = (["untracked", "record", "backward", "double_backward", "forward_mode"],)
    param_names = ("mode",)

    def build(self, mode):
        x, scale, ones = nbgrad.full((16,), 0.5), nbgrad.full((16,), 1.1), nbgrad.ones(16)
        leaf = x.clone().requires_grad_()

        def gradient(create_graph=False):
            return nbgrad.autograd.grad(chain(leaf, scale), leaf, ones, create_graph=create_graph)

        def tangent():
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(chain(forward_ad.make_dual(x, ones), scale)).tangent

        return {
            "untracked": lambda: chain(x, scale),
            "record": lambda: chain(leaf, scale),
            "backward": gradient,
            "double_backward": lambda: nbgrad.autograd.grad(gradient(True), leaf, ones),
            "forward_mode": tangent,
        }[mode]

    def time_chain(self, mode):
        self.run_batch()
