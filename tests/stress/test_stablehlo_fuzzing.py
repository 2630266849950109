"""Damaged StableHLO gives a clear error or a result, and never a crash, a hang or an error from the inside."""

import random
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax

from tests.frontends.stablehlo.agreeing import normal
from tests.frontends.stablehlo.files import FORMS, in_form
from tests.stress.amounts import amounts, check_each, seeds
from tests.stress.mutations import damaged_bytes
from tests.stress.test_fuzzing import bounded_memory, outcome, pytestmark  # noqa: F401

FEEDS = {"x": normal(4, 6), "i": np.array([1, 5], "int32")}
FUNCTIONS = (
    lambda x, i: jax.nn.softmax(jnp.tanh(x @ normal(6, 3))[:, ::2]),
    lambda x, i: (x[:, i], x.at[:, i].add(1), lax.dynamic_slice_in_dim(x, i[0], 2, 1)),
    lambda x, i: lax.scan(lambda total, row: (total + row, total.max()), x[0], x),
    lambda x, i: lax.cond(i[0] > 0, lambda: jnp.pad(x, 1)[2:, 2:], lambda: x.cumsum(0)),
    lambda x, i: (lax.conv(x[:, None], normal(2, 1, 3), (2,), "SAME"), x.argmax(1), lax.top_k(x, 2)),
    lambda x, i: (jnp.sort(x), lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 2), "VALID"), x.reshape(-1, 2).T),
)
NUMBERS = (b"0", b"1", b"2", b"3", b"7", b"-1", b"?", b"65536", b"2147483647", b"4611686018427387904")


def damaged_text(text, rng):
    """Most damage to bytes only spoils the syntax. This leaves that alone, and changes a number or a name."""
    pattern = rng.choice(
        [rb"(?<![%#\w.])\d+|(?<=x)\d+", rb"(?<=dense<)\d+", rb"%\w+(?=[,) ])", rb"(?<=stablehlo\.)\w+"]
    )
    found = list(re.finditer(pattern, text))
    old = rng.choice(found)
    return text[: old.start()] + (rng.choice(NUMBERS) if old[0].isdigit() else rng.choice(found)[0]) + text[old.end() :]


@amounts(150, 6000)
def test_damaged_stablehlo_runs_or_is_refused(count, record_property):
    inputs = [FEEDS["x"], jax.ShapeDtypeStruct(export.symbolic_shape("n, 6"), "float32")]
    exports = [export.export(jax.jit(each, keep_unused=True))(x, FEEDS["i"]) for each in FUNCTIONS for x in inputs]
    files = [in_form(each, form) for each in exports for form in FORMS]
    texts = [re.sub(rb"(?m)^#loc.*\n| loc\((#\w+|unknown)\)", b"", in_form(each, "text")) for each in exports]
    outcomes = Counter()

    def check(seed):
        rng = random.Random(seed)
        content = damaged_text(rng.choice(texts), rng) if seed % 2 else damaged_bytes(rng.choice(files), rng)
        outcomes[outcome(content, FEEDS)] += 1

    check_each(check, seeds(count))
    for name, times in outcomes.most_common():
        record_property(name, times)
    assert min(outcomes["ran"], outcomes["ModelError"]) > count / 20
