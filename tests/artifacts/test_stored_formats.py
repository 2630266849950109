"""What is stored keeps its meaning: files that earlier releases wrote, and codes whose messages are reworded."""

import json
import sys

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.errors import Code, ReshapeError
from tensorkiln.runtime.artifact.format import FORMAT_VERSION
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.failures import RangeError
from tensorkiln.runtime.text import FUNCTIONS
from tests.artifacts import models
from tests.artifacts.freeze import FOLDER, behaviour_of
from tests.frontends.onnx.classical import assert_same, every_step
from tests.frontends.onnx.spelling import peer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the frozen code is for Linux")

FEEDS = {"x": np.ones((2, 64), np.float32), "ids": np.array([1]), "z": np.ones(8, np.float32)}
every_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def assert_codes_decide(path):
    model = kiln.load(path, device="cpu")
    for ours, theirs in zip(model.run(FEEDS).values(), models.reference(models.failing(), FEEDS).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    with pytest.raises(ReshapeError):
        model.run(FEEDS | {"z": FEEDS["z"][:0]})
    with pytest.raises(RangeError) as overflow:
        model.run(FEEDS | {"x": FEEDS["x"] * 6e4})
    assert overflow.value.tensor == "h"
    with pytest.raises(kiln.InputError) as bad_index:
        model.run(FEEDS | {"ids": np.array([5])})
    assert bad_index.value.code == Code.BAD_INDEX
    codes = {each.name: each.remark_codes for each in model.profile(FEEDS, seconds=0).dispatches}
    assert codes["Add:faded"] == (Code.STORED_AS_OUTPUT, Code.VANISHING_FACTOR)


@every_format
def test_a_frozen_artifact_fails_as_it_did(version):
    assert MappedArtifact.open(FOLDER / f"failing-{version}.kiln").format_version == version
    assert_codes_decide(FOLDER / f"failing-{version}.kiln")


@every_format
def test_rewording_changes_no_behaviour(version, tmp_path):
    artifact = MappedArtifact.open(FOLDER / f"failing-{version}.kiln")
    variant = artifact.best_variant().unmapped()
    dispatches = variant.program["dispatches"]
    for failure in (*variant.program["checks"], *(fault for each in dispatches for fault in each["faults"])):
        failure["message"] = "is worded anew"
    for dispatch in dispatches:
        dispatch["remarks"] = ["it is worded anew" for _ in dispatch["remarks"]]
    artifact.save(tmp_path / "reworded.kiln", variant)
    assert_codes_decide(tmp_path / "reworded.kiln")


@pytest.mark.parametrize("version", range(4, FORMAT_VERSION + 1))
def test_a_frozen_artifact_handles_strings_as_it_did(version):
    (model, feeds), path = every_step(), FOLDER / f"strings-{version}.kiln"
    steps = MappedArtifact.open(path).manifest["edges"]["steps"]
    assert {step["function"] for step in steps} == {*FUNCTIONS, "look_up"}
    assert_same(list(kiln.load(path, device="cpu").run(feeds).values()), peer(model, feeds))


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("version", [1, *range(4, FORMAT_VERSION + 1)])
def test_a_frozen_artifact_streams_as_it_did(version):
    model = kiln.load(FOLDER / f"stream-{version}.kiln", device="cpu")
    stream, xs = model.stream({"past": "present", "table": "updated"}), models.sawtooth(2, 90)
    table = np.zeros(4, np.float32)
    for step, x in enumerate(np.split(xs, 30, 1)):
        y, present, updated = stream.run({"x": x, "at": [[step % 4]]}, ["y", "present", "updated"]).values()
        table[step % 4] = x.max()
        np.testing.assert_array_equal(present, xs[:, : 3 * step + 3])
        np.testing.assert_array_equal(y, present.sum(1, keepdims=True))
        np.testing.assert_array_equal(updated, table)


@pytest.mark.parametrize("version", range(5, FORMAT_VERSION + 1))
def test_a_frozen_language_model_replies_as_it_did(version):
    path = FOLDER / f"language-{version}.kiln"
    then = json.loads(path.with_suffix(".json").read_text())
    assert behaviour_of(path) == then | {"logits": pytest.approx(then["logits"], abs=0.01)}


def test_the_compiler_stores_the_codes(tmp_path):
    kiln.compile(models.failing(), precision="fp16", device="cpu").save(tmp_path / "new.kiln")
    assert_codes_decide(tmp_path / "new.kiln")


def test_a_saved_profile_still_opens(command):
    path = FOLDER / "profile-1.json"
    saved = json.loads(path.read_bytes())
    inputs = ("-i", "x=2x64", "-i", "ids=1", "-i", "z=2", "--seconds", 0)
    new = json.loads(command("profile", FOLDER / "failing-1.kiln", *inputs, "--against", path, "--json").out)
    assert {each["name"]: (each["kinds"], each["seconds"][0]) for each in new["against"]} == {
        each["name"]: ([[each["kind"]]] * 2, each["seconds"]) for each in saved["dispatches"]
    }
    assert saved.keys() <= new.keys()
    assert saved["dispatches"][0].keys() <= new["dispatches"][0].keys()


@pytest.mark.parametrize("versions", ["1 2 3 4 5", "5 4 3 2 1", "2 3 5 4 1"])
def test_artifacts_of_every_format_run_at_once_in_any_order_of_loading(versions):
    """Formats 1 and 2 carry a pool that takes one job at a time, and the first code to ask serves the process."""
    script = """if True:
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import tensorkiln as kiln

        os.environ["TENSORKILN_DEBUG"] = "0"
        x, loaded = np.linspace(-1, 1, 160_000, dtype=np.float32).reshape(-1, 8), []
        for version in sys.argv[2].split():
            loaded.append(kiln.load(f"{sys.argv[1]}/format-{version}.kiln", threads=3))
            wanted = loaded[-1](x)

        def call(model):
            return all(np.allclose(model(x[:rows]), wanted[:rows], atol=1e-6) for rows in range(0, len(x), 500))

        with ThreadPoolExecutor(6) as callers:
            assert all(callers.map(call, loaded * 2))
    """
    models.python(script, FOLDER, versions)
