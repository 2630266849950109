"""llama.cpp through its C interface, with none of llama-cpp-python's own work on each token.

Build it for this CPU: CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --no-binary :all: llama-cpp-python
"""

import weakref
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as api
import numpy as np

#: llama.cpp's own default, and its fastest on a CPU.
CHUNK = 512

_quiet = api.llama_log_callback(lambda *_: None)


class LlamaCpp:
    """Its `forward` is that of `tensorkiln.language.decoder.Decoder`."""

    def __init__(self, file: Path, threads: int, context: int, slots: int = 1, *, flash_attention: bool = True) -> None:
        api.llama_log_set(_quiet, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch, options.n_ubatch = context * slots, slots, CHUNK, CHUNK
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context, self._batch = api.llama_init_from_model(model, options), api.llama_batch_init(CHUNK, 0, 1)
        self._vocabulary = api.llama_model_get_vocab(model)
        self._vocabulary_size = api.llama_vocab_n_tokens(self._vocabulary)
        weakref.finalize(self, _free, model, self._context, self._batch)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (api.llama_token * (len(data) + 1))()
        return tokens[: api.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), True, False)]

    def forward(
        self, tokens: Sequence[Sequence[int]], slots: Sequence[int], starts: Sequence[int], *, all_logits: bool = False
    ) -> np.ndarray:
        work, batch, logits = [], self._batch, []
        for row, slot, start in zip(tokens, slots, starts, strict=True):
            api.llama_memory_seq_rm(api.llama_get_memory(self._context), slot, start, -1)
            work += [(token, slot, start + at, all_logits or at == len(row) - 1) for at, token in enumerate(row)]
        for first in range(0, len(work), CHUNK):
            batch.n_tokens = len(chunk := work[first : first + CHUNK])
            for place, each in enumerate(chunk):
                batch.token[place], batch.seq_id[place][0], batch.pos[place], batch.logits[place] = each
                batch.n_seq_id[place] = 1
            if status := api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode gave {status}")
            if rows := sum(is_wanted for *_, is_wanted in chunk):
                shape = rows, self._vocabulary_size
                logits.append(np.ctypeslib.as_array(api.llama_get_logits(self._context), shape).copy())
        return np.concatenate(logits).reshape(len(tokens), -1, self._vocabulary_size)


def _free(model: object, context: object, batch: object) -> None:
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
