"""Files from `kiln.quantize` keep what trained models say, on data that calibration did not see.

Each test prints its figures, which `pytest -s` shows.
"""

import numpy as np
import pytest

import tensorkiln as kiln
from benchmarks.contenders import by_tensorkiln
from benchmarks.quantizers import subject_of
from benchmarks.workloads import WORKLOADS, fashion, material
from benchmarks.workloads.sources import from_hub
from examples.speech.scoring import count_errors
from examples.speech.wav2vec2 import Wav2Vec2Recognizer
from tensorkiln.diagnostics import peers
from tests.large.test_int8_accuracy import assert_same_embeddings

pytestmark = pytest.mark.large

#: For this target, most layers are worth quantising. The files run on any.
TARGET = "avx512-vnni"


def files(name):
    return WORKLOADS[name].path(), by_tensorkiln(subject_of(WORKLOADS[name]), TARGET)


def test_wav2vec2_changes_at_most_one_word():
    """It is calibrated on a synthetic voice, and tried on a LibriVox reader."""
    if not material.clips():
        pytest.skip("needs Debian's pocketsphinx-testdata")
    vocabulary = from_hub("facebook/wav2vec2-base-960h", "vocab.json")
    recognizers = (Wav2Vec2Recognizer(file, vocabulary, kiln.compile) for file in files("wav2vec2"))
    exact, quantized = (list(map(recognizer.transcribe, material.clips())) for recognizer in recognizers)
    changed, words = count_errors(exact, quantized)
    print(f"wav2vec2: {changed} of {words} words changed")
    assert count_errors(["he was not an ill disposed young man"], [exact[1]])[0] <= 1
    assert changed <= 1


def test_minilm_keeps_its_embeddings():
    assert_same_embeddings(*map(kiln.compile, files("minilm-128")))


def test_resnet_sees_the_cat_in_both_engines():
    (_, file), feeds, imagenet_cats = files("resnet50"), WORKLOADS["resnet50"].feeds(), range(281, 286)
    for run in (kiln.compile(file).run, peers.onnxruntime(file, threads=1)):
        assert run(feeds)["logits"].argmax() in imagenet_cats


@pytest.mark.skipif(not fashion.FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_a_classifier_loses_at_most_three_images_in_a_thousand_in_both_modes():
    path, (images, labels) = fashion.classifier_path(), fashion.labelled_images("t10k")
    batches = np.split(fashion.labelled_images("train")[0][:512], 16)
    result = kiln.quantize(path, ({"images": batch} for batch in batches), target=TARGET)
    models = kiln.compile(path), kiln.compile(path, precision="int8"), kiln.compile(result.model)
    exact, *quantized = (
        int((np.concatenate([model(batch).argmax(1) for batch in np.split(images, 20)]) == labels).sum())
        for model in models
    )
    print(f"Fashion-MNIST, right of 10,000: fp32 {exact}, precision=int8 and calibrated {quantized}. {result.message}")
    assert [layer.precision for layer in result.layers].count("int8") >= 3
    assert exact > 8800
    assert min(quantized) >= exact - 30
