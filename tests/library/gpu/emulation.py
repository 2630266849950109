"""The matrix units' instructions in plain OpenCL C, written from their specifications' lane layouts."""

from pathlib import Path

from tensorkiln.emit.opencl.intrinsics import INTRINSICS

DEFINITIONS = Path(__file__).with_name("emulation.cl").read_text()


def emulated(source, items):
    """The text of a kernel that runs on any device, and that makes the same calls."""
    text = source.text
    if source.matrix_unit is None:
        return text
    for intrinsic in (each for each in INTRINSICS.values() if each.matrix_unit):
        text = text.replace(intrinsic.definition, "").replace(f"__attribute__(({intrinsic.attribute}))", "")
    crew = source.matrix_unit.removeprefix("dpas").replace("mma", "32")
    return f"#define CREW {crew}\n{DEFINITIONS}" + text.replace(
        "long task =", f"__local uint8 board[{items}]; long task ="
    )
