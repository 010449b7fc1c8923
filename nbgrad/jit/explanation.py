"""`explain`: what `compile` makes of a call."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbgrad.backends.cuda.discovery import gpu_at
from nbgrad.fusion.kernels import Kernel
from nbgrad.fusion.nodes import Kind, Node, footprint
from nbgrad.fusion.program import Program
from nbgrad.graph.capture import interrupt
from nbgrad.jit.tracer import Tracer, spared
from nbgrad.kernels.loop import TENSOR
from nbgrad.kernels.text import source_of

_KINDS = {Kind.PRODUCT: "product", Kind.CHECK: "check", Kind.CALL: "call", Kind.JOB: "loop"}
_KINDS[Kind.EXCHANGE] = "call"


@dataclass(frozen=True)
class KernelReport:
    kind: str  # map, reduce, scan, scatter, product, check, call, or a user's loop
    device: str
    shape: tuple[int, ...]
    operators: tuple[str, ...]  # that were fused into it
    bytes_moved: int
    seconds: float
    source: str
    after: tuple[int, ...]  # the kernels whose results it reads

    @property
    def summary(self) -> str:
        counts = Counter(self.operators).items()
        return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts)

    @property
    def title(self) -> str:
        return f"{self.kind} {list(self.shape)}"


@dataclass(frozen=True)
class Explanation:
    """With a ``reason`` for running eagerly, ``kernels`` are those from before that point."""

    kernels: tuple[KernelReport, ...]
    reason: str | None
    scratch_bytes: int
    result: Any

    def __repr__(self) -> str:
        kernels = self.kernels
        lines = [
            f"{sum(len(each.operators) for each in kernels)} operators in {len(kernels)} kernels, "
            f"{sum(each.seconds for each in kernels) * 1e6:.1f} µs, "
            f"{self.scratch_bytes} bytes of scratch memory",
            *([f"Runs eagerly, because {self.reason}"] if self.reason else []),
            f"{'':>4}  {'kernel':26} {'bytes':>11} {'µs':>9}  operators",
        ]
        for number, each in enumerate(kernels):
            figures = f"{each.bytes_moved:11} {each.seconds * 1e6:9.1f}"
            lines.append(f"{number:4}  {each.title:26} {figures}  {each.summary}")
        return "\n".join(lines)

    def _graph(self, node: str, edge: str) -> list[str]:
        numbered = list(enumerate(self.kernels))
        nodes = [node.format(i, each.title, each.summary) for i, each in numbered]
        return nodes + [edge.format(j, i) for i, each in numbered for j in each.after]

    def to_graphviz(self) -> str:
        lines = self._graph('  k{} [shape=box, label="{}\\n{}"]', "  k{} -> k{}")
        return "\n".join(["digraph {", *lines, "}"])

    def to_mermaid(self) -> str:
        return "\n".join(["flowchart TD", *self._graph('  k{}["{}<br>{}"]', "  k{} --> k{}")])


def _timings(program: Program) -> list[float]:
    """The best of a few runs, on copies of what they write."""
    stamps: list[float] = []
    gpus = {gpu_at(k.made[0].device) for k in program.kernels if k.made[0].device.type == "cuda"}

    def stamp() -> None:
        for gpu in gpus:
            gpu.synchronize()
        stamps.append(time.perf_counter())

    launch, runs = program.launch(lambda *arguments: False, stamp), []
    for _ in range(5):
        stamps.clear()
        launch(*spared(program))
        gaps = [later - earlier for earlier, later in itertools.pairwise(stamps)]
        runs.append(gaps + [0.0] * (len(program.kernels) + 1 - len(gaps)))  # if a check failed
    overhead, *gaps = map(min, zip(*runs))
    return [max(gap - overhead, 0) for gap in gaps]


def _report(kernel: Kernel, seconds: float, makers: dict[Node, int]) -> KernelReport:
    loop, node = kernel.loop, kernel.made[0]
    usual = "scan" if loop.scans else "reduce" if loop.body.folds else "map"
    kind = _KINDS.get(node.kind) or ("scatter" if loop.body.scatters else usual)
    touched = [each for each, at in zip(loop.operands, kernel.places) if at and each.kind == TENSOR]
    whole = {
        each: each.reach + 1 if kind in ("call", "loop") else node.size
        for each in touched
        if each.reach
    }
    nbytes = sum(whole.get(e, footprint(loop.shape, e)) * e.dtype.itemsize for e in touched)
    needs = [*kernel.places, *(each.base for each in kernel.made)]
    after = tuple(sorted({makers[each] for each in needs if each in makers}))
    return KernelReport(
        kind,
        str(node.device),
        node.data.batch if kind == "loop" else loop.shape,
        tuple(kernel.names),
        nbytes,
        seconds,
        node.data.routine.text if kind == "loop" else source_of(loop),
        after,
    )


def explain(model: Any) -> Callable[..., Explanation]:
    """A function that calls ``model`` once, as `compile` would, and reports on its kernels."""

    def report(*args: Any, **kwargs: Any) -> Explanation:
        interrupt("it calls explain()")
        tracer = Tracer(fullgraph=False, locates=True)
        result = tracer.run(model, args, kwargs)
        program, reports = tracer.program, []
        if program is None:
            return Explanation((), tracer.reason, 0, result)
        makers: dict[Node, int] = {}
        for number, (kernel, seconds) in enumerate(zip(program.kernels, _timings(program))):
            reports.append(_report(kernel, seconds, makers))
            makers.update(dict.fromkeys(kernel.made, number))
        return Explanation(tuple(reports), tracer.reason, program.scratch_bytes, result)

    return report
