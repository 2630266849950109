"""Two ways to a model's logits: its graph in the reference interpreter, and its compiled decoder."""

import numpy as np

from tensorkiln.frontends.source import Source
from tensorkiln.graph import Interpreter
from tensorkiln.options import CompileOptions

#: For logits with a deviation of 1. The KV cache is in fp16.
TOLERANCE = 5e-3


def network_of(model, precision=None):
    return Source.of(model).read(CompileOptions(precision=precision)).network


def interpreted(model, tokens, precision=None):
    network, length = network_of(model, precision), len(tokens)
    is_long = length > int(network.metadata.get("short_context", 0))
    feeds = {"tokens": [tokens], "slots": [0], "starts": [0], "is_long": [is_long], "wanted": range(length)}
    feeds = {
        name: np.int64(feeds[name]) if name in feeds else np.zeros((1, shape[1], length, shape[3]), np.float16)
        for name, _, shape in network.inputs
    }
    return Interpreter().run_network(network, feeds)["logits"][0]


def stepped(decoder, tokens, prompt, slot=0):
    """A prompt of that length, and then a token at a time."""
    rows = [decoder.forward([tokens[:prompt]], [slot], [0], all_logits=True)[0]]
    rows += [decoder.forward([[tokens[start]]], [slot], [start])[0] for start in range(prompt, len(tokens))]
    return np.concatenate(rows)


def assert_close(logits, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)
