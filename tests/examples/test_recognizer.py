"""The streaming recogniser, on a tiny U2++ with seeded weights."""

import functools
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile

import tensorkiln as kiln
from examples.speech.__main__ import main
from examples.speech.audio import FilterBanks
from examples.speech.chunks import ChunkEncoder
from examples.speech.search import Hypothesis
from examples.speech.wenet import PARTS, Decoding, Utterance, WenetRecognizer
from tensorkiln.diagnostics import peers
from tests.frontends.onnx.spelling import parse

torch = pytest.importorskip("torch")
wenet = pytest.importorskip("benchmarks.exports.wenet")

SIZES = wenet.Sizes(width=32, heads=2, hidden=64, blocks=2, decoder_blocks=1, vocabulary=40)
#: Noise whose loudness and pitch change ten times a second.
SOUND = np.concatenate(
    [
        np.sin(np.arange(1600) * pitch) * loudness + np.random.default_rng(0).normal(0, 0.01, 1600)
        for pitch, loudness in np.random.default_rng(0).uniform(0.02, 0.8, (29, 2))
    ]
).astype(np.float32)
FEATURES = FilterBanks().accept(SOUND)


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    @functools.cache
    def folder_for(left_chunks):
        wenet.write(folder := tmp_path_factory.mktemp("u2pp"), SIZES, FEATURES, left_chunks)
        return folder

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield folder_for


def opened(folder):
    return WenetRecognizer.open(folder, Decoding(), kiln.compile)


@pytest.mark.parametrize("left_chunks", [2, -1])
def test_the_encoder_gives_what_pytorch_does_with_no_masks_and_no_padding(folder_for, left_chunks):
    recognizer, reference = opened(folder_for(left_chunks)), wenet.seeded_encoder(SIZES, FEATURES)
    encoder = ChunkEncoder(recognizer.networks["encoder"], recognizer.encoder_inputs, recognizer.config)
    chunks = encoder.accept(FEATURES[:100]) + encoder.accept(FEATURES[100:]) + encoder.finish()
    assert [chunk.shape[1] for chunk in chunks] == [16, 16, 16, 16, 7]
    caches, kept = wenet.empty_caches(SIZES, 0).values(), max(16 * left_chunks, 0)
    for number, chunk in enumerate(chunks):
        window = torch.from_numpy(FEATURES[None, 64 * number :][:, :67])
        expected, keys, seen = reference(window, kept + 16 * number, None, *caches, None)
        caches = keys[:, :, -kept:], seen
        np.testing.assert_allclose(chunk, expected, atol=1e-4)


def test_the_text_is_onnx_runtimes_however_the_sound_is_cut(folder_for):
    recognizer = opened(folder_for(2))
    networks = {part: peers.onnxruntime(folder_for(2) / f"{part}.onnx", threads=1) for part in PARTS}
    utterance = Utterance(recognizer)
    so_far = [utterance.accept(piece) for piece in np.array_split(SOUND, 37)]
    assert so_far[0] == ""
    assert 3 < len(so_far[-1]) < 40
    assert utterance.finish() == replace(recognizer, networks=networks).transcribe(SOUND)
    assert [recognizer.transcribe(SOUND[:length]) for length in (0, 1300)] == ["", ""]


def test_rescoring_weighs_both_decoders_and_the_search(folder_for):
    recognizer, encoded = opened(folder_for(2)), np.random.default_rng(0).standard_normal((1, 9, 32), np.float32)
    hypotheses = [Hypothesis((5, 6, 7), -1.0), Hypothesis((), -2.0), Hypothesis((8,), -4.0)]

    def alone(tokens, output, read):
        feeds = {"hyps": [[39, *tokens]], "hyps_lens": [len(tokens) + 1], "encoder_out": encoded}
        rows = recognizer.networks["decoder"](feeds)[output][0]
        return sum(row[token] for row, token in zip(rows, [*read, 39], strict=True))

    expected = [0.7 * alone(x, "score", x) + 0.3 * alone(x, "r_score", x[::-1]) + 0.5 * ctc for x, ctc in hypotheses]
    assert [score for _, score in recognizer.rescore(hypotheses, encoded)] == pytest.approx(expected, rel=1e-5)


def test_the_program_prints_text_speed_and_error_rate(folder_for, tmp_path, capsys):
    text = opened(folder_for(2)).transcribe(SOUND)
    soundfile.write(tmp_path / "a b.wav", np.stack([SOUND, SOUND], 1), 16000, "FLOAT")
    (tmp_path / "wav.scp").write_bytes("\ufefffirst\ta b.wav\r\n\r\n".encode())
    (tmp_path / "text").write_text(f"first {text} more", "utf-8")
    assert main([str(folder_for(2)), str(tmp_path / "wav.scp"), "--text", str(tmp_path / "text")]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"first {text}\n"
    assert "Real-time factor: " in printed.err
    assert f"(1 in {len(text) + 1})" in printed.err

    (tmp_path / "page.wav").write_text("<html>")
    for model, message in ((folder_for(2), "cannot read"), (tmp_path, "is not a folder with")):
        assert main([str(model), str(tmp_path / "page.wav")]) == 2
        assert message in capsys.readouterr().err


def test_wav2vec2s_letters_are_joined_into_words(folder_for, tmp_path, capsys):
    logits = np.eye(4, dtype=np.float32)[None, [1, 2, 2, 0, 2, 1, 1, 3, 0]]
    model = parse("(float[1, N] input_values) => (float[1, 9, 4] logits) { logits = Identity(fixed) }", fixed=logits)
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    soundfile.write(tmp_path / "clip.wav", SOUND, 16000)
    assert main([str(tmp_path), str(tmp_path / "clip.wav")]) == 0
    assert capsys.readouterr().out == "clip AA B\n"
