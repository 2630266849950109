import pytest
from onnx import defs

from tools.list_operators import PAGE, page


def test_the_page_of_operators_is_current():
    if f"to {defs.onnx_opset_version()}," not in PAGE.read_text():
        pytest.skip("the page was written with another release of onnx")
    assert PAGE.read_text() == page(), "run `python -m tools.list_operators`"
