"""Detection, models of several files, and the base of converters, on a toy format: y = x * the gain in a companion."""

import pickle
import zipfile

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.frontends import converted, formats
from tensorkiln.frontends.formats import ZIP, Format
from tests.frontends.onnx.spelling import parse

X = np.float32([1, 2, 3])


class Toy(converted.ConvertedFrontend):
    conversions = 0

    def convert(self, signature):
        Toy.conversions += 1
        with self.staged() as main:
            if zipfile.is_zipfile(main):
                import no_such_framework  # noqa: F401
            gain = float(main.with_suffix(".gain").read_text())
        return parse(f"(float[n] x) => (float[n] y) {{ g = Constant<value_float = {gain}>() y = Mul(x, g) }}")


@pytest.fixture(autouse=True)
def toy_format(monkeypatch):
    loose = Format("converted.Toy", magic=b"TOY", main_files=("*.toy",), companions=("{stem}.gain",))
    zipped = Format("converted.Toy", magic=ZIP, member=r"toy\.json$", extra="toys")
    monkeypatch.setattr(converted, "Toy", Toy, raising=False)
    monkeypatch.setattr(formats, "FORMATS", (loose, zipped, *formats.FORMATS))


def write(folder, stem, gain):
    (folder / f"{stem}.gain").write_text(str(gain))
    (path := folder / f"{stem}.toy").write_bytes(b"TOY")
    return path


def test_a_folder_stands_for_its_model_and_the_cache_follows_every_file(tmp_path):
    for gain in 2, 3:
        write(tmp_path, "model[1]", gain)
        np.testing.assert_array_equal(kiln.compile(tmp_path)(X), X * gain)
    before = Toy.conversions
    np.testing.assert_array_equal(kiln.compile(tmp_path)(X), X * 3)
    assert Toy.conversions == before


def test_equal_main_files_keep_their_own_companions(tmp_path):
    paths = {gain: write(tmp_path, f"m{gain}", gain) for gain in (4, 5)}
    for gain, path in paths.items():
        np.testing.assert_array_equal(kiln.compile(path)(X), X * gain)
    with pytest.raises(kiln.ModelError, match="holds 2 models"):
        kiln.compile(tmp_path)


def test_companions_travel_in_a_pickle_and_are_never_written_over(tmp_path):
    model = kiln.compile(write(tmp_path, "model", 6))
    with pytest.raises(kiln.ArtifactError):
        model.save(tmp_path / "model.gain")
    pickled = pickle.dumps(model)
    (tmp_path / "model.gain").unlink()
    np.testing.assert_array_equal(pickle.loads(pickled).trace({"x": X}, keep=["y"]).tensors["y"], X * 6)


def test_an_archive_is_known_by_a_member_and_a_missing_extra_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "misnamed.onnx", "w") as archive:
        archive.writestr("toy.json", "{}")
    for model in path, path.read_bytes():
        with pytest.raises(kiln.UnsupportedError, match=r'`no_such_framework`: pip install "tensorkiln\[toys\]"'):
            kiln.compile(model)


def test_a_signature_is_refused_where_there_are_none(tmp_path):
    with pytest.raises(kiln.InputError, match="no signatures"):
        kiln.compile(write(tmp_path, "model", 2), signature="serve")
