"""The base class of layers and models."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.core import dtypes
from nbgrad.core.formats import strided
from nbgrad.graph.hooks import RemovableHandle
from nbgrad.nn import state
from nbgrad.nn.hooks import Hook, ModuleHooks
from nbgrad.nn.parameter import Buffer, Parameter
from nbgrad.ops.creation import empty, empty_like

_ROLES = {"_parameters": "parameter", "_buffers": "buffer", "_modules": "child module"}


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif tensor.grad is not None and tensor.grad.layout is strided:
            tensor.grad.detach_().zero_()
        elif tensor.grad is not None:
            tensor.grad.detach_().values().zero_()


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = {}  # holds the values, so that no id is reused
    for name, value in named:
        if id(value) not in seen:
            seen[id(value)] = value
            yield name, value


class Module:
    """A function with state. Subclass it, assign its parts in ``__init__``, and write `forward`.

    Parameters and modules are registered when they are assigned. Each registered value is an
    ordinary attribute as well, so reading it costs nothing extra; change it by assignment, never
    through the private tables.
    """

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _hooks: ModuleHooks | None = None
    _compiler: ClassVar[Callable[..., Any]]  # `nbgrad.compile`, which is defined above this layer

    def __init__(self) -> None:
        vars(self).update({table: {} for table in _ROLES})
        vars(self).update(training=True, _non_persistent_buffers_set=set())

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that its hooks run."""
        raise NotImplementedError(
            f'Module [{type(self).__name__}] is missing the required "forward" function'
        )

    forward: Callable[..., Any] = _no_forward  # an attribute, so that overrides take any signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._hooks is None:
            return self.forward(*args, **kwargs)
        return self._hooks.run(self, args, kwargs)

    def compile(self, **options: Any) -> None:
        """Compile `forward` in place, with `nbgrad.compile`'s options. No state dict key changes.

        This module's own hooks run around the compiled call. A pickle leaves the compilation out.
        """
        plain = vars(self).get("_plain_forward", self.forward)
        vars(self).update(forward=Module._compiler(plain, **options), _plain_forward=plain)

    # Registration

    def _table_of(self, name: str) -> str | None:
        return next((table for table in _ROLES if name in vars(self).get(table, ())), None)

    def _register(self, table: str, name: str, value: Any, *, replace: bool = False) -> None:
        role = _ROLES[table]
        kind = {"_parameters": Parameter, "_buffers": Tensor, "_modules": Module}[table]
        if table not in vars(self):
            raise AttributeError(f"cannot assign {role} {name!r} before Module.__init__() call")
        if not isinstance(name, str):
            raise TypeError(f"{role} name should be a string, but got {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"{role} name can't be empty or contain '.', but got {name!r}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"cannot assign {type(value).__name__!r} as {role} {name!r} "
                f"({kind.__name__} or None expected)"
            )
        if name not in vars(self)[table]:
            is_method = hasattr(getattr(type(self), name, None), "__get__")  # or a property
            if is_method or (hasattr(self, name) and not replace):
                raise KeyError(f"attribute {name!r} already exists")
            if name in vars(self):
                delattr(self, name)
        vars(self)[table][name] = vars(self)[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        table = "_parameters" if isinstance(value, Parameter) else self._table_of(name)
        if isinstance(value, Module) and table != "_parameters":
            table = "_modules"
        if isinstance(value, Buffer) and table != "_parameters":
            self._register("_buffers", name, value, replace=True)
            self.register_buffer(name, value, value.persistent)
        elif table is None:
            object.__setattr__(self, name, value)
        else:
            self._register(table, name, value, replace=True)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        if table := self._table_of(name):
            del vars(self)[table][name]
            self._non_persistent_buffers_set.discard(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or with None reserve its name."""
        self._register("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not learnt. It follows `to`, and if ``persistent`` it is saved."""
        self._register("_buffers", name, tensor)
        unsaved = self._non_persistent_buffers_set
        (unsaved.discard if persistent else unsaved.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child."""
        self._register("_modules", name, module)

    register_module = add_module

    def _hooked(self) -> ModuleHooks:
        if self._hooks is None:
            self._hooks = ModuleHooks()
        return self._hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, args[, kwargs])`` before `forward`. It may return new inputs."""
        return self._hooked().before.insert(Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call ``hook(module, args[, kwargs], output)`` after `forward`. It may return an output.

        With ``always_call`` it also runs when the call raises.
        """
        return self._hooked().after.insert(Hook(hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, grad_output)`` in backward passes. It may return a new tuple."""
        return self._hooked().before_backward.insert(hook, prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, grad_input, grad_output)``. It may return a new ``grad_input``.

        These tuples have a gradient or None for each positional argument and for each result.
        """
        return self._hooked().after_backward.insert(hook, prepend)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(module, prefix, keep_vars)`` before this module's part is saved."""
        return self._hooked().before_saving.add(hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(module, state_dict, prefix, local_metadata)``, which may edit the dict."""
        return self._hooked().after_saving.add(hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(module, ...)`` with `_load_from_state_dict`'s arguments, before it runs."""
        return self._hooked().before_loading.add(hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(module, incompatible_keys)`` after loading. It may edit those two lists."""
        return self._hooked().after_loading.add(hook)

    # Traversal

    def get_submodule(self, target: str) -> Module:
        """The descendant at a dotted path. The empty path is this module."""
        module = self
        for name in target.split(".") if target else ():
            child = getattr(module, name, None)
            if not isinstance(child, Module):
                raise AttributeError(f"{type(module).__name__} has no submodule {name!r}")
            module = child
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With ``strict``, it must replace one."""
        if not target or not isinstance(module, Module):
            raise ValueError(
                f"set_submodule needs a path and a Module, but got {target!r} and "
                f"{type(module).__name__}"
            )
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)  # which raises unless it is a module
        setattr(parent, name, module)

    def _get_tensor(self, table: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if name not in vars(owner)[table]:
            raise AttributeError(f"{type(owner).__name__} has no {_ROLES[table]} {name!r}")
        return vars(owner)[table][name]

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        if (parameter := self._get_tensor("_parameters", target)) is None:
            raise AttributeError(f"the parameter {target!r} is None")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return self._get_tensor("_buffers", target)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct children, each once."""
        return _distinct(item for item in self._modules.items() if item[1] is not None)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and its descendants, parents first, apart from those in ``memo``."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named_tensors(
        self, table: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        named = (
            (_joined(path, name), tensor)
            for path, owner in owners
            for name, tensor in vars(owner)[table].items()
            if tensor is not None
        )
        return _distinct(named) if remove_duplicate else named

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied one comes once, under its first name."""
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names. A tied one comes once, under its first name."""
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call ``fn`` on each descendant, children first, and then on this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by name. They share the module's memory."""
        destination = OrderedDict() if destination is None else destination
        state.save(self, destination, prefix, keep_vars)
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy the values in, or with ``assign`` adopt the tensors.

        Shapes must match, and with ``strict`` so must the keys. A mismatch changes nothing, unless
        a module overrides `_load_from_state_dict` or has a hook that runs after loading.
        """
        return state.load(self, state_dict, strict, assign)

    # One module's own part of the above, without its children's. Subclasses may extend these.
    _save_to_state_dict = state.save_own
    _load_from_state_dict = state.load_own

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to have other values in the state dict."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state()")

    def train(self, mode: bool = True) -> Self:
        """Set ``training`` here and in every descendant."""
        if not isinstance(mode, bool):
            raise ValueError(f"training mode is expected to be boolean, but got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    # Conversion

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Parameters stay the same objects, so that optimizers and ties still hold them."""
        owners: list[Module] = [self]
        customised = []
        if recurse:  # a descendant with an `_apply` of its own converts its part of the tree
            customised = [
                m for m in self.modules() if m is not self and state.overrides(m, "_apply")
            ]
            inner = {m for each in customised for child in each.children() for m in child.modules()}
            owners = [m for _, m in self.named_modules(set(customised))]
            customised = [each for each in customised if each not in inner]
        parameters, buffers = (
            dict.fromkeys(t for m in owners for t in vars(m)[table].values() if t is not None)
            for table in ("_parameters", "_buffers")
        )
        with no_grad():  # convert everything first, so that a failure changes nothing
            converted = [(p, fn(p), None if p.grad is None else fn(p.grad)) for p in parameters]
        replacements = {buffer: fn(buffer) for buffer in buffers}
        for parameter, data, grad in converted:
            if data is not parameter:
                parameter.data, parameter.grad = data, grad
        for module in owners:
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._register("_buffers", name, replacements[buffer])
        for module in customised:
            module._apply(fn)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert the parameters and buffers in place. The arguments are those of `Tensor.to`.

        Integer and bool tensors move, but keep their dtype.
        """
        if "copy" in kwargs:
            raise RuntimeError("Module.to() works in place, so it does not accept copy")
        casts = kwargs.get("dtype") is not None or any(
            isinstance(arg, (dtypes.dtype, type, Tensor)) for arg in args
        )
        placement = {key: value for key, value in kwargs.items() if key != "memory_format"}
        dtype = empty(0, device="cpu").to(*args, **placement).dtype
        if casts and dtype.kind < dtypes.FLOATING:
            raise TypeError(
                f"nn.Module.to only accepts floating point or complex dtypes, but got {dtype}"
            )

        def convert(tensor: Tensor) -> Tensor:
            target = tensor.new_empty(0).to(*args, **placement)
            return tensor.to(
                target.device,
                target.dtype if tensor.dtype.kind >= dtypes.FLOATING else None,
                memory_format=kwargs.get("memory_format") if tensor.ndim in (4, 5) else None,
            )

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Give the tensors new memory on a device without copying them, as from ``meta``."""
        return self._apply(lambda t: empty_like(t, device=device), recurse)

    def type(self, dst_type: Any) -> Self:
        """Cast every parameter and buffer, integers too."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def _cast_floats(self, dtype: dtypes.dtype) -> Self:
        return self._apply(
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
        )

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self._apply(lambda tensor: tensor.cuda(device))

    def half(self) -> Self:
        return self._cast_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        return self._cast_floats(dtypes.bfloat16)

    def float(self) -> Self:
        return self._cast_floats(dtypes.float32)

    def double(self) -> Self:
        return self._cast_floats(dtypes.float64)

    # Printing

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings to show between the brackets of the repr."""
        return ""

    def _describe_children(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        name, extra, children = self._get_name(), self.extra_repr(), self._describe_children()
        if not children and "\n" not in extra:
            return f"{name}({extra})"
        body = "\n".join([extra, *children] if extra else children).replace("\n", "\n  ")
        return f"{name}(\n  {body}\n)"
