"""`precision="int8"` keeps what trained models say, and so do files that were quantised elsewhere."""

import difflib
import functools
import itertools

import numpy as np
import pytest

import tensorkiln as kiln
from benchmarks.workloads import TOLERANCE, WORKLOADS, material
from benchmarks.workloads.text import MINILM, minilm_feeds
from tensorkiln import targets
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.race import worst_error

pytestmark = pytest.mark.large

BLANK, SPACE = 0, 4


@pytest.fixture(params=[None, "avx2"])
def in_both_precisions(request):
    """Without VNNI the weights are a little coarser."""
    if request.param and not targets.can_run(targets.named(request.param)):
        pytest.skip("needs x86-64")
    compile = functools.partial(kiln.compile, target=request.param, cache=False)
    return lambda name: [compile(WORKLOADS[name].path(), precision=precision) for precision in (None, "int8")]


def words(model, audio):
    (logits,) = model.run({"input_values": ((audio - audio.mean()) / audio.std())[None]}).values()
    letters = [letter for letter, _ in itertools.groupby(logits[0].argmax(-1)) if letter != BLANK]
    return [tuple(word) for is_space, word in itertools.groupby(letters, lambda x: x == SPACE) if not is_space]


def test_wav2vec2_changes_at_most_one_word(in_both_precisions):
    clips = material.clips()
    if not clips:
        pytest.skip("needs Debian's pocketsphinx-testdata")
    exact, quantized = ([word for clip in clips for word in words(x, clip)] for x in in_both_precisions("wav2vec2"))
    edits = difflib.SequenceMatcher(None, exact, quantized, autojunk=False).get_opcodes()
    assert len(exact) > 60
    assert sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 1


def embedding(model, text):
    ids = np.array([material.tokenize(MINILM, text)])
    states = model(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    mean = states[0].mean(0)
    return mean / np.linalg.norm(mean)


def test_minilm_keeps_its_embeddings(in_both_precisions):
    exact, quantized = in_both_precisions("minilm-16")
    sentences = material.SENTENCES
    texts = [*sentences, " ".join(sentences), *(sentence.split()[1] for sentence in sentences)]
    cosines = [embedding(exact, text) @ embedding(quantized, text) for text in texts]
    assert np.mean(cosines) >= 0.99
    assert min(cosines) >= 0.98


@pytest.mark.parametrize(("name", "original"), [("minilm-int8", "minilm-128"), ("resnet50-qdq", "resnet50")])
def test_a_quantised_file_is_as_near_its_original_as_in_onnxruntime(name, original):
    """One rounding that tips the other way changes all later ones, so engines agree only to within the file's noise."""
    model = kiln.compile(WORKLOADS[name].path(), cache=False)
    peer, exact = (peers.onnxruntime(WORKLOADS[each].path(), threads=1) for each in (name, original))
    for feeds in WORKLOADS[name].samples():
        truth = exact(feeds)
        assert worst_error(model.run(feeds), truth) <= 1.1 * worst_error(peer(feeds), truth)


def test_with_few_roundings_minilm_in_int8_agrees_with_onnxruntime():
    path = WORKLOADS["minilm-int8"].path()
    model, peer = kiln.compile(path, cache=False), peers.onnxruntime(path, threads=1)
    assert min(worst_error(model.run(feeds), peer(feeds)) for feeds in map(minilm_feeds, ([1], [2], [3]))) <= TOLERANCE
