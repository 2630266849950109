"""The schema of an artifact's JSON: its manifest and each variant's program, and the upgrade from older formats.

A "slot" is the position of a word in the context of `runtime.abi`. Every size and address of a dispatch is given as the
slot that holds it while the dispatch runs. Behaviour follows from codes and kinds; messages and remarks are for people.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from tensorkiln.errors import Code
from tensorkiln.targets.gpus import MatrixUnit, Vendor

#: In a manifest, the shape of an input whose rank the model leaves open.
ANY_RANK = ("...",)
#: The structure of an optional that is empty.
ABSENT = (-1,)
#: The `dtype` of a port that holds strings.
STRING = "string"


class PortInfo(TypedDict):
    name: str
    dtype: str
    #: For each axis, its constant size or its name.
    shape: list[int | str]
    is_sequence: NotRequired[bool]
    is_optional: NotRequired[bool]
    #: For a map, or a sequence of them. `dtype` is then that of the values.
    key_dtype: NotRequired[str]
    #: For an input that each call updates in place.
    is_donated: NotRequired[bool]


class StepInfo(TypedDict):
    """A call of a function of `runtime.text`, or of "look_up", which gives strings' numbers in the vocabulary."""

    function: str
    #: For each argument, the pools that are laid end to end for it.
    reads: list[list[str]]
    keywords: dict[str, Any]
    #: For each result, the name of a new pool or of an input of the program.
    gives: list[str]


class EdgeInfo(TypedDict):
    """What `runtime.edges` does around each call of a model that has strings or maps."""

    #: As users see them.
    inputs: list[PortInfo]
    outputs: list[PortInfo]
    #: The constant pools, by name.
    pools: dict[str, list[str]]
    vocabulary: list[str]
    steps: list[StepInfo]
    #: For each output of strings its pools, and for each sequence of maps its keys.
    strings: dict[str, list[str]]
    keys: dict[str, list[int] | list[str]]


class Manifest(TypedDict):
    """What is true of a model on every target."""

    inputs: list[PortInfo]
    outputs: list[PortInfo]
    metadata: dict[str, str]
    #: For half precision: its name, and the tensors that are kept in fp32, each with its node unless it is a weight.
    precision: NotRequired[str]
    kept_wide: NotRequired[dict[str, str | None]]
    edges: NotRequired[EdgeInfo]


class PortSlots(PortInfo):
    address: int
    #: The first of the slots of its shape.
    sizes: int


class AliasInfo(TypedDict):
    """A `host.program.Alias`: the slot of its capacity, and the number of the output that updates the input."""

    axis: int
    capacity: int
    output: int
    grows: bool


class InputInfo(PortSlots):
    #: The lowest and the highest size of each axis.
    bounds: list[tuple[int, int]]
    room: NotRequired[AliasInfo]


class OutputInfo(PortSlots):
    capacity: int
    #: False if its shape depends on data.
    follows_input_shapes: bool


class TensorInfo(TypedDict):
    name: str
    dtype: str
    #: Its axes in memory, from the outermost inwards.
    order: Sequence[int]
    address: int
    sizes: list[int]
    #: With spare capacity, the sizes that decide its strides.
    extents: NotRequired[list[int]]


class FailureInfo(TypedDict):
    code: str | None
    #: Continues "Node 'name' ", with `{0}`, `{1}`... for the values.
    message: str
    sizes: list[int]
    origins: Sequence[str]


class CheckInfo(FailureInfo):
    """A check of sizes in the host program. The values in its message are the `sizes`."""

    #: The numbers of the inputs whose shapes it depends on.
    inputs: list[int]


class FaultInfo(FailureInfo):
    """An error that a kernel can report. The values in its message are the bad value and then the `sizes`."""

    #: The name of the fp16 tensor, if the fault is that it overflowed.
    overflowed: NotRequired[str]


class DispatchInfo(TypedDict):
    """A `host.program.Launch`, which explains most of the keys."""

    name: str
    kind: str
    symbol: str
    origins: Sequence[str]
    anchors: Sequence[str]
    operators: Sequence[str]
    remarks: Sequence[str]
    remark_codes: Sequence[str | None]
    reads: list[TensorInfo]
    writes: list[TensorInfo]
    #: Each buffer that it may write: the name, the slots of the address and the bytes, and whether it is uninitialised.
    buffers: list[tuple[str, int, int, bool]]
    flops: int
    scratch: int
    tasks: NotRequired[int]
    faults: list[FaultInfo]
    #: On a device, the slots for its `cl_kernel` and, if it has faults, for the address of its status words.
    kernel: NotRequired[int]
    status: NotRequired[int]


class OpenCLInfo(TypedDict):
    """What a variant's kernels are tuned for, and what they need of a device."""

    #: The target of the host program, and the name of each kernel's function.
    host: str
    entry: str
    vendor: Vendor
    lanes: int
    #: A node that computes in float64, if any does.
    fp64: str | None
    local_bytes: int
    items: int
    matrix_unit: MatrixUnit | None
    #: The slot for the address of the entropy word.
    entropy: NotRequired[int]
    #: The first slot of an `abi.Pace`. Older code has none, and never cuts a launch.
    pace: NotRequired[int]
    #: The device and driver that the attached binaries are for.
    built_for: NotRequired[str]


class ProgramInfo(TypedDict):
    abi: int
    inputs: list[InputInfo]
    outputs: list[OutputInfo]
    #: The first of the slots of the weights' addresses.
    weights: int
    dispatches: list[DispatchInfo]
    checks: list[CheckInfo]
    opencl: NotRequired[OpenCLInfo]


def part_name(name: str, part: str | int) -> str:
    """The port of one tensor of a sequence or an optional.

    Compiled code knows only tensors. So a model is compiled for the structure of each sequence or optional input: a
    vector of the ranks of its tensors, or `ABSENT`. Those tensors are then inputs of their own, the parts 0, 1, 2...

    Such an output always has a part "present", and then:

    - nothing more, if it is an optional that is always empty, or a sequence that is;
    - a part "tensor", if it is an optional tensor;
    - its items, if it is a sequence whose length is known;
    - or else "joined", which holds the items stacked; or concatenated, if there are also "axis" and "lengths".
    """
    return f"{name}[{part}]"


def split_kind(kind: str) -> tuple[list[str], str]:
    """A dispatch's kind is a code of the form "QUALIFIER... OPERATION", as in "int8 depthwise conv"."""
    *qualifiers, operation = kind.split(" ")
    return qualifiers, operation


#: Format 1 has no codes. Its texts start in these ways, whatever the compiler says now.
_CODES_IN_FORMAT_1 = {
    "computes a 0 or a -1 that is no size": Code.RESHAPE,
    "got the index {0}": Code.BAD_INDEX,
    "it multiplies by zero": Code.VANISHING_FACTOR,
    "it has no tuned kernel": Code.GENERIC_KERNEL,
    "stored because the next kernel needs another layout": Code.STORED_FOR_LAYOUT,
    "stored because it is needed whole": Code.STORED_WHOLE,
    "stored because a loop stacks whole": Code.STORED_WHOLE,
    "stored because it is an output": Code.STORED_AS_OUTPUT,
    "stored because each output": Code.STORED_AS_OUTPUT,
    "stored because it has several readers": Code.STORED_FOR_READERS,
    "stored because ": Code.STORED,
}


def upgraded(program: ProgramInfo, format_version: int) -> ProgramInfo:
    """Fills in what a program of an older format lacks, so that no other code knows of formats."""
    if format_version < 5:
        for port in program["inputs"]:
            if "room" in port:
                port["room"].setdefault("grows", True)
    if format_version == 1:
        for dispatch in program["dispatches"]:
            dispatch.setdefault("anchors", ())
            dispatch["remark_codes"] = list(map(_code_in_format_1, dispatch["remarks"]))
        for failure in (*program["checks"], *(fault for each in program["dispatches"] for fault in each["faults"])):
            failure["code"] = _code_in_format_1(failure["message"])
    return program


def _code_in_format_1(text: str) -> Code | None:
    code = next((code for start, code in _CODES_IN_FORMAT_1.items() if text.startswith(start)), None)
    return Code.STORED_FOR_UPDATE if code is Code.STORED and text.endswith("changes it in place") else code
