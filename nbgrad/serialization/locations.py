"""What ``map_location`` means."""

from collections.abc import Callable, Mapping
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.backends import backend_of, resolve_device
from nbgrad.core.devices import device
from nbgrad.graph.base import make

MapLocation = str | device | Mapping[Any, Any] | Callable[[Tensor, str], Tensor | None] | None


def _indexed(where: device) -> device:
    """So that "cpu" and "cpu:0" match, even for a type of device that this process lacks."""
    return device(where.type, where.index or 0)


class Placement:
    """Puts memory that was read on the host where it belongs."""

    def __init__(self, map_location: MapLocation) -> None:
        self.everything: device | None = None
        self.table: dict[device, device] = {}
        self.function: Callable[[Tensor, str], Tensor | None] | None = None
        if isinstance(map_location, (str, device)):
            self.everything = resolve_device(map_location)
        elif isinstance(map_location, Mapping):
            self.table = {_indexed(device(old)): device(new) for old, new in map_location.items()}
        elif callable(map_location):
            self.function = map_location
        elif map_location is not None:
            raise TypeError(
                "load(): map_location must be a device, its name, a dict or a function, not "
                f"{type(map_location).__name__}"
            )

    def moved(self, flat: Tensor, saved: device) -> Tensor:
        """A contiguous tensor with the values of ``flat``, which the caller gives up."""
        if self.function is not None and (chosen := self.function(flat, str(saved))) is not None:
            expected = flat.shape, flat.dtype
            if not isinstance(chosen, Tensor) or (chosen.shape, chosen.dtype) != expected:
                raise TypeError(
                    "load(): a map_location function must return None, or its first argument on "
                    f"some device with the same shape and dtype, but it returned {chosen!r:.80}"
                )
            return chosen if chosen._spec is chosen._spec.form else chosen.detach().clone()
        wanted = self.everything or self.table.get(_indexed(saved), saved)
        try:
            where = resolve_device(wanted)
        except RuntimeError as error:
            raise RuntimeError(
                f"Attempting to deserialize object on device {wanted}, which is not available "
                f"({error}). Use map_location='cpu' to load it on the CPU."
            ) from None
        return make(flat._spec.fresh(device=where), backend_of(where).upload(flat._storage, where))
