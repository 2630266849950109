"""Quantised language models on an OpenCL device, whose kernels the host chooses by the sizes of each call."""

import numpy as np
import pytest

from tensorkiln.language.loading import load
from tests.frontends.decoder import tiny
from tests.frontends.decoder.running import interpreted, stepped

pytestmark = pytest.mark.large

TOKENS = tiny.tokens_of()


@pytest.mark.parametrize(("name", "precision"), [("qwen2", "int4"), ("phi3", "int8")])
def test_a_prompt_decoding_and_a_batch(name, precision, tmp_path):
    folder = tiny.write_folder(tmp_path / name, tiny.CASES[name])
    (decoder, _), expected = load(folder, precision, "opencl"), interpreted(folder, TOKENS, precision)
    logits = stepped(decoder, TOKENS, 30)
    # The rest is the rounding of activations to int8.
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    decoder.copy(0, 1, 35)
    together = decoder.forward([[TOKENS[39]], [TOKENS[35]]], [0, 1], [39, 35])
    np.testing.assert_array_equal(together[:, 0], logits[[39, 35]])
