"""The step of a program that other processes take part in."""

from collections.abc import Callable
from typing import Any

from nbgrad.core.devices import HOST
from nbgrad.core.spec import Spec
from nbgrad.fusion.program import native_backend


class Exchange:
    """Calls a function of two arrays, given their addresses.

    A traced call may work a value out several times, but the other processes expect one exchange.
    So it repeats what it first received, until it is told to `forget`.
    """

    def __init__(self, function: Callable[[Any, Any], None], sent: Spec, received: Spec) -> None:
        self._function, self._specs = function, (sent, received)
        self._storage_at = native_backend(HOST).storage_at
        self._remembers = True
        self._answer: Any = None

    def __call__(self, *addresses: int) -> None:
        sent, received = (
            self._storage_at(address, spec.numel, spec.dtype, HOST)
            for spec, address in zip(self._specs, addresses)
        )
        if self._answer is not None:
            received[:] = self._answer
            return
        self._function(sent, received)
        if self._remembers:
            self._answer = received.copy()

    def forget(self) -> None:
        self._remembers, self._answer = False, None
