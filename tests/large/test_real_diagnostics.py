"""The diagnostics on real models, healthy and with planted faults."""

import onnx
import pytest

import tensorkiln as kiln
from benchmarks.workloads import WORKLOADS
from tests.diagnostics.planting import FAULTS

pytestmark = pytest.mark.large

PLACES = [
    ("minilm-16", "/encoder/layer.2/intermediate/dense/MatMul"),
    ("minilm-16", "/encoder/layer.4/attention/self/value/MatMul"),
    ("minilm-16", "/encoder/layer.1/output/LayerNorm/Mul"),
    ("resnet50", "/model/resnet/encoder/stages.1/layers.1/layer/layer.1/convolution/Conv"),
    ("resnet50", "/model/resnet/encoder/stages.2/layers.3/layer/layer.2/convolution/Conv"),
]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("name", "place"), PLACES)
def test_a_planted_fault_is_traced_to_its_node(name, place, fault):
    plant, kind, cause = FAULTS[fault]
    workload = WORKLOADS[name]
    model = kiln.compile(plant(onnx.load(workload.path()), place), cache=False)
    finding = model.trace(workload.samples()[-1]).first_bad
    assert (finding.node, finding.kind, finding.cause) == ("fault", kind, cause)
    assert finding.iteration == (2 if fault == "loop" else None)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_healthy_model_gives_no_finding(name):
    """The samples of the models of text include padded batches."""
    workload = WORKLOADS[name]
    model = kiln.compile(workload.path())
    for feeds in workload.samples():
        assert model.trace(feeds).first_bad is None


@pytest.mark.parametrize("name", ["minilm-16", "resnet50", "distilgpt2", "ocr-classifier", "silero-vad"])
def test_a_healthy_model_stays_with_the_reference(name):
    workload = WORKLOADS[name]
    report = kiln.compare(workload.path(), workload.samples()[-1])
    assert report.ok, report
    assert 0 < max(each.added for each in report.dispatches) < report.tolerance
