"""optimum and sentence-transformers export and run their models under the drop-in, with ONNX Runtime's results."""

import shutil
from functools import cache

import onnx
import pytest

from benchmarks.engines import OURS, REFERENCE
from benchmarks.optimum_pipelines import PIPELINES, difference, load, program
from benchmarks.workloads import TOLERANCE

pytestmark = pytest.mark.large

#: A part of each result.
EXPECTED = {
    "classification": "POSITIVE",
    "embedding": "0.08039",
    "t5-merged": "die Richtung des Fluges",
    "whisper": " to ",
}


@pytest.fixture(scope="module")
def programs():
    with program(OURS) as ours, program(REFERENCE) as theirs:
        yield ours, theirs


def answers(name, folder, programs):
    for ask in programs:
        load(name, folder, ask, threads=0)
    return [ask("call", 0)[1] for ask in programs]


@pytest.fixture(scope="module")
def exported(programs, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")

    @cache
    def export(name):
        pipeline = PIPELINES[name]
        programs[0]("export", pipeline.task, pipeline.repository, str(root / name), pipeline.export_keywords)
        return root / name

    yield export
    shutil.rmtree(root)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pipeline_on_what_the_drop_in_exported(name, programs, exported):
    actual, expected = answers(name, exported(name), programs)
    assert difference(actual, expected) <= TOLERANCE
    assert EXPECTED[name] in str(actual)


@pytest.mark.parametrize(
    ("tool", "operator", "tolerance"),
    # In int8, a rounding that falls the other way moves a score.
    [("optimizer", "SkipLayerNormalization", TOLERANCE), ("quantizer", "MatMulInteger", 0.05)],
)
def test_optimums_tools(tool, operator, tolerance, programs, exported):
    folder = exported("classification").with_name(tool)
    programs[0]("rewrite", str(exported("classification")), str(folder), tool)
    assert operator in {node.op_type for node in onnx.load(folder / "model.onnx", load_external_data=False).graph.node}
    actual, expected = ([positivity(each) for each in scores] for scores in answers("classification", folder, programs))
    assert difference(actual, expected) <= tolerance


def positivity(result):
    return result["score"] if result["label"] == "POSITIVE" else 1 - result["score"]
