"""Damaged files give a clear error or a result, and never a crash, a hang or an error from the inside."""

import contextlib
import random
from collections import Counter
from pathlib import Path

import psutil
import pytest

import tensorkiln as kiln
from tests.api.kinds import X, assert_close, dense, written
from tests.frontends.onnx import node_suite
from tests.frontends.onnx.classical import every_step, pipeline
from tests.frontends.onnx.spelling import normal
from tests.frontends.onnx.test_predictors import svc
from tests.frontends.onnx.test_trees import regressor
from tests.stress.amounts import Hang, amounts, check_each, ending_a_hang, seeds
from tests.stress.mutations import damaged_bytes, damaged_model

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REFUSALS = (kiln.ModelError, kiln.UnsupportedError, kiln.InputError, MemoryError)


@pytest.fixture(autouse=True)
def bounded_memory():
    """A damaged size may be a valid one, of many gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@amounts(1000, 30_000)
def test_a_damaged_artifact_is_refused(count, tmp_path, record_property):
    kiln.compile(written(tmp_path)).save(file := tmp_path / "model.kiln")
    frozen = sorted(Path(__file__).parents[1].glob("artifacts/frozen/*.kiln"))
    originals = [path.read_bytes() for path in (file, *frozen)]

    def check(seed):
        original = originals[seed % len(originals)]
        if (content := damaged_bytes(original, random.Random(seed))) != original:
            file.write_bytes(content)
            with pytest.raises(kiln.ArtifactError, match=r"model\.kiln' (is|has)"):
                kiln.load(file)

    check_each(check, seeds(count))
    record_property("files", count)


@amounts(10, 150)
def test_damage_anywhere_in_the_cache_changes_no_result(count, tmp_path, monkeypatch, record_property):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(cache := tmp_path / "cache"))
    kiln.compile(source := written(tmp_path))

    def check(seed):
        rng = random.Random(seed)
        file = rng.choice(sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size))
        content = damaged_bytes(file.read_bytes(), rng)
        file.unlink()
        file.touch(0o600)
        file.write_bytes(content)
        assert_close(kiln.compile(source)(X), dense(X))

    check_each(check, seeds(count))
    record_property("files", count)


def outcome(source, feeds):
    try:
        with ending_a_hang():
            model = kiln.compile(source, cache=False, threads=1)
        # A damaged loop may well be endless.
        with contextlib.suppress(Hang), ending_a_hang(2):
            model.run({port.name: feeds.get(port.name) for port in model.inputs})
    except REFUSALS as error:
        return type(error).__name__
    return "ran"


@amounts(300, 12_000)
def test_a_damaged_model_runs_or_is_refused(count, record_property):
    cases, outcomes = [case for name, case in sorted(node_suite.cases().items()) if "expanded" not in name], Counter()

    def check(seed):
        rng = random.Random(seed)
        case, form = rng.choice(cases), rng.choice(list(node_suite.FORMS.values()))
        inputs = list(map(node_suite.as_value, case.data_sets[0][0]))
        feeds = {declared.name: value for declared, value in zip(case.model.graph.input, inputs, strict=False)}
        model, _ = form(case.model, inputs)
        source = damaged_model(model, rng) if seed % 3 else damaged_bytes(model.SerializeToString(), rng)
        outcomes[outcome(source, feeds)] += 1

    check_each(check, seeds(count))
    for name, times in outcomes.most_common():
        record_property(name, times)
    assert min(outcomes["ran"], outcomes["ModelError"]) > count / 10


@amounts(60, 3000)
def test_a_damaged_classical_model_runs_or_is_refused(count, record_property):
    rows = {"x": normal(40, 4)}
    with_probabilities = svc([2, 1, 3], prob_a=[1.0, 2, 3], prob_b=[0.0, 1, 0])
    cases = [pipeline(), every_step(), (regressor([9] * 8, 2), {"x": normal(40, 5)}), (with_probabilities, rows)]
    outcomes = Counter()

    def check(seed):
        rng = random.Random(seed)
        model, feeds = rng.choice(cases)
        source = damaged_model(model, rng) if seed % 3 else damaged_bytes(model.SerializeToString(), rng)
        outcomes[outcome(source, feeds)] += 1

    check_each(check, seeds(count))
    for name, times in outcomes.most_common():
        record_property(name, times)
    assert min(outcomes["ran"], outcomes["ModelError"]) > count / 20
