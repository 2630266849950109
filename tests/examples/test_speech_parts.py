"""The parts of examples/speech that need no model."""

import codecs
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import soundfile

from examples.speech import SpeechError
from examples.speech.audio import FilterBanks, read_audio
from examples.speech.scoring import count_errors
from examples.speech.search import PrefixSearch
from examples.speech.tables import read_recordings, read_table


def test_a_wide_beam_sums_every_path():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), 6)
    expected = Counter()
    for path in itertools.product(range(3), repeat=6):
        expected[tuple(token for token, _ in itertools.groupby(path) if token)] += probabilities[range(6), path].prod()
    search = PrefixSearch(beam=1000)
    search.advance(np.log(probabilities[:4]))
    search.advance(np.log(probabilities[4:]))
    assert {tokens: math.exp(score) for tokens, score in search.hypotheses()} == pytest.approx(dict(expected))
    assert search.hypotheses()[0].tokens == expected.most_common(1)[0][0]


def test_a_long_search_does_not_underflow():
    search = PrefixSearch(beam=1)
    search.advance(np.log(np.tile([0.4, 0.3, 0.3], (5000, 1))))
    assert search.hypotheses() == [((), pytest.approx(5000 * math.log(0.4)))]


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "kind"),
    [("a.wav", 16000, 1, "PCM_16"), ("a.wav", 8000, 1, "FLOAT"), ("a.flac", 44100, 2, "PCM_24")],
)
def test_any_rate_and_channels_give_the_same_sound(tmp_path, name, rate, channels, kind):
    gains = [1] if channels == 1 else [1.5, 0.5]
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, kind)
    np.testing.assert_allclose(read_audio(tmp_path / name)[200:-200], tone(16000)[200:-200], atol=1e-3)


def test_features_do_not_depend_on_the_pieces():
    samples, banks = tone(16000).astype(np.float32), FilterBanks()
    pieces = [banks.accept(piece) for piece in np.split(samples, [0, 100, 777, 9000])]
    assert len(np.concatenate(pieces)) == 1 + (16000 - 400) // 160
    np.testing.assert_array_equal(np.concatenate(pieces), FilterBanks().accept(samples))


LIST = "one one.wav\ntwo sub/deux é.wav\n"


@pytest.mark.parametrize(
    "content",
    [
        LIST.encode(),
        LIST.strip().replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + LIST.replace("\n", "\r\n").encode(),
        LIST.encode("utf-16"),
        codecs.BOM_UTF16_BE + LIST.encode("utf-16-be"),
        '\n  one\t\tone.wav \t\n\t\n\ufefftwo\t"sub\\deux e\u0301.wav"\n\n\x1a'.encode(),
    ],
)
def test_a_list_as_people_save_it(tmp_path, content):
    files = {"one": tmp_path / "one.wav", "two": tmp_path / "sub" / "deux é.wav"}
    (tmp_path / "sub").mkdir()
    for file in files.values():
        file.touch()
    (tmp_path / "wav.scp").write_bytes(content)
    found = read_recordings(tmp_path / "wav.scp")
    assert list(found) == list(files)
    assert all(found[name].samefile(file) for name, file in files.items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "lists no recordings"),
        (b"one\n", "'one' has no recording"),
        (b"one lost.wav\n", "'lost.wav', does not exist"),
        (b"one a.wav\n\none b.wav\n", "line 3: 'one' is on line 1 already"),
        (b"one sox a.mp3 -t wav - |\n", "is a command"),
        (b"one a.wav\ntwo \xe9.wav\n", "line 2, is not text in utf-8: invalid continuation byte"),
        (LIST.encode("utf-16")[:-1], "is not text in utf-16-le: truncated data"),
        (LIST.replace("é", "e").encode("utf-16-le"), "is not text in utf-8: it has NUL bytes"),
    ],
)
def test_a_bad_list_is_explained(tmp_path, content, message):
    (tmp_path / "wav.scp").write_bytes(content)
    with pytest.raises(SpeechError, match=message):
        read_recordings(tmp_path / "wav.scp")


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "text").write_bytes("one 你好\nsilent\n".encode("gbk"))
    assert read_table(tmp_path / "text", "gbk") == {"one": "你好", "silent": ""}


def test_errors_are_counted_in_words_or_characters():
    assert count_errors(["<s> He wasn\u2019t ill-disposed. </s>"], ["HE WASN'T ILL DISPOSED"]) == (0, 4)
    assert count_errors(["今天 天气好。 ok", "", "a b"], ["今天天汽好OK", "noise", ""]) == (4, 8)
