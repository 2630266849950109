"""`precision="int8"` keeps what trained models say, and so do files that were quantised elsewhere."""

import difflib
import functools
import itertools

import numpy as np
import pytest

import tensorkiln as kiln
from benchmarks.agreement import standard_for
from benchmarks.workloads import TOLERANCE, WORKLOADS, material
from benchmarks.workloads.text import MINILM, minilm_feeds
from tensorkiln import targets
from tensorkiln.diagnostics import peers
from tensorkiln.diagnostics.benchmark import worst_error

pytestmark = pytest.mark.large

BLANK, SPACE = 0, 4

#: Calibration does not see these. Choose no constant of the quantiser by them.
UNSEEN = (
    "The committee postponed its vote until the auditors had finished.",
    "How do I get red wine out of a wool carpet?",
    "Tectonic plates move about as fast as fingernails grow.",
    "She hadn't spoken to her brother since the funeral, and didn't mean to start now.",
    "for (int i = 0; i < n; i++) total += a[i];",
    "Volcano",
    "thx, see u tmrw :)",
    "Take 200 mg twice daily with food; do not exceed 1,200 mg in 24 hours.",
    "Der Zug nach Hamburg hat zwanzig Minuten Verspätung.",
    "BREAKING: STORM CLOSES ALL BRIDGES",
    "cheap hiking boots waterproof size 11",
    "Every bounded sequence of real numbers has a convergent subsequence.",
    "No.",
    "The tenant shall keep the premises in good repair, fair wear and tear excepted.",
    "Two stars. The battery died after a week and support never wrote back.",
    "git rebase --onto main feature~3",
    "In 1494 Spain and Portugal divided the newly found lands between them.",
    "3.14159",
    "A small brown dog is chasing a ball across the wet grass.",
    "Jazz piano",
    "Error 404: the page that you asked for could not be found",
    "Could we move Thursday's meeting to half past two?",
    "Antidisestablishmentarianism",
    "The moon hung low and yellow over the marsh, and nothing stirred.",
    "Yes!",
    "ok",
    "Why?",
    "brb, dinner",
    "42",
    "Hello.",
    "Copper conducts heat better than steel does.",
    "Where can I park near the stadium on match days?",
    "import numpy as np; print(np.eye(3))",
    "Je voudrais un café, s'il vous plaît.",
    "$19.99 + tax",
    "Owls",
    "The defendant was released on bail pending an appeal.",
    "WIN A FREE CRUISE NOW!!!",
    "https://example.org/docs?page=2",
    "He tied the boat to the jetty and walked up to the house in the dark.",
    "best laptop for students 2024",
    "Sorry about that.",
    "Mitochondria make most of a cell's ATP.",
    "A, B, C, D",
)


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
    changed = sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
    print(f"wav2vec2: {changed} of {len(exact)} words changed")
    assert len(exact) > 60
    assert changed <= 1


def embedding(model, text):
    ids = np.array([material.tokenize(MINILM, text)])
    states = model(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    mean = states[0].mean(0)
    return mean / np.linalg.norm(mean)


def assert_same_embeddings(exact, quantized):
    texts = (*UNSEEN, " ".join(UNSEEN[:4]), " ".join(UNSEEN[-12:]))
    cosines = [embedding(exact, text) @ embedding(quantized, text) for text in texts]
    print(f"MiniLM, {len(texts)} texts: mean cosine {np.mean(cosines):.4f}, least {min(cosines):.4f}")
    assert np.mean(cosines) >= 0.99
    assert min(cosines) >= 0.98


def test_minilm_keeps_its_embeddings(in_both_precisions):
    exact, quantized = in_both_precisions("minilm-16")
    assert_same_embeddings(exact, quantized)


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.is_quantized])
def test_a_quantised_file_is_as_near_its_original_as_in_onnxruntime(name):
    workload = WORKLOADS[name]
    model = kiln.compile(workload.path(), cache=False)
    for feeds in workload.samples():
        standard = standard_for(workload, feeds)
        assert standard.error(model.run(feeds)) <= standard.limit


def test_with_few_roundings_minilm_in_int8_agrees_with_onnxruntime():
    path = WORKLOADS["minilm-int8"].path()
    model, peer = kiln.compile(path, cache=False), peers.onnxruntime(path, threads=1)
    assert min(worst_error(model.run(feeds), peer(feeds)) for feeds in map(minilm_feeds, ([1], [2], [3]))) <= TOLERANCE
