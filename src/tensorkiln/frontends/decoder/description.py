"""One description of a decoder-only transformer, in which architectures differ only by their values.

    x = embedding(tokens)
    for each layer:  x += attention(norm(x));  x += down(activation(gate(norm(x))) * up(norm(x)))
    logits = head(norm(x))

Norms are RMS norms, and attention is causal grouped-query attention with RoPE. Weights go by transformers' names.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.decoder.rope import Rope
from tensorkiln.ops.quantized.blocks import BlockWeight
from tensorkiln.ops.quantized.formats import FORMATS

#: Far above any model's. Something is made for each layer and each pair before the tensors can vouch for their numbers.
MAX_LAYERS, MAX_DEPTH = 1024, 4096

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Layer(NamedTuple):
    rope: Rope
    #: How many keys a query attends to, with its own. None is all.
    window: int | None = None


@dataclass(frozen=True)
class Description:
    architecture: str
    vocabulary: int
    #: The most tokens that the model was made for.
    context: int
    #: The elements of the residual stream, of the feed-forward network's inner layer, and of one head.
    width: int
    inner_width: int
    depth: int
    heads: int
    kv_heads: int
    layers: tuple[Layer, ...]
    epsilon: float
    #: Whether the head is the embedding.
    is_tied: bool
    #: A scalar operation.
    activation: str = "silu"
    #: The projections that have a bias, by the last part of their names.
    biased: frozenset[str] = frozenset()
    #: None is `1 / sqrt(depth)`.
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    #: Logits become `cap * tanh(logits / cap)`.
    logit_cap: float | None = None
    #: Whether each head's queries and keys are normalised before RoPE.
    has_qk_norms: bool = False
    #: Whether the results of attention and of the feed-forward network are normalised before they are added.
    has_post_norms: bool = False
    #: What is added to each norm's stored gain.
    gain_offset: float = 0.0
    #: Whether the stored queries and keys have RoPE's pairs side by side.
    is_interleaved: bool = False


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    #: The file's own.
    name: str
    #: A key of `FORMATS`, unless it is not supported.
    format: str
    shape: tuple[int, ...]
    #: Its bytes, which are mapped.
    data: Array

    @property
    def is_supported(self) -> bool:
        return self.format in FORMATS

    def matrix(self) -> BlockWeight:
        rows, columns = self.shape
        return BlockWeight(ops.constant(self.data.reshape(rows, -1)), FORMATS[self.format], rows, columns)


class Weights:
    """A checkpoint's tensors, each checked against the description as the graph takes it."""

    def __init__(self, what: str, tensors: Mapping[str, Stored], spell: Callable[[str], str] = str) -> None:
        """`spell` turns one of transformers' names into the checkpoint's."""
        self.what = what
        self._tensors, self._spell = tensors, spell
        self._untaken = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return self._spell(name) in self._tensors

    def matrix(self, name: str, rows: int, columns: int) -> BlockWeight:
        return self._take(name, rows, columns).matrix()

    def vector(self, name: str, length: int) -> Array:
        """In fp32."""
        stored = self._take(name, length)
        with np.errstate(all="ignore"):
            return FORMATS[stored.format].decode(stored.data)

    def check_all_taken(self, architecture: str) -> None:
        if self._untaken:
            raise UnsupportedError(
                f"{self.what} has the tensor {min(self._untaken)!r}, for which there is no place in a {architecture} "
                "model of its hyperparameters."
            )

    def _take(self, name: str, *shape: int) -> Stored:
        if (stored := self._tensors.get(name := self._spell(name))) is None:
            raise ModelError(f"{self.what} lacks the tensor {name!r}, which its hyperparameters call for.")
        if not stored.is_supported:
            raise UnsupportedError(
                f"{self.what} has the tensor {stored.name!r} in the format {stored.format.upper()}, which is not "
                f"supported. Those that are: {', '.join(FORMATS).upper()}."
            )
        if stored.shape != shape:
            raise ModelError(
                f"{self.what} has the tensor {stored.name!r} of shape {stored.shape}, but its hyperparameters call for "
                f"{shape}."
            )
        self._untaken.pop(name, None)
        return stored


class Checkpoint(NamedTuple):
    """What each reader gives."""

    description: Description
    weights: Weights


def check_heads(what: str, heads: int, kv_heads: int, depth: int, rotated: int) -> None:
    if heads % kv_heads:
        raise ModelError(f"{what} has {heads} query heads, which its {kv_heads} KV heads do not divide.")
    if rotated % 2 or not 0 < rotated <= depth:
        raise ModelError(f"{what} has RoPE rotate {rotated} elements, which are not whole pairs in a head of {depth}.")
