"""Networks in Flax's own layers, with seeded weights. Their defaults are the sizes of well-known models."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

exact_gelu = partial(nn.gelu, approximate=False)


def seeded(network: nn.Module, *inputs: Any) -> Callable[..., Any]:
    """The network as a jitted function. No scale is one and no bias zero, which a compiler could drop."""
    rng = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        noise, name = rng.standard_normal(like.shape, np.float32), jax.tree_util.keystr(path)
        if name.endswith("['kernel']"):
            is_split = any(f"['{projection}']" in name for projection in ("query", "key", "value"))
            return jnp.asarray(noise / math.sqrt(like.shape[0] if is_split else math.prod(like.shape[:-1])))
        return jnp.asarray(noise / 10 + name.endswith(("['scale']", "['var']")))

    variables = jax.tree_util.tree_map_with_path(draw, jax.eval_shape(network.init, jax.random.key(0), *inputs))
    return jax.jit(partial(network.apply, variables))


class Encoder(nn.Module):
    """BERT, at the sizes of MiniLM-L6."""

    layers: int = 6
    width: int = 384
    heads: int = 12
    vocabulary: int = 30522

    @nn.compact
    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        positions = nn.Embed(512, self.width, name="positions")(jnp.arange(ids.shape[1]))
        x = nn.LayerNorm()(nn.Embed(self.vocabulary, self.width, name="words")(ids) + positions)
        for _ in range(self.layers):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(self.heads)(x, mask=mask[:, None, None] > 0))
            x = nn.LayerNorm()(x + nn.Dense(self.width)(exact_gelu(nn.Dense(4 * self.width)(x))))
        return x


class VisionTransformer(nn.Module):
    """ViT-B/16."""

    layers: int = 12
    width: int = 768
    heads: int = 12
    patch: int = 16

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (self.patch,) * 2, self.patch, "VALID")(images).reshape(images.shape[0], -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(exact_gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(1000)(nn.LayerNorm()(x)[:, 0])


class ResNet(nn.Module):
    """ResNet-50."""

    blocks: Sequence[int] = (3, 4, 6, 3)
    width: int = 64

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def layer(x: jax.Array, filters: int, side: int, stride: int = 1) -> jax.Array:
            y = nn.Conv(filters, (side, side), stride, side // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(y)

        x = nn.max_pool(nn.relu(layer(images, self.width, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, blocks in enumerate(self.blocks):
            for block in range(blocks):
                filters, stride = self.width << stage, 2 if stage and not block else 1
                y = layer(nn.relu(layer(nn.relu(layer(x, filters, 1)), filters, 3, stride)), 4 * filters, 1)
                x = nn.relu(y + (x if block else layer(x, 4 * filters, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


class UNet(nn.Module):
    """A diffusion model's denoiser: group norms, SiLU, skip connections, and resizing both ways."""

    widths: Sequence[int] = (64, 128, 256)
    groups: int = 32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(self.groups)(x)))
            return nn.Conv(width, (1, 1))(x) + nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(self.groups)(y)))

        x, skips = nn.Conv(self.widths[0], (3, 3))(images), []
        for width in self.widths:
            skips.append(block(x, width))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        for width in reversed(self.widths):
            x = block(jnp.concatenate([nn.ConvTranspose(width, (2, 2), (2, 2))(x), skips.pop()], -1), width)
        return nn.Conv(images.shape[-1], (3, 3))(x)


class Recurrent(nn.Module):
    """Two layers of LSTM, each a scan."""

    width: int = 256

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        for _ in range(2):
            frames = nn.RNN(nn.OptimizedLSTMCell(self.width))(frames)
        return frames


class Decoder(nn.Module):
    """Llama, at the sizes of SmolLM2-135M. A call writes its tokens' keys and values into a cache of a fixed length."""

    layers: int = 30
    width: int = 576
    heads: int = 9
    groups: int = 3
    vocabulary: int = 49152

    def empty_cache(self, batch: int, length: int) -> list[dict[str, np.ndarray]]:
        shape = (batch, length, self.groups, self.width // self.heads)
        return [{name: np.zeros(shape, np.float32) for name in ("key", "value")} for _ in range(self.layers)]

    @nn.compact
    def __call__(self, ids: jax.Array, start: jax.Array, cache: Sequence[dict[str, jax.Array]]) -> tuple[Any, Any]:
        depth, dense = self.width // self.heads, partial(nn.DenseGeneral, use_bias=False)
        positions = start + jnp.arange(ids.shape[1])
        angles = positions[:, None, None] * 1e4 ** (-jnp.arange(0, depth, 2) / depth)
        mask = jnp.arange(cache[0]["key"].shape[1]) <= positions[:, None]

        def rotated(x: jax.Array) -> jax.Array:
            (a, b), cosines, sines = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1)

        words = nn.Embed(self.vocabulary, self.width)
        x, updated = words(ids), []
        for old in cache:
            y = nn.RMSNorm()(x)
            query, key, value = (dense((heads, depth))(y) / 8 for heads in (self.heads, self.groups, self.groups))
            new = {"key": rotated(key), "value": value}
            updated.append({name: jax.lax.dynamic_update_slice_in_dim(old[name], new[name], start, 1) for name in new})
            attended = jax.nn.dot_product_attention(rotated(query), *updated[-1].values(), mask=mask[None, None])
            x += dense(self.width, (-2, -1))(attended)
            y = nn.RMSNorm()(x)
            x += dense(self.width)(nn.silu(dense(self.width * 8 // 3)(y)) * dense(self.width * 8 // 3)(y))
        return words.attend(nn.RMSNorm()(x[:, -1])), updated
