"""Run-time errors: from the outcome of a failed run to an exception with its message."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tensorkiln.errors import Code, CompilerError, DeviceError, Error, InputError, ReshapeError
from tensorkiln.runtime.abi import Field, RunOutcome
from tensorkiln.runtime.artifact.program import InputInfo, ProgramInfo
from tensorkiln.runtime.context import Slots
from tensorkiln.runtime.overcommit import obtainable_bytes

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")
_MAX_INPUTS_SHOWN = 6


class OutOfMemoryError(DeviceError, MemoryError):
    """A call needs more memory than there is."""


class RangeError(InputError):
    """A tensor that `precision="fp16"` stores in fp16 has overflowed."""

    _REMEDY = (
        'Compile the model with inputs like these as example_inputs, which keeps it in fp32, or with precision="bf16".'
    )

    def __init__(self, tensor: str, fault: str, remedy: str = _REMEDY) -> None:
        super().__init__(tensor, fault, remedy)
        self.tensor, self.fault = tensor, fault

    def __str__(self) -> str:
        return "\n".join(self.args[1:])


def explain(program: ProgramInfo, slots: Slots) -> Error:
    words, inputs = slots.words, program["inputs"]
    subject, value = words[Field.SUBJECT], words[Field.VALUE]
    match words[Field.OUTCOME]:
        case RunOutcome.BAD_INPUT:
            return _bad_input(inputs[subject], slots.port_shape(inputs[subject]))
        case RunOutcome.FAILED_CHECK:
            check = program["checks"][subject]
            shapes = _shapes([inputs[number] for number in check["inputs"]], slots)
            message = shapes + sentence(check["origins"], check["message"], slots.values(check["sizes"]))
            is_reshape = check["code"] == Code.RESHAPE
            return ReshapeError(message, check["origins"]) if is_reshape else InputError(message, code=check["code"])
        case RunOutcome.FAULT:
            dispatch = program["dispatches"][subject]
            fault = dispatch["faults"][words[Field.FAULT] - 1]
            values = (words[Field.BAD_VALUE], *slots.values(fault["sizes"]))
            message = sentence(fault["origins"] or dispatch["origins"], fault["message"], values)
            if "overflowed" in fault:
                return RangeError(fault["overflowed"], message)
            return InputError(message, code=fault["code"])
        case RunOutcome.NO_MEMORY:
            return _no_memory(f"this call needs {amount(value)} of memory in one piece", inputs, slots)
        case RunOutcome.NO_OUTPUT_MEMORY:
            port = program["outputs"][subject]
            need = f"output '{port['name']}' of shape {slots.port_shape(port)} needs {amount(value)} of memory"
            return _no_memory(need, inputs, slots)
        case RunOutcome.OVERFLOW:
            (estimate,) = struct.unpack("d", struct.pack("q", value))
            return _no_memory(f"this call needs a tensor of about {estimate:.3g} bytes", inputs, slots)
    return CompilerError(f"the model's code ended with outcome {words[Field.OUTCOME]} for no reason that it gave")


def format_shape(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def _bad_input(port: InputInfo, shape: tuple[int, ...]) -> InputError:
    message = f"input '{port['name']}' has shape {shape}, but the model takes {format_shape(port['shape'])}."
    for axis, (size, (lowest, highest)) in enumerate(zip(shape, port["bounds"], strict=True)):
        if not lowest <= size <= highest:
            which = f"Its {_ORDINALS[axis]} size" if axis < len(_ORDINALS) else f"The size of its axis {axis}"
            allowed = lowest if lowest == highest else f"at least {lowest}" if size < lowest else f"at most {highest}"
            return InputError(f"{message}\n{which} must be {allowed}.")
    return InputError(f"{message}\nSizes of the same name must agree.")


def _shapes(ports: list[InputInfo], slots: Slots) -> str:
    """A line that gives these inputs' shapes, or nothing."""
    if not ports:
        return ""
    first, *others = ((port["name"], slots.port_shape(port)) for port in ports[:_MAX_INPUTS_SHOWN])
    parts = ["input '{}' has shape {}".format(*first), *("'{}' has {}".format(*other) for other in others)]
    if others:
        parts[-1] = ("but " if len(ports) == 2 else "and ") + parts[-1]
    return ", ".join(parts) + ".\n"


def sentence(origins: Sequence[str], message: str, values: Sequence[object]) -> str:
    """A message is a predicate, as in "needs the sizes {0} and {1} to agree"."""
    subject = f"Node '{origins[0]}'" if origins else "The model"
    return f"{subject} {message.format(*values).rstrip('.')}."


def _no_memory(need: str, inputs: list[InputInfo], slots: Slots) -> OutOfMemoryError:
    shapes = _shapes([port for port in inputs if port["shape"]], slots).replace(", but '", ", and '")
    obtainable = obtainable_bytes()
    left = "" if obtainable is None else f" It has {amount(obtainable)} left for this process."
    return OutOfMemoryError(
        f"{need}, and the system cannot give that.{left}\n{shapes[:1].upper()}{shapes[1:]}"
        "Give the model less at a time, and check any input whose values are sizes."
    )


def amount(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 6)
    return f"{nbytes / 1000**power:.3g} {' kMGTPE'[power].strip()}B ({nbytes:,} bytes)"
