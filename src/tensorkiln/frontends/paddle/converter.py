"""The program that runs paddle2onnx, in a process of its own: it aborts on anything that it cannot convert.

Its working folder holds `model.json` or `model.pdmodel`, and `model.pdiparams` if there are weights. It writes:

    program.json    the program as it was converted, in the newest format
    parameters.json the shapes of an old model's parameters, before they are loaded
    report.json     the operators that can be converted, and an old model's own names for its outputs
    model.onnx
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import paddle
import paddle2onnx
from paddle2onnx import paddle2onnx_cpp2py_export as native

#: The first with layer norms. The converter takes a later one if an operator needs it.
_OPSET = 17
#: The attributes that have always been doubles: the elements of constants.
_DOUBLES = ("value", "values")


def translate_old_program() -> list[str]:
    """As paddle2onnx would, except that each operator keeps the name of its result. Gives the outputs' names."""
    with paddle.pir_utils.OldIrGuard():
        variables = paddle.static.deserialize_program(Path("model.pdmodel").read_bytes()).list_vars()
        shapes = {x.name: x.shape for x in variables if paddle.static.io.is_persistable(x)}
        Path("parameters.json").write_text(json.dumps(shapes), encoding="utf-8")
        old, _, outputs = paddle.static.load_inference_model("model", paddle.static.Executor(paddle.CPUPlace()))
    program, variables = paddle.base.libpaddle.pir.translate_to_pir_with_param_map(old.desc)
    for name, values in variables.items():
        for value in values:
            if (operator := value.get_defining_op()).result(0).is_same(value):
                operator.set_str_attr("struct_name", name)
    paddle2onnx.load_parameter(program)
    paddle2onnx.save_program(program, "program")
    return [output.name for output in outputs]


def upgrade_program() -> None:
    """To the installed version of the format, so that reading it again changes no attribute."""
    program = paddle.static.Program()
    paddle.base.core.deserialize_pir_program("model.json", program)
    paddle.base.core.serialize_pir_program(program, "program.json")
    if (weights := Path("model.pdiparams")).exists():
        weights.rename("program.pdiparams")


def narrow_attributes(table: dict[str, Any]) -> dict[str, Any]:
    """Paddle 3.3 has made doubles of such floats as a leaky ReLU's slope, which paddle2onnx then leaves unread."""
    if "AT" in table and table["N"] not in _DOUBLES:
        attribute = table["AT"]
        for each in attribute["D"] if attribute["#"] == "0.a_array" else [attribute]:
            each["#"] = each["#"].replace("0.a_f64", "0.a_f32")
    return table


def main() -> None:
    outputs = []
    if Path("model.pdmodel").exists():
        outputs = translate_old_program()
    else:
        upgrade_program()
    program = Path("program.json")
    program.write_text(json.dumps(json.loads(program.read_bytes(), object_hook=narrow_attributes)), encoding="utf-8")
    # It lists some operators under their old names.
    known = native.get_all_supported_operators_pir()
    report = {"operators": [*known, *map(paddle.base.core._get_phi_kernel_name, known)], "outputs": outputs}
    Path("report.json").write_text(json.dumps(report), encoding="utf-8")
    # Its optimisers would only repeat our passes, and one of them installs packages.
    content = paddle2onnx.export(
        "program.json", "program.pdiparams", opset_version=_OPSET, enable_onnx_checker=False, optimize_tool=None
    )
    Path("model.onnx").write_bytes(content)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"[ERROR] {type(error).__name__}: {error}")
