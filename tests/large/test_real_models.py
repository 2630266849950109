"""Real models, compiled as published, agree with ONNX Runtime on real inputs."""

import functools

import numpy as np
import pytest

import tensorkiln as kiln
from benchmarks.workloads import TOLERANCE, WORKLOADS
from benchmarks.workloads.text import minilm_feeds
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import relative_error

pytestmark = pytest.mark.large

STATEFUL = [name for name, workload in WORKLOADS.items() if workload.state]


@functools.lru_cache(maxsize=1)
def open_both(path):
    return kiln.compile(path, cache=False), peers.onnxruntime(path, threads=1)


def engines(name):
    """Our model and ONNX Runtime's. Neighbouring tests of one model share one compilation."""
    return open_both(WORKLOADS[name].path())


def assert_agree(actual, expected, feeds):
    sizes = {name: array.shape for name, array in list(feeds.items())[:4]}
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), f"'{name}' at {sizes}"
        assert relative_error(actual[name], value) <= TOLERANCE, f"'{name}' at {sizes}"


def check(name, samples):
    model, reference = engines(name)
    for feeds in samples:
        actual, expected = model.run(feeds), reference(feeds)
        assert list(actual) == list(expected)
        assert_agree(actual, expected, feeds)


@pytest.mark.parametrize("first", range(1, 513, 128))
def test_minilm_at_every_length(first):
    check("minilm-16", (minilm_feeds([length]) for length in range(first, first + 128)))


def test_minilm_at_every_batch_size_with_padding():
    lengths = np.random.default_rng(0).integers
    check("minilm-16", (minilm_feeds(lengths(1, 70, batch)) for batch in range(1, 33)))


def test_minilm_at_the_largest_batch_and_length():
    check("minilm-16", [minilm_feeds([512 - 16 * row for row in range(32)])])


def test_padding_does_not_change_a_sentence():
    model, _ = engines("minilm-16")
    alone, padded = (model.run(minilm_feeds(lengths))["last_hidden_state"] for lengths in ([9], [9, 100]))
    assert relative_error(padded[0, :9], alone[0]) <= TOLERANCE


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if not workload.is_quantized])
def test_agrees_at_several_sizes(name):
    samples = WORKLOADS[name].samples()
    # Coming back to the first size shows whatever a larger call left behind.
    check(name, [*samples, samples[0]])


def test_the_direction_classifier_agrees_on_the_unlikely_class():
    """It is so sure of itself that its probabilities would agree after almost any mistake."""
    model, reference = engines("ocr-classifier")
    for feeds in WORKLOADS["ocr-classifier"].samples():
        (actual,), (expected,) = model.run(feeds).values(), reference(feeds).values()
        assert relative_error(np.log(actual), np.log(expected)) <= TOLERANCE


@pytest.mark.parametrize("name", ["resnet50", "vit"])
def test_sees_the_cat(name):
    imagenet_cats = range(281, 286)
    model, _ = engines(name)
    assert model.run(WORKLOADS[name].feeds())["logits"].argmax() in imagenet_cats


@pytest.mark.parametrize("name", STATEFUL)
def test_carries_its_own_state_from_step_to_step(name):
    workload = WORKLOADS[name]
    model, reference = engines(name)
    carried = {}
    for feeds in workload.steps():
        actual = model.run(feeds | carried)
        assert_agree(actual, reference(feeds), feeds)
        carried = {source: actual[result] for source, result in workload.state.items()}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stream_keeps_the_state(name):
    state, steps = WORKLOADS[name].state, WORKLOADS[name].steps()
    model, reference = engines(name)
    stream = model.stream(state=state, initial={source: steps[0][source] for source in state})
    for _ in range(2):
        for feeds in steps:
            actual = stream.run({key: array for key, array in feeds.items() if key not in state})
            expected = {key: array for key, array in reference(feeds).items() if key not in state.values()}
            assert_agree(actual, expected, feeds)
        stream.reset()
