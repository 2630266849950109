"""Runs a program with Tensorkiln in the place of ONNX Runtime."""

import runpy
import sys
from pathlib import Path

from tensorkiln.ort import install

USAGE = """usage: python -m tensorkiln.ort SCRIPT [ARGUMENT...]
       python -m tensorkiln.ort -m MODULE [ARGUMENT...]

Runs the program with Tensorkiln in the place of ONNX Runtime.
TENSORKILN_DEVICE and TENSORKILN_PRECISION choose the device and the precision.
"""


def main() -> int:
    match sys.argv[1:]:
        case ["-h" | "--help"]:
            sys.stdout.write(USAGE)
        case ["-m", module, *arguments]:
            install()
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if Path(script).exists():
            install()
            del sys.argv[0]
            # As `python SCRIPT` does, unless it is told to leave the path alone.
            if not sys.flags.safe_path:
                sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.stderr.write(f"error: the script '{script}' does not exist.\n")
            return 2
        case _:
            sys.stderr.write(USAGE)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
