"""A tensor's part in differentiation: ``requires_grad``, ``grad``, hooks, passes and tangents."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import GRAD, STALE
from nbgrad.graph import forward
from nbgrad.graph.base import AnyTensor, check_tensor, ordinary
from nbgrad.graph.capture import interrupt
from nbgrad.graph.engine import BackwardPass
from nbgrad.graph.families.maps import convert
from nbgrad.graph.hooks import Hooks, RemovableHandle
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import AccumulateGrad, Node, attach
from nbgrad.graph.validation import check_replacement, layout_suits

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def requires_grad(self: Tensor) -> bool:
    """Whether operators on this tensor are recorded for backward."""
    if self._spec.flags & STALE:
        refreshed(self)
    return bool(self._spec.flags & GRAD)


def grad_fn(self: Tensor) -> Node | None:
    """The node that made this tensor; None for a leaf."""
    node = refreshed(self)._node
    return None if node is None or type(node) is AccumulateGrad else node.public()


def is_leaf(self: Tensor) -> bool:
    """Whether no recorded operator made this tensor."""
    node = refreshed(self)._node
    return node is None or type(node) is AccumulateGrad


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Start or stop recording the operators on a leaf."""
    if not isinstance(requires_grad, bool):
        raise TypeError(f"requires_grad must be a bool, not {type(requires_grad).__name__}")
    spec = refreshed(self)._spec
    if requires_grad == bool(spec.flags & GRAD):
        return self
    if not is_leaf(self):
        raise RuntimeError(
            "you can only change requires_grad flags of leaf variables. Use .detach() for a tensor "
            "that does not require grad."
        )
    if not requires_grad:
        self._spec, self._node = spec.with_flags(spec.flags & ~GRAD), None
    elif spec.dtype.kind < FLOATING:
        raise RuntimeError(
            "only Tensors of floating point and complex dtype can require gradients, got "
            f"{spec.dtype}"
        )
    else:
        self._base = None  # a leaf has no history for a write to change
        attach(self, leaf_node(self))
    return self


def leaf_node(leaf: Tensor) -> AccumulateGrad:
    """A leaf keeps one node for life, so that its hooks outlast a spell of being frozen."""
    if "_leaf_node" not in leaf.__dict__:
        leaf.__dict__["_leaf_node"] = AccumulateGrad(leaf)
    return leaf.__dict__["_leaf_node"]


def get_grad(self: Tensor) -> Tensor | None:
    """What `backward` has accumulated for a leaf, or for a tensor that called `retain_grad`."""
    if mode.recorder is not None:
        mode.recorder.use_grad(self, reads=True)
    return self._grad


def set_grad(self: Tensor, value: Tensor | None) -> None:
    if value is not None:
        if value is self:
            raise RuntimeError("can't assign a tensor as its own grad")
        check_replacement(value, self._spec, "the assigned grad")
        if not layout_suits(value, self):
            raise RuntimeError(
                f"the assigned grad has the layout {value.layout}, but the tensor has {self.layout}"
            )
        value = ordinary(value)
    if mode.recorder is not None:
        mode.recorder.use_grad(self, reads=False)
    self._grad = value


def clear_grad(self: Tensor) -> None:
    set_grad(self, None)


def _node_for(tensor: Tensor, action: str) -> Node:
    node = refreshed(tensor)._node
    if node is None:
        raise RuntimeError(f"cannot {action} a tensor that doesn't require gradient")
    return node


def _hooks_of(node: Node) -> Hooks:
    if mode.recorder is not None and node.sequence <= mode.recorder.start:
        interrupt("it adds a hook to an existing tensor")
    return node.hooked()


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call ``hook`` with each gradient of this tensor.

    What it returns, if anything, replaces that.
    """
    return _hooks_of(_node_for(self, "register a hook on")).on_gradient.add(hook)


def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call ``hook`` with this leaf each time its ``grad`` has been updated."""
    node = _node_for(self, "register a hook on")
    if not is_leaf(self):
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    return _hooks_of(node).after_accumulation.add(hook)


def retain_grad(self: Tensor) -> None:
    """Have `backward` fill in ``grad``, although this tensor is not a leaf."""
    node = _node_for(self, "retain_grad on")
    if not is_leaf(self):
        _hooks_of(node).retained_by = weakref.ref(self)


def retains_grad(self: Tensor) -> bool:
    node = self._node
    return node is not None and node.hooks is not None and node.hooks.retained_by is not None


def as_tensors(given: Any, what: str, *, optional: bool = False) -> tuple[Any, ...]:
    tensors = (
        (given,) if isinstance(given, AnyTensor) or not hasattr(given, "__iter__") else tuple(given)
    )
    for tensor in tensors:
        if isinstance(tensor, AnyTensor):
            refreshed(tensor)
        elif tensor is not None or not optional:
            raise TypeError(f"{what} must be tensors, but got {type(tensor).__name__}")
    return tensors


def _seed(index: int, output: Tensor, given: Tensor | None) -> Tensor:
    spec = output._spec
    if output._node is None:
        raise RuntimeError(
            f"element {index} of tensors does not require grad and does not have a grad_fn"
        )
    if given is None:
        if spec.numel != 1 or spec.dtype.is_complex:
            raise RuntimeError(
                f"grad can be implicitly created only for {'real ' * spec.dtype.is_complex}scalar "
                f"outputs, but output {index} is {spec.dtype} of shape {list(spec.shape)}"
            )
        return convert(1.0, spec.form)
    if given._spec.shape != spec.shape or given._spec.dtype.is_complex != spec.dtype.is_complex:
        raise RuntimeError(
            f"Mismatch in shape or kind: grad_output[{index}] is {given.dtype} of shape "
            f"{list(given.shape)}, and output[{index}] is {spec.dtype} of shape {list(spec.shape)}"
        )
    return given


def differentiate(
    outputs: Any,
    gradients: Any,
    inputs: tuple[Tensor, ...] | None,
    retain_graph: bool | None,
    create_graph: bool,
    accumulate: bool,
) -> BackwardPass:
    roots = as_tensors(outputs, "the outputs")
    given = (
        (None,) * len(roots)
        if gradients is None
        else as_tensors(gradients, "gradients", optional=True)
    )
    if len(given) != len(roots):
        raise RuntimeError(f"got {len(roots)} tensors and {len(given)} gradients")
    seeds = [_seed(index, root, seed) for index, (root, seed) in enumerate(zip(roots, given))]
    targets: Any = None
    if inputs is not None:
        targets = {tensor._node for tensor in inputs}
        if not targets:
            raise RuntimeError("the inputs to differentiate with respect to cannot be empty")
        if None in targets:
            raise RuntimeError("One of the differentiated Tensors does not require grad")
        for tensor in inputs if accumulate else ():
            retain_grad(tensor)
    retain = create_graph if retain_graph is None else retain_graph
    run = BackwardPass(targets, accumulate, bool(retain), bool(create_graph))
    run.run(roots, seeds)
    return run


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradient to the ``grad`` of each leaf it depends on, or of ``inputs``."""
    targets = None if inputs is None else as_tensors(inputs, "inputs")
    differentiate(self, gradient, targets, retain_graph, create_graph, accumulate=True)


def make_dual_at(at: forward.Level, tensor: Tensor, tangent: Tensor) -> Tensor:
    """A view of ``tensor`` that has a tangent at a level."""
    check_tensor(tensor, "make_dual", "tensor")
    check_tensor(tangent, "make_dual", "tangent")
    for each in (tensor, tangent):
        if each.dtype.kind < FLOATING:
            raise ValueError(
                "Expected primal and tangent to be floating point or complex, but got: "
                f"{each.dtype}"
            )
        if forward.tangent_at(refreshed(each), at) is not None:
            raise RuntimeError(
                "Making a dual Tensor based on a Tensor that already has a tangent at that level"
            )
    if (tangent.shape, tangent.device) != (tensor.shape, tensor.device):
        raise RuntimeError(
            f"Trying to set a forward gradient of size {list(tangent.shape)} on "
            f"{tangent.device} for a tensor of size {list(tensor.shape)} on {tensor.device}"
        )
    dual = tensor[...]
    forward.set_tangent(dual, at, forward.laid_out_for(dual, tangent))
    return dual
