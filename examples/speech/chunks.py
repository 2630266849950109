"""WeNet's streaming encoder: one chunk of features at a time, with attention and convolution caches."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields

import numpy as np

from examples.speech import SpeechError
from examples.speech.audio import MEL_BINS

Arrays = Mapping[str, np.ndarray]
Network = Callable[[Arrays], Arrays]

STATE = {"att_cache": "r_att_cache", "cnn_cache": "r_cnn_cache"}


@dataclass(frozen=True)
class EncoderConfig:
    """What the metadata of `encoder.onnx` says, under WeNet's names."""

    output_size: int
    num_blocks: int
    head: int
    cnn_module_kernel: int
    subsampling_rate: int
    right_context: int
    sos_symbol: int
    eos_symbol: int
    is_bidirectional_decoder: int
    chunk_size: int
    left_chunks: int

    @staticmethod
    def of(metadata: Mapping[str, str]) -> "EncoderConfig":
        values = {}
        for name in (field.name for field in fields(EncoderConfig)):
            try:
                values[name] = int({"True": 1, "False": 0}.get(metadata[name], metadata[name]))
            except (KeyError, ValueError):
                raise SpeechError(
                    f"the metadata of encoder.onnx has no whole number for '{name}'. "
                    "Export the model with WeNet's export_onnx_cpu.py."
                ) from None
        return EncoderConfig(**values)


class ChunkEncoder:
    """The encoder's state during one utterance. It is fed only the `inputs` that its file declares."""

    def __init__(self, network: Network, inputs: Collection[str], config: EncoderConfig) -> None:
        self._network, self._inputs, self._config = network, inputs, config
        self._stride = config.chunk_size * config.subsampling_rate
        self._window = self._stride - config.subsampling_rate + config.right_context + 1
        # A cache of limited size starts full of zeros, which the mask hides, and positions start behind them.
        self._limit = self._offset = config.chunk_size * max(config.left_chunks, 0)
        self._waiting = np.zeros((0, MEL_BINS), np.float32)
        blocks, width = config.num_blocks, config.output_size
        self._caches = {
            "att_cache": np.zeros((blocks, config.head, self._limit, 2 * width // config.head), np.float32),
            "cnn_cache": np.zeros((blocks, 1, width, config.cnn_module_kernel - 1), np.float32),
        }

    def accept(self, frames: np.ndarray) -> list[np.ndarray]:
        """The output for each window that these frames complete. A model with no chunks waits for the end."""
        self._waiting = np.concatenate([self._waiting, frames])
        outputs = []
        while self._stride > 0 and len(self._waiting) >= self._window:
            outputs.append(self._encode(self._waiting[: self._window]))
            self._waiting = self._waiting[self._stride :]
        return outputs

    def finish(self) -> list[np.ndarray]:
        """The output for the last, shorter window, if that is long enough to make a frame."""
        return [self._encode(self._waiting)] if len(self._waiting) > self._config.right_context else []

    def _encode(self, window: np.ndarray) -> np.ndarray:
        feeds = {
            "chunk": window[None],
            "offset": np.array(self._offset, np.int64),
            "required_cache_size": np.array(self._config.chunk_size * self._config.left_chunks, np.int64),
            "att_mask": np.arange(self._limit + self._config.chunk_size)[None, None] >= 2 * self._limit - self._offset,
            **self._caches,
        }
        results = self._network({name: feeds[name] for name in self._inputs})
        self._caches = {source: results[result] for source, result in STATE.items()}
        self._offset += results["output"].shape[1]
        return results["output"]
