"""`kiln.language_model` and `kiln chat`, on a tiny seeded model."""

import io
import subprocess
import sys

import pytest

import tensorkiln as kiln
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tensorkiln.cli import chat
from tests.language.fakes import fake_model, ids, reciting

PROMPTS = ["the kiln is hot " * n for n in (1, 2, 5, 9, 30)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_seeded_gguf(tmp_path_factory.mktemp("language") / "tiny.gguf", Shape(2, 64, 128, 2, 1, 1000, 512))


@pytest.fixture(scope="module")
def model(file):
    return kiln.language_model(file)


def test_generate_follows_logits(model):
    prompt = model.tokenize(PROMPTS[2])
    reply = ids(model.generate(prompt, max_tokens=20, temperature=0, ignore_eos=True))
    assert model.logits(prompt + reply)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == reply
    assert model.logits([]).shape == (0, 1000)


def test_a_reply_does_not_depend_on_its_neighbours(file, model):
    options = {"max_tokens": 20, "seed": 3, "ignore_eos": True}
    together = model.batch(model.generate(prompt, **options) for prompt in PROMPTS)
    for prompt, reply in zip(PROMPTS, together, strict=True):
        assert list(kiln.language_model(file).generate(prompt, **options)) == reply.tokens


WARM_START = """
import sys, tensorkiln as kiln
print([token.id for token in kiln.language_model(sys.argv[1]).generate("the kiln", max_tokens=5, temperature=0)])
print(*{name.partition(".")[0] for name in sys.modules}, *sys.modules)
"""


def test_a_saved_model_imports_only_what_it_uses(model, tmp_path):
    model.save(tmp_path / "chat.kiln")
    printed = subprocess.check_output([sys.executable, "-c", WARM_START, tmp_path / "chat.kiln"], text=True)
    tokens, modules = printed.splitlines()
    assert tokens == str(ids(model.generate("the kiln", max_tokens=5, temperature=0)))
    assert not {"jinja2", "llguidance", "gguf", "onnx", "numpy.random", "tensorkiln.pipeline"} & set(modules.split())


class Terminal(io.StringIO):
    def isatty(self):
        return True


def piped(monkeypatch, data):
    """As Windows opens a pipe."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "cp1252"))


def test_chat_from_a_pipe(file, model, command, monkeypatch):
    piped(monkeypatch, "\ufeffhé\r\n\r\none\\\ntwo\n/clear\nhé".encode())
    printed = command("chat", file, "--temperature", 0, "--max-tokens", 4, "--system", "be brief")
    messages, replies = [{"role": "system", "content": "be brief"}], []
    for message in "hé", "one\ntwo":
        messages.append({"role": "user", "content": message})
        replies.append(model.chat(messages, temperature=0, max_tokens=4).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    shown = [chat._CONTROLS.sub(lambda control: ascii(control[0])[1:-1], reply) for reply in (*replies, replies[0])]
    assert printed.out == "".join(f"{reply}\n" for reply in shown)
    assert printed.err.count("[4 tokens at ") == printed.err.count("cut at --max-tokens]") == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [(b"a\xff\n", [], "lone surrogate"), (b"a " * 99, ["--context", 50], "holds 50"), (b"", ["--top-p", 2], "top_p")],
)
def test_chat_ends_on_an_error_from_a_pipe(file, command, monkeypatch, data, options, message):
    piped(monkeypatch, data)
    assert message in command("chat", file, *options, status=2).err


def test_a_reply_cannot_drive_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    chat._converse(reciting("\x1b]0;x\x07\r\x9b\u202e 👩‍👧\u3000\n\tb"), [], {})
    assert capsys.readouterr().out == "\\x1b]0;x\\x07\\r\\x9b\\u202e 👩‍👧\u3000\n\tb\n"


def test_at_a_terminal_ctrl_c_and_a_long_message_end_only_their_turn(monkeypatch, capsys):
    model, decoder = fake_model(context=200)

    def press(_):
        if len(decoder.shapes) == 3:
            raise KeyboardInterrupt

    decoder.hook = press
    monkeypatch.setattr(sys, "stdin", Terminal(f"a\n{'1 ' * 300}\nb\n/exit\nc\n"))
    chat._converse(model, [], {"max_tokens": 5, "temperature": 0})
    _, first, second, third, _ = capsys.readouterr().err.splitlines()
    assert first.endswith("stopped]") and second.endswith("/clear starts again.") and third.endswith("--max-tokens]")
