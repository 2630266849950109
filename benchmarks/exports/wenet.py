"""Write a U2++ Conformer with seeded weights as WeNet exports one: `python -m benchmarks.exports.wenet FOLDER`.

It has the size, the arithmetic and the files of the real model, and recognises nothing.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from benchmarks.exports.conformer import BothDecoders, Encoder, Sizes
from benchmarks.workloads.material import speech
from examples.speech.audio import FilterBanks

CHUNK = 16
WINDOW = 67
ENCODER_OUTPUTS = ["output", "r_att_cache", "r_cnn_cache"]

#: Mandarin has about four characters a second, and the encoder makes 25 frames of one.
_SHARE_OF_BLANKS = 0.84
_LOGIT_DEVIATION = 12
_FIRST_IDEOGRAPH = 0x4E00


def typical_features() -> np.ndarray:
    return FilterBanks().accept(speech())


def seeded_encoder(sizes: Sizes, features: np.ndarray) -> Encoder:
    torch.manual_seed(0)
    return Encoder(sizes, torch.from_numpy(features)).eval().requires_grad_(False)


def empty_caches(sizes: Sizes, frames: int) -> dict[str, Tensor]:
    return {
        "att_cache": torch.zeros(sizes.blocks, sizes.heads, frames, 2 * sizes.width // sizes.heads),
        "cnn_cache": torch.zeros(sizes.blocks, 1, sizes.width, sizes.kernel - 1),
    }


def streamed(encoder: Encoder, sizes: Sizes, frames: Tensor, cached: int) -> Tensor:
    """The output for each whole window, with so many frames in the cache at most, or all if that is negative."""
    caches, outputs = empty_caches(sizes, 0).values(), []
    for number, window in enumerate(frames.unfold(1, WINDOW, 4 * CHUNK).unbind(1)):
        limit = torch.tensor(cached) if cached >= 0 else None
        output, *caches = encoder(
            window.transpose(1, 2), torch.tensor(max(cached, 0) + CHUNK * number), limit, *caches, None
        )
        outputs.append(output)
    return torch.cat(outputs, dim=1)


def speechlike_head(sizes: Sizes, encoded: Tensor) -> nn.Module:
    """Mostly blanks, and sharp peaks between them, so that the search has as much to do as on real speech."""
    head = nn.Linear(sizes.width, sizes.vocabulary)
    head.weight *= _LOGIT_DEVIATION / head(encoded).std(0).mean()
    head.weight[0] = 0
    head.bias -= head(encoded).mean(0)
    head.bias[0] = head(encoded).amax(1).quantile(_SHARE_OF_BLANKS)
    head.bias[[1, sizes.boundary]] -= 10 * _LOGIT_DEVIATION
    return nn.Sequential(head, nn.LogSoftmax(-1))


def metadata(sizes: Sizes, left_chunks: int) -> dict[str, str]:
    facts = {
        "output_size": sizes.width,
        "num_blocks": sizes.blocks,
        "head": sizes.heads,
        "cnn_module_kernel": sizes.kernel,
        "subsampling_rate": 4,
        "right_context": 6,
        "sos_symbol": sizes.boundary,
        "eos_symbol": sizes.boundary,
        "is_bidirectional_decoder": 1,
        "chunk_size": CHUNK,
        "left_chunks": left_chunks,
        "vocab_size": sizes.vocabulary,
        "feature_size": sizes.features,
        "decoding_window": WINDOW,
        "reverse_weight": 0.3,
    }
    return {key: str(value) for key, value in facts.items()}


@torch.no_grad()
def write(folder: Path, sizes: Sizes, features: np.ndarray, left_chunks: int = 4) -> None:
    """`features` are filter banks of typical sound. With `left_chunks` at -1 the cache grows without end."""

    def export(name: str, module: nn.Module, inputs: dict[str, Tensor | None], outputs: list[str], axes: dict) -> None:
        file, names = folder / f"{name}.onnx", [name for name, value in inputs.items() if value is not None]
        axes = {name: sizes for name, sizes in axes.items() if name in names + outputs}
        with warnings.catch_warnings(action="ignore"):
            options = {"input_names": names, "output_names": outputs, "dynamic_axes": axes, "opset_version": 13}
            torch.onnx.export(module.eval(), tuple(inputs.values()), file, dynamo=False, **options)
        model = onnx.load(file)
        onnx.helper.set_model_props(model, metadata(sizes, left_chunks))
        onnx.save(model, file)

    folder.mkdir(parents=True, exist_ok=True)
    encoder, frames, cached = seeded_encoder(sizes, features), torch.from_numpy(features)[None], CHUNK * left_chunks
    inputs = {
        "chunk": frames[:, :WINDOW],
        "offset": torch.tensor(max(cached, CHUNK)),
        "required_cache_size": torch.tensor(cached) if cached > 0 else None,
        **empty_caches(sizes, max(cached, CHUNK)),
        "att_mask": torch.ones(1, 1, cached + CHUNK, dtype=torch.bool) if cached > 0 else None,
    }
    axes = {"chunk": {1: "T"}, "output": {1: "T"}, "att_mask": {2: "T_ADD_T_CACHE"}}
    axes |= {"att_cache": {2: "T_CACHE"}, "r_att_cache": {2: "T_CACHE"}}
    export("encoder", encoder, inputs, ENCODER_OUTPUTS, axes)

    encoded = streamed(encoder, sizes, frames, cached)
    axes = {"hidden": {1: "T"}, "probs": {1: "T"}}
    export("ctc", speechlike_head(sizes, encoded[0]), {"hidden": encoded[:, :CHUNK]}, ["probs"], axes)

    hypotheses = torch.randint(sizes.vocabulary, (3, 7))
    inputs = {"hyps": hypotheses, "hyps_lens": torch.tensor([7, 4, 1]), "encoder_out": encoded[:, :CHUNK]}
    axes = {name: {0: "NBEST", 1: "L"} for name in ("hyps", "score", "r_score")}
    axes |= {"hyps_lens": {0: "NBEST"}, "encoder_out": {1: "T"}}
    export("decoder", BothDecoders(sizes), inputs, ["score", "r_score"], axes)

    units = ["<blank>", "<unk>", *(chr(_FIRST_IDEOGRAPH + n) for n in range(sizes.vocabulary - 3)), "<sos/eos>"]
    (folder / "units.txt").write_text("".join(f"{unit} {number}\n" for number, unit in enumerate(units)), "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]), Sizes(), typical_features())
