"""The U2++ Conformer in PyTorch, for decoding only, with the arithmetic of WeNet's WenetSpeech recipe."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POSITIONS = 5000


@dataclass(frozen=True)
class Sizes:
    """The defaults make 123 M parameters."""

    width: int = 512
    heads: int = 8
    hidden: int = 2048
    blocks: int = 12
    decoder_blocks: int = 3
    kernel: int = 15
    vocabulary: int = 5538
    features: int = 80

    @property
    def boundary(self) -> int:
        """The token that both starts and ends a sentence."""
        return self.vocabulary - 1


def sinusoids(width: int) -> Tensor:
    angles = torch.arange(POSITIONS)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).reshape(1, POSITIONS, width)


def feed_forward(sizes: Sizes, activation: nn.Module) -> nn.Module:
    width, hidden = sizes.width, sizes.hidden
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), activation, nn.Linear(hidden, width))


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads, self.depth = sizes.heads, sizes.width // sizes.heads
        self.query, self.key, self.value, self.out = (nn.Linear(sizes.width, sizes.width) for _ in range(4))

    def split(self, x: Tensor) -> Tensor:
        return x.view(x.size(0), -1, self.heads, self.depth).transpose(1, 2)

    def attend(self, scores: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        scores = scores / math.sqrt(self.depth)
        if mask is None:
            weights = scores.softmax(-1)
        else:
            hidden = mask.unsqueeze(1).eq(0)[..., : scores.size(-1)]
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
        return self.out((weights @ values).transpose(1, 2).reshape(values.size(0), -1, self.heads * self.depth))

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor | None = None) -> Tensor:
        scores = self.split(self.query(x)) @ self.split(self.key(memory)).transpose(-2, -1)
        return self.attend(scores, self.split(self.value(memory)), mask)


class PositionalAttention(Attention):
    """Transformer-XL's attention without its shift, so a key's position is its absolute one."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.position = nn.Linear(sizes.width, sizes.width, bias=False)
        self.content_bias, self.position_bias = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.heads, self.depth))) for _ in range(2)
        )

    def forward(self, x: Tensor, positions: Tensor, cache: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        queries = self.split(self.query(x)).transpose(1, 2)
        old_keys, old_values = cache.split(self.depth, dim=-1)
        keys = torch.cat([old_keys, self.split(self.key(x))], dim=2)
        values = torch.cat([old_values, self.split(self.value(x))], dim=2)
        places = self.split(self.position(positions))
        by_content = (queries + self.content_bias).transpose(1, 2) @ keys.transpose(-2, -1)
        by_position = (queries + self.position_bias).transpose(1, 2) @ places.transpose(-2, -1)
        return self.attend(by_content + by_position, values, mask), torch.cat([keys, values], dim=-1)


class CausalConvolution(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.memory = sizes.width, sizes.kernel - 1
        self.widen = nn.Conv1d(width, 2 * width, 1)
        self.depthwise = nn.Conv1d(width, width, sizes.kernel, groups=width)
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.cat([cache, x.transpose(1, 2)], dim=2)
        x = self.depthwise(F.glu(self.widen(seen), dim=1))
        x = self.mix(F.silu(self.norm(x.transpose(1, 2))).transpose(1, 2))
        return x.transpose(1, 2), seen[:, :, -self.memory :]


class EncoderBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.first, self.last = (feed_forward(sizes, nn.SiLU()) for _ in range(2))
        self.attention, self.convolution = PositionalAttention(sizes), CausalConvolution(sizes)
        self.attention_norm, self.convolution_norm, self.norm = (nn.LayerNorm(sizes.width) for _ in range(3))

    def forward(
        self, x: Tensor, positions: Tensor, mask: Tensor | None, attention_cache: Tensor, convolution_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = x + 0.5 * self.first(x)
        change, attention_cache = self.attention(self.attention_norm(x), positions, attention_cache, mask)
        x = x + change
        change, convolution_cache = self.convolution(self.convolution_norm(x), convolution_cache)
        x = x + change
        return self.norm(x + 0.5 * self.last(x)), attention_cache, convolution_cache


class Encoder(nn.Module):
    """One chunk of a stream. `features` are typical frames, by whose mean and deviation the input is normalised."""

    def __init__(self, sizes: Sizes, features: Tensor) -> None:
        super().__init__()
        self.width = width = sizes.width
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("precision", 1 / features.std(0))
        self.register_buffer("positions", sinusoids(width))
        self.subsample = nn.Sequential(nn.Conv2d(1, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, 2), nn.ReLU())
        self.embed = nn.Linear(width * (((sizes.features - 1) // 2 - 1) // 2), width)
        self.blocks = nn.ModuleList(EncoderBlock(sizes) for _ in range(sizes.blocks))
        self.norm = nn.LayerNorm(width)

    def forward(
        self,
        chunk: Tensor,
        offset: Tensor,
        required_cache_size: Tensor | None,
        att_cache: Tensor,
        cnn_cache: Tensor,
        att_mask: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = self.subsample(((chunk - self.mean) * self.precision).unsqueeze(1))
        x = self.embed(x.transpose(1, 2).reshape(1, x.size(2), self.embed.in_features)) * math.sqrt(self.width)
        cached = att_cache.size(2)
        positions = self.positions[:, offset - cached : offset + x.size(1)]
        forgotten = 0 if required_cache_size is None else (cached + x.size(1) - required_cache_size).clamp(min=0)
        attention_caches, convolution_caches = [], []
        for number, block in enumerate(self.blocks):
            x, keys_and_values, seen = block(x, positions, att_mask, att_cache[number : number + 1], cnn_cache[number])
            attention_caches.append(keys_and_values[:, :, forgotten:])
            convolution_caches.append(seen.unsqueeze(0))
        return self.norm(x), torch.cat(attention_caches), torch.cat(convolution_caches)


class DecoderBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.own, self.cross, self.last = Attention(sizes), Attention(sizes), feed_forward(sizes, nn.ReLU())
        self.own_norm, self.cross_norm = nn.LayerNorm(sizes.width), nn.LayerNorm(sizes.width)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor) -> Tensor:
        normed = self.own_norm(x)
        x = x + self.own(normed, normed, mask)
        x = x + self.cross(self.cross_norm(x), memory)
        return x + self.last(x)


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.register_buffer("positions", sinusoids(sizes.width))
        self.embed = nn.Embedding(sizes.vocabulary, sizes.width)
        nn.init.normal_(self.embed.weight, std=sizes.width**-0.5)
        self.blocks = nn.ModuleList(DecoderBlock(sizes) for _ in range(sizes.decoder_blocks))
        self.out = nn.Sequential(nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary))

    def forward(self, tokens: Tensor, mask: Tensor, memory: Tensor) -> Tensor:
        x = self.embed(tokens) * math.sqrt(self.embed.embedding_dim) + self.positions[:, : tokens.size(1)]
        for block in self.blocks:
            x = block(x, mask, memory)
        return self.out(x).log_softmax(-1)


class BothDecoders(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.left, self.right, self.boundary = Decoder(sizes), Decoder(sizes), sizes.boundary

    def forward(self, hyps: Tensor, hyps_lens: Tensor, encoder_out: Tensor) -> tuple[Tensor, Tensor]:
        memory = encoder_out.repeat(hyps.size(0), 1, 1)
        places = torch.arange(hyps.size(1))
        is_filled = places < hyps_lens.unsqueeze(1)
        mask = is_filled.unsqueeze(1) & (places <= places.unsqueeze(1))
        mirrored = (hyps_lens.unsqueeze(1) - places) * (is_filled & (places > 0))
        backwards = torch.where(is_filled, hyps.gather(1, mirrored), self.boundary)
        return self.left(hyps, mask, memory), self.right(backwards, mask, memory)
