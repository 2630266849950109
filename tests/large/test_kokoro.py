"""Kokoro's published int8 file speaks as it does on ONNX Runtime.

Two runs of it part as soon as one rounding falls the other way, so whole waveforms cannot be compared.
"""

import json
import shutil
import tarfile

import jiwer
import numpy as np
import onnx
import pytest
import soxr
import transformers

from benchmarks.workloads.sources import cached, call, from_hub
from tensorkiln.diagnostics.benchmark import relative_error
from tests.frontends.onnx.spelling import build, peer

pytestmark = pytest.mark.large

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
WORDS = "the captain says that the weather will be fine"
PHONEMES = "ðə kˈæptᵊn sˈɛz ðæt ðə wˈɛðəɹ wɪl bi fˈIn."  # noqa: RUF001
RATE = 24_000


@pytest.fixture(scope="module")
def model():
    return onnx.load(from_hub(REPOSITORY, "onnx/model_quantized.onnx"))


def feeds_for(style):
    vocabulary = json.loads(from_hub(REPOSITORY, "tokenizer.json").read_bytes())["model"]["vocab"]
    tokens = np.array([[0, *map(vocabulary.get, PHONEMES), 0]])
    return {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)}


def voice():
    """From the package of Kokoro's makers. A voice has a style for each length of text."""

    def extract(file):
        call(npm, "pack", "kokoro-js@1.2.1", "--pack-destination", file.parent)
        with tarfile.open(next(file.parent.glob("*.tgz"))) as archive:
            file.write_bytes(archive.extractfile("package/voices/af_heart.bin").read())

    npm = shutil.which("npm") or pytest.skip("the voices come through npm")
    return np.fromfile(cached("kokoro-af_heart.bin", extract), np.float32).reshape(-1, 1, 256)[len(PHONEMES)]


def test_its_text_encoder_agrees_through_its_quantised_lstm(model):
    encoder = onnx.ModelProto.FromString(model.SerializeToString())
    encoder.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="/encoder/text_encoder/lstm/LSTM_output_0"))
    feeds = feeds_for(np.zeros((1, 256), np.float32))
    assert relative_error(build(encoder)(**feeds), peer(encoder, feeds)[0]) < 0.01


def test_it_speaks(model):
    def octaves(samples):
        power = np.abs(np.fft.rfft(samples, 4 * RATE)) ** 2
        return 10 * np.log10(np.add.reduceat(power, 4 * 125 * 2 ** np.arange(7)))

    feeds = feeds_for(voice())
    (actual,), (expected,) = build(model)(**feeds), peer(model, feeds)[0]
    assert len(actual) == pytest.approx(len(expected), rel=0.04)
    assert actual.std() == pytest.approx(expected.std(), rel=0.1)
    np.testing.assert_allclose(octaves(actual), octaves(expected), atol=2)
    listen = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    heard = listen(soxr.resample(actual, RATE, 16_000), generate_kwargs={"language": "en", "num_beams": 1})["text"]
    assert jiwer.wer(WORDS, heard.lower().strip(" .")) == 0
