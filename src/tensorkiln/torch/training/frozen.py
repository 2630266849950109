"""Weight freezing: on a CPU, large parameters that are not trained are constants of a step, and so are packed once.

A write through `.data` or NumPy leaves no trace on a tensor, so each step hashes them to see that they are unchanged.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from tensorkiln.torch.eager import memory
from tensorkiln.torch.options import BackendOptions

#: Packing a smaller weight at each step costs next to nothing.
_MIN_ELEMENTS = 1 << 14


class FrozenWeights:
    """An index is that of an input of a capture, and `given` has the values of those inputs."""

    def __init__(self, candidates: Iterable[int], given: Sequence[Any], options: BackendOptions) -> None:
        """It takes those of the candidates that are worth it."""
        self._threads = options.config.threads
        candidates = candidates if options.freeze and options.config.device == "cpu" else ()
        self._digests = self._digests_of([index for index in candidates if _is_frozen_weight(given[index])], given)

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(self._digests)

    def are_unchanged(self, given: Sequence[Any]) -> bool:
        return not self._digests or self._digests_of(self._digests, given) == self._digests

    def drop_changed(self, given: Sequence[Any]) -> None:
        """A weight that has changed once may do so at every step, as a teacher's does. It becomes an input."""
        self._digests = dict(self._digests.items() & self._digests_of(self._digests, given).items())

    def _digests_of(self, indices: Collection[int], given: Sequence[Any]) -> dict[int, int]:
        arrays = [np.asarray(memory.load(given[x], memory.order_of(given[x]))).view(np.uint8) for x in indices]
        with ThreadPoolExecutor(self._threads) as pool:
            return dict(zip(indices, pool.map(xxh3_64_intdigest, arrays), strict=True))  # type: ignore[arg-type]


def _is_frozen_weight(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and not x.requires_grad and x.dim() > 1 and x.numel() >= _MIN_ELEMENTS
