"""Models of text."""

import math
import random
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from benchmarks.workloads.material import tokens
from benchmarks.workloads.sources import from_hub, from_pytorch
from benchmarks.workloads.workload import Feeds, Workload, cache_state, empty_caches, thread_state

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
DISTILGPT2_STATE = cache_state(layers=6)


def minilm_path() -> Path:
    return from_hub(MINILM, "onnx/model.onnx")


def minilm_feeds(lengths: Sequence[int]) -> Feeds:
    """A batch of texts of these lengths, padded to the longest."""
    ids = np.zeros((len(lengths), max(lengths)), np.int64)
    for row, length in enumerate(lengths):
        ids[row, :length] = tokens(MINILM, length, start=row)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def minilm_sweep(length: int, count: int = 1000) -> list[Feeds]:
    """The largest `count` corners of one batch, in a seeded order."""
    batch = math.ceil(count / length)
    whole = minilm_feeds([length] * batch)
    sizes = sorted(product(range(1, batch + 1), range(1, length + 1)), key=math.prod)[-count:]
    random.Random(0).shuffle(sizes)
    return [{name: array[:rows, :columns].copy() for name, array in whole.items()} for rows, columns in sizes]


def minilm(length: int) -> Workload:
    return Workload(
        f"minilm-{length}",
        f"MiniLM-L6 as published, {length} tokens",
        minilm_path,
        feeds=lambda: minilm_feeds([length]),
        samples=lambda: [minilm_feeds(lengths) for lengths in ([length], [length + 1, 7], [3, length - 3, 11])],
        sweep=lambda: minilm_sweep(length),
    )


def distilgpt2_steps(batch: int = 1, lengths: Sequence[int] = (9, 1, 1, 1, 4, 1)) -> list[Feeds]:
    """A text fed in pieces of these lengths, from empty caches. Every row but the first is padded on the left."""
    ids = np.stack([tokens(DISTILGPT2, sum(lengths), start=row) for row in range(batch)])
    mask = (np.arange(sum(lengths)) >= np.arange(batch)[:, None]).astype(np.int64)
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    steps = [
        {
            "input_ids": ids[:, a:b].copy(),
            "attention_mask": mask[:, :b].copy(),
            "position_ids": positions[:, a:b].copy(),
        }
        for a, b in pairwise(np.cumsum([0, *lengths]))
    ]
    caches = empty_caches(DISTILGPT2_STATE, batch, heads=12)
    return thread_state(from_pytorch("distilgpt2"), DISTILGPT2_STATE, caches, steps)


WORKLOADS = (
    minilm(16),
    minilm(128),
    Workload(
        "distilgpt2",
        "DistilGPT-2, one token after 64 cached",
        partial(from_pytorch, "distilgpt2"),
        feeds=lambda: distilgpt2_steps(lengths=(64, 1))[-1],
        samples=lambda: distilgpt2_steps(1, (64, 1)) + distilgpt2_steps(3, (7, 1, 2)),
        state=DISTILGPT2_STATE,
        steps=distilgpt2_steps,
    ),
)
