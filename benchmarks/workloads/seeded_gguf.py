"""Llama models of any size with seeded weights, as GGUF files that llama.cpp opens too.

Nothing is quantised: a matrix is a run of random blocks whose scales keep activations near 1, so 8 billion weights take
as long as the disk does.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import gguf
import numpy as np

from tensorkiln.ops.quantized.formats import FORMATS


class Shape(NamedTuple):
    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    vocabulary: int = 128_256
    context: int = 8192
    is_tied: bool = False


#: Those of Llama 3.2 1B and Llama 3 8B.
SHAPES = {"1B": Shape(16, 2048, 8192, 32, 8, is_tied=True), "8B": Shape(32, 4096, 14336, 32, 8)}

#: A prime, so that no two rows of a matrix start at the same place in the pool.
_POOL_BLOCKS = 262_147
_SPECIAL_TOKENS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_seeded_gguf(file: Path, shape: Shape, mix: str = "Q4_0", seed: int = 0) -> Path:
    """`mix` is a format, such as "Q4_0" or "F16", or one of llama.cpp's mixes "Q4_K_M" and "Q5_K_M"."""
    writer = gguf.GGUFWriter(file, "llama")
    _add_hyperparameters(writer, shape)
    _add_vocabulary(writer, shape.vocabulary)
    tensors = [(f"{name}.weight", size, _format(name, size, shape, mix.lower())) for name, size in _tensors(shape)]
    for name, size, format in tensors:
        nbytes, kind = FORMATS[format].row_bytes(int(np.prod(size))), gguf.GGMLQuantizationType[format.upper()]
        writer.add_tensor_info(name, size, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    random = np.random.default_rng(seed)
    with Path(file).open("ab") as out:
        for _, size, format in tensors:
            out.write(bytes(-out.tell() % writer.data_alignment))
            out.writelines(_data(size, format, random))
        out.write(bytes(-out.tell() % writer.data_alignment))
    _pool.cache_clear()
    return file


def _add_hyperparameters(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(500_000)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE: the special tokens, the bytes, and all short words."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    fixed = [*_SPECIAL_TOKENS, *map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    spelt = (letters for length in count(1) for letters in product(f"Ġ{ascii_lowercase}", *[ascii_lowercase] * length))
    words = list(map("".join, islice(spelt, size - len(fixed))))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(fixed + words)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n < len(_SPECIAL_TOKENS) else gguf.TokenType.NORMAL for n in range(size)]
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner, keys = shape.width, shape.inner_width, shape.width // shape.heads * shape.kv_heads
    yield "token_embd", (shape.vocabulary, width)
    for layer in range(shape.layers):
        sizes = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        sizes |= {"attn_output": (width, width), "ffn_norm": (width,), "ffn_gate": (inner, width)}
        sizes |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
        yield from ((f"blk.{layer}.{name}", size) for name, size in sizes.items())
    yield "output_norm", (width,)
    if not shape.is_tied:
        yield "output", (shape.vocabulary, width)


def _format(name: str, size: tuple[int, ...], shape: Shape, mix: str) -> str:
    """As llama.cpp chooses: more bits for the head, and in a mix for half of the layers' values and last products."""
    format = mix.removesuffix("_m")
    if len(size) == 1 or not FORMATS[format].codes:
        return "f32" if len(size) == 1 else format
    if name == ("token_embd" if shape.is_tied else "output") and format != "q8_0":
        format = "q6_k"
    elif mix.endswith("_m") and name.endswith(("attn_v", "ffn_down")):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        if not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2:
            format = "q6_k"
    return "q8_0" if size[1] % FORMATS[format].elements else format


def _data(size: tuple[int, ...], format: str, random: np.random.Generator) -> Iterator[memoryview]:
    if len(size) == 1:
        yield random.uniform(0.5, 1.5, size).astype(np.float32).data
        return
    left = size[0] * size[1] // FORMATS[format].elements
    pool = _pool(format, size[1])
    start = int(random.integers(len(pool)))
    while left:
        run = pool[start : start + left]
        yield run.data
        start, left = 0, left - len(run)


@cache
def _pool(name: str, columns: int) -> np.ndarray:
    """Blocks whose weights have a mean of 0 and a variance of `1 / columns`."""
    format, random = FORMATS[name], np.random.default_rng(columns)
    if not format.codes:
        weights = random.standard_normal((_POOL_BLOCKS, 1), np.float32) / np.sqrt(columns)
        return weights.astype(format.scale.dtype.numpy).view(np.uint8)
    blocks = np.frombuffer(bytearray(random.bytes(_POOL_BLOCKS * format.size)), np.uint8).reshape(-1, format.size)

    def scaled(blocks: np.ndarray, scales: np.ndarray, ratio: float) -> np.ndarray:
        for factor, values in ((format.scale, scales), (format.minimum, scales * ratio)):
            if factor:
                stored = values.astype(factor.dtype.numpy)[:, None].view(np.uint8)
                blocks[:, factor.start : factor.start + stored.shape[1]] = stored
        return blocks

    sample, ones = blocks[:256], np.ones(256)
    plain, shifted = (format.decode(scaled(sample, ones, ratio)).mean() for ratio in (0, 1))
    ratio = plain / (plain - shifted) if format.minimum else 0
    deviation = format.decode(scaled(sample, ones, ratio)).std() * np.sqrt(columns)
    signs = random.choice([1] if name == "mxfp4" else [-1, 1], len(blocks))  # Its scales are bare exponents.
    return scaled(blocks, signs * random.uniform(0.75, 1.25, len(blocks)) / deviation, ratio)
