"""The state of random number generation: a seed, and how many draws it has served."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends import resolve_device
from nbgrad.core.critical import permanent_lock
from nbgrad.core.devices import device as Device
from nbgrad.core.dtypes import uint8
from nbgrad.graph.base import check_tensor
from nbgrad.graph.capture import interrupt
from nbgrad.ops.host import from_numpy, host_values

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_STATE = np.dtype("<u8")  # a state is two of these: the seed and the number of draws
_FIRST_SEED = 67280421310721  # what a new Generator starts from in PyTorch


class Generator:
    """A source of random numbers. A seed gives the same numbers whatever the thread count."""

    _lock = permanent_lock()  # so that two threads never share a draw

    def __init__(self, device: Any = "cpu") -> None:
        self.device = resolve_device(device)
        self.manual_seed(_FIRST_SEED)

    def _start(self, seed: int, draws: int) -> Generator:
        interrupt("it makes or seeds a random number generator")
        with self._lock:
            self._seed, self._draws = seed, draws
        return self

    def _draw(self) -> tuple[int, int]:
        """The seed as a signed word, and a stream that it has not used."""
        with self._lock:
            self._draws += 1
            return self._seed - (self._seed >> 63 << 64), (self._draws - 1) % 2**63

    def manual_seed(self, seed: int) -> Generator:
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"a seed must fit in 64 bits, but got {seed}")
        return self._start(seed % 2**64, 0)

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        interrupt("it reads the state of a random number generator")
        return self._seed

    def get_state(self) -> Tensor:
        return from_numpy(
            np.array([self.initial_seed(), self._draws % 2**64], _STATE).view(np.uint8)
        )

    def set_state(self, new_state: Tensor) -> Generator:
        check_tensor(new_state, "set_state", "new_state")
        if new_state.dtype is not uint8 or new_state.shape != (2 * _STATE.itemsize,):
            raise RuntimeError(
                f"Expected the 16 bytes that get_state() gives, but got {new_state.dtype} of shape "
                f"{list(new_state.shape)}"
            )
        return self._start(*np.frombuffer(host_values(new_state).tobytes(), _STATE).tolist())

    def __getstate__(self) -> dict[str, Any]:
        return {"device": str(self.device), "state": self.get_state()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.device = resolve_device(saved["device"])
        self.set_state(saved["state"])


class _GpuGenerators(dict[int, Generator]):
    """Each GPU's default generator, by index, made when first needed."""

    seed = 0

    def __missing__(self, index: int) -> Generator:
        generator = object.__new__(Generator)  # which does not count as seeding, in a trace
        generator._seed, generator._draws = self.seed, 0
        generator.device = Device("cuda", index)  # not resolved, as seeding needs no GPU
        return self.setdefault(index, generator)

    def manual_seed(self, seed: int) -> None:
        self.seed = Generator().manual_seed(seed).initial_seed()
        self.clear()


default_generator, gpu_generators = Generator(), _GpuGenerators()
initial_seed = default_generator.initial_seed
get_rng_state = default_generator.get_state
set_rng_state = default_generator.set_state


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and that of every GPU."""
    gpu_generators.manual_seed(seed)
    return default_generator.manual_seed(seed)


def seed() -> int:
    """`manual_seed` with a seed from the operating system, which is returned."""
    return manual_seed(default_generator.seed()).initial_seed()


seed()


def bookmark() -> Callable[[], None]:
    """A function that puts every default generator back where it is now."""
    states = [(each, each.get_state()) for each in (default_generator, *gpu_generators.values())]
    made = dict(gpu_generators)

    def rewind() -> None:
        gpu_generators.clear()
        gpu_generators.update(made)
        for generator, state in states:
            generator.set_state(state)

    return rewind


def _chosen(generator: Generator | None, where: Device) -> Generator:
    if generator is None:
        return gpu_generators[where.index or 0] if where.type == "cuda" else default_generator
    if not isinstance(generator, Generator):
        raise TypeError(f"generator must be a Generator, not {type(generator).__name__}")
    return generator


def next_stream(generator: Generator | None, where: Device) -> tuple[int, int]:
    return _chosen(generator, where)._draw()


def return_stream(stream: tuple[int, int], generator: Generator | None, where: Device) -> None:
    """Undo `next_stream`, unless another thread has drawn since."""
    chosen = _chosen(generator, where)
    with chosen._lock:
        chosen._draws -= (chosen._draws - 1) % 2**63 == stream[1]
