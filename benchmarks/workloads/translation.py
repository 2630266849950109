"""An encoder-decoder's `generate`: T5-small translates a sentence by greedy search, with KV caches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.workloads.material import SENTENCES, tokenize, tokens
from benchmarks.workloads.sources import from_pytorch
from benchmarks.workloads.workload import Feeds, Loader, Workload, cache_state, empty_caches, thread_state
from tensorkiln.diagnostics import peers

T5 = "google-t5/t5-small"
STATE = cache_state(layers=6)
HEADS = 8
START_TOKEN = 0
#: The translation is longer than this, so no step follows its end.
STEPS = 20


def encoder_feeds(batch: int = 1) -> Feeds:
    """Every row but the first has its end masked."""
    ids = np.tile(np.array(tokenize(T5, f"translate English to German: {SENTENCES[2]}"), np.int64), (batch, 1))
    mask = np.arange(ids.shape[1]) < ids.shape[1] - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def decoder_steps(batch: int = 1, lengths: Sequence[int] = (1, 1, 1, 4, 1)) -> list[Feeds]:
    """A text fed in pieces of these lengths, from empty caches."""
    source = encoder_feeds(batch)
    encoded = peers.onnxruntime(from_pytorch("t5_encoder"), threads=1)(source)
    ids = np.stack([tokens(T5, sum(lengths), start=row) for row in range(batch)])
    steps = [
        {"input_ids": ids[:, a:b].copy(), "encoder_attention_mask": source["attention_mask"], **encoded}
        for a, b in pairwise(np.cumsum([0, *lengths]))
    ]
    return thread_state(from_pytorch("t5_decoder"), STATE, empty_caches(STATE, batch, HEADS), steps)


def greedy_search(load: Loader) -> Callable[[], Feeds]:
    """The loop gives the tokens, and the last step's logits."""
    source = encoder_feeds()
    encode = load(from_pytorch("t5_encoder"), source)
    start = {
        "input_ids": np.array([[START_TOKEN]], np.int64),
        "encoder_attention_mask": source["attention_mask"],
        **empty_caches(STATE, 1, HEADS),
    }
    decode = load(from_pytorch("t5_decoder"), {**start, **encode(source)})

    def generate() -> Feeds:
        feeds, chosen = {**start, **encode(source)}, []
        for _ in range(STEPS):
            outputs = decode(feeds)
            chosen.append(outputs["logits"].argmax(axis=-1))
            feeds["input_ids"] = chosen[-1]
            # A peer may write the next step's outputs over these, while it reads them.
            feeds.update({past: outputs[present].copy() for past, present in STATE.items()})
        return {"tokens": np.concatenate(chosen, axis=1), "logits": outputs["logits"]}

    return generate


WORKLOADS = (
    Workload(
        "t5-generate",
        f"T5-small, its encoder and {STEPS} greedy steps",
        partial(from_pytorch, "t5_decoder"),
        feeds=lambda: decoder_steps(lengths=(STEPS // 2, 1))[-1],
        samples=lambda: decoder_steps(1, (STEPS, 1)) + decoder_steps(3, (3, 1, 2)),
        state=STATE,
        steps=decoder_steps,
        loop=greedy_search,
    ),
)
