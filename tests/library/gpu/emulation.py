"""The matrix units' instructions in plain OpenCL C, written from their specifications' lane layouts."""

from pathlib import Path

from tensorkiln.emit.opencl.intrinsics import INTRINSICS

DEFINITIONS = Path(__file__).with_name("emulation.cl").read_text()


def emulated(source, items):
    """The text of a kernel that runs on any device, and that makes the same calls."""
    text = source.text
    if source.matrix_unit is None:
        return text
    # AMD's definitions stay, since it is the built-ins inside them that are emulated.
    for name, intrinsic in INTRINSICS.items():
        if name.startswith("wmma"):
            text = text.replace(f"{name}(int", f"{name}(__local uint8 *board, int").replace(
                f"= {name}(", f"= {name}(board, "
            )
        elif intrinsic.matrix_unit:
            text = text.replace(intrinsic.definition, "").replace(f"__attribute__(({intrinsic.attribute}))", "")
    unit = source.matrix_unit
    start = f"#define CREW {unit.removeprefix('dpas') if 'dpas' in unit else 32}\n#define UNIT_{unit}\n"
    return start + DEFINITIONS + text.replace("long task =", f"__local uint8 board[{items}]; long task =")
