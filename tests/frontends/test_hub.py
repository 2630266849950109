"""Models named `hf:...`, in a cache of the Hub that the tests lay out. No network is used."""

import sys
from unittest.mock import Mock

import huggingface_hub.errors
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.frontends.hub import HubFile
from tests.artifacts import models

pytestmark = pytest.mark.usefixtures("cache_folder")

START = """
import sys, numpy, tensorkiln as kiln
for name in sys.argv[1:]:
    assert kiln.compile(name)(numpy.ones((2, 8), "float32")).shape == (2, 6)
print(*(name for name in sys.modules if name.startswith("huggingface_hub.")))
"""


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("hf:a/b/onnx/m.onnx", "main"),
        ("hf://a/b/onnx/m.onnx", "main"),
        ("hf://models/a/b@v1.0/onnx/m.onnx", "v1.0"),
        ("hf:a/b@refs/pr/3/onnx/m.onnx", "refs/pr/3"),
        ("hf:a/b@refs%2Fpr%2F3/onnx/m.onnx", "refs/pr/3"),
        ("hf:a/b@refs/convert/int8/onnx/m.onnx", "refs/convert/int8"),
        ("hf:a/b@release%2F2/onnx/m.onnx", "release/2"),
    ],
)
def test_spellings(text, revision):
    assert HubFile.parse(text) == HubFile("a/b", revision, "onnx/m.onnx")


@pytest.mark.parametrize(
    "text", ["hf:gpt2/m.onnx", "hf:a/b/../m.onnx", r"hf:a/b/..\m", "hf:a/b/C:m", "hf:a/b@..%2Fx/m"]
)
def test_what_names_no_file_of_a_repository_is_refused(text):
    with pytest.raises(kiln.ModelError, match=r"hf:owner/repo/file\.onnx, with the owner"):
        kiln.compile(text)


@pytest.mark.parametrize(
    ("variable", "value"), [("HF_HUB_CACHE", "{}/hub"), ("HUGGINGFACE_HUB_CACHE", "{}/hub"), ("HF_HOME", "$SCRATCH")]
)
def test_the_cache_is_where_the_client_has_it_and_little_of_that_is_imported(variable, value, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--dense"
    for name in ("refs/main", "refs/refs/pr/3"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text("abc")
    (folder := repository / "snapshots/abc/onnx").mkdir(parents=True)
    onnx.save(models.dense(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, text in {"HF_HUB_OFFLINE": "1", "SCRATCH": str(tmp_path), variable: value.format(tmp_path)}.items():
        monkeypatch.setenv(name, text)
    names = [f"hf:someone/dense{revision}/onnx/m.onnx" for revision in ("", "@abc", "@refs/pr/3")]
    assert models.python(START, *names).split() == ["huggingface_hub.constants"]


def test_a_repository_that_is_not_there_may_lack_its_owner(monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.RepositoryNotFoundError("404", response=Mock())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(kiln.ModelError, match=r"'model.onnx' of 'gpt2/onnx' from the Hub: 404\n.*with the owner"):
        kiln.compile("hf:gpt2/onnx/model.onnx")


def test_without_the_client_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(kiln.UnsupportedError, match=r"tensorkiln\[hub\]"):
        kiln.compile("hf:someone/dense/m.onnx")
