"""What the benchmarks and the tests know of a model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from tensorkiln.diagnostics import peers

Feeds = dict[str, np.ndarray]
Loader = Callable[[Path, Feeds], peers.Runner]
"""An engine: it opens a file, given inputs that the file takes."""

TOLERANCE = 1e-4
"""How far an output may lie from ONNX Runtime's, in relative norm."""


@dataclass(frozen=True)
class Workload:
    """A model with its inputs. Nothing is fetched or built until one of these functions is called."""

    name: str
    description: str
    path: Callable[[], Path]
    """The ONNX file."""
    feeds: Callable[[], Feeds]
    """The inputs that the benchmarks time."""
    samples: Callable[[], list[Feeds]]
    """Real inputs of several sizes."""
    state: Mapping[str, str] = field(default_factory=dict)
    """For a model that carries state between calls: the output from which each such input comes."""
    steps: Callable[[], list[Feeds]] = list
    """For such a model, the inputs of consecutive calls."""
    sweep: Callable[[], list[Feeds]] = list
    """For a model that is quick enough, a thousand inputs, no two of one size."""
    original: Callable[[], Path] | None = None
    """For a quantised file, the float one that it was made from."""
    loop: Callable[[Loader], Callable[[], Feeds]] | None = None
    """For a task of many calls: prepares it on an engine. `path` and `feeds` are then those of its main call."""

    @property
    def is_quantized(self) -> bool:
        return self.original is not None

    def prepare(self, load: Loader, feeds: Feeds) -> Callable[[], Feeds]:
        """What `speed` times on an engine."""
        return self.loop(load) if self.loop else partial(load(self.path(), feeds), feeds)


def thread_state(path: Path, state: Mapping[str, str], initial: Feeds, steps: Iterable[Feeds]) -> list[Feeds]:
    """Complete each step's inputs with the state that ONNX Runtime had reached by then."""
    run = peers.onnxruntime(path, threads=1)
    complete = []
    carried = initial
    for step in steps:
        complete.append(step | carried)
        outputs = run(complete[-1])
        carried = {source: outputs[result] for source, result in state.items()}
    return complete


def cache_state(layers: int) -> dict[str, str]:
    """The state of a decoder with key-value caches."""
    return {f"past.{layer}.{part}": f"present.{layer}.{part}" for layer in range(layers) for part in ("key", "value")}


def empty_caches(state: Mapping[str, str], batch: int, heads: int) -> Feeds:
    return {name: np.zeros((batch, heads, 0, 64), np.float32) for name in state}
