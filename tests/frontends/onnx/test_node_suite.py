"""Every case of the installed onnx package passes, or is listed here with its reason."""

import re

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.node_suite import as_value, cases, check, run_compiled
from tests.frontends.onnx.spelling import peer
from tools.manual import ROOT, Page

#: Patterns for the cases that raise `UnsupportedError`.
REFUSED = {
    "image_decoder.*": "image codecs",
    "adagrad.*|adam.*|momentum.*|nesterov_momentum": "the training domain",
}

#: Cases that expect the very numbers of NumPy's random generator, which the standard does not prescribe.
RANDOM = "bernoulli.*|training_dropout(_default)?(_mask)?"

#: Cases whose own expectation is at fault. ONNX Runtime fails them too, and gives our result.
FAULTY = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what the last window overhangs as padding, although the node has no pads"
    ),
    "dft_inverse": "expects its own rounding error, 1.9e-7 within 1e-7, where the exact result is 0",
    "dft_inverse_opset19": "the same",
}
if onnx.__version__.startswith("1.23."):
    FAULTY |= {
        "maxunpool_export_with_output_shape": "takes the indices for those of the inferred shape; mended in 1.24",
        "resize_downsample_scales_linear_align_corners": "aligns with a length that is no integer; mended in 1.24",
        "resize_downsample_scales_cubic_align_corners": "the same",
    }

REFUSED_NAMES = [name for name in cases() if re.fullmatch("|".join(REFUSED), name)]
RANDOM_NAMES = [name for name in cases() if re.fullmatch(RANDOM, name)]
PASSING = [name for name in cases() if name not in {*REFUSED_NAMES, *RANDOM_NAMES, *FAULTY}]


def one_for_each_operator():
    """The middle one, since the first tends to be the plainest and the last an oddity."""
    by_operator = {}
    for name in PASSING:
        if len(nodes := cases()[name].model.graph.node) == 1:
            by_operator.setdefault(nodes[0].op_type, []).append(name)
    return {names[len(names) // 2] for names in by_operator.values()}


CHOSEN = one_for_each_operator()


def first_values(name):
    return ([as_value(value) for value in values] for values in cases()[name].data_sets[0])


@pytest.mark.parametrize(
    "name", [name if name in CHOSEN else pytest.param(name, marks=pytest.mark.extended) for name in PASSING]
)
def test_passes(name):
    check(cases()[name], run_compiled)


@pytest.mark.parametrize("name", REFUSED_NAMES)
def test_is_refused(name):
    with pytest.raises(kiln.UnsupportedError):
        check(cases()[name], run_compiled)


@pytest.mark.parametrize("name", RANDOM_NAMES)
def test_a_random_case_gives_the_right_types(name):
    inputs, expected = first_values(name)
    outputs = run_compiled(cases()[name].model, inputs)
    assert [(y.dtype, y.shape) for y in outputs] == [(y.dtype, y.shape) for y in expected]


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_case_agrees_with_onnx_runtime(name):
    model, (inputs, _) = cases()[name].model, first_values(name)
    feeds = {declared.name: value for declared, value in zip(model.graph.input, inputs, strict=True)}
    np.testing.assert_allclose(run_compiled(model, inputs), peer(model, feeds), rtol=1e-3, atol=1e-4)


def test_every_exemption_names_a_case():
    for pattern in (*"|".join(REFUSED).split("|"), RANDOM, *FAULTY):
        assert any(re.fullmatch(pattern, name) for name in cases()), pattern


def test_the_manual_gives_these_counts():
    (table,) = (table for table in Page(ROOT / "docs" / "models.md").tables() if "Count" in table.rows[0])
    heading = next(iter(table.rows[0]))
    if not heading.endswith(onnx.__version__.rpartition(".")[0]):
        pytest.skip("the manual counts the cases of another version of onnx")
    assert f" {len(cases()):,} cases" in heading
    counts = [f"{len(names):,}" for names in (PASSING, REFUSED_NAMES, RANDOM_NAMES, FAULTY)]
    assert [row["Count"] for row in table.rows] == counts
