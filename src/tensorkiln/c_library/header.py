"""A C library's header: the runtime that is the same for every model, and then the tables that describe this one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Field, RunOutcome
from tensorkiln.runtime.artifact.mapped import MappedVariant
from tensorkiln.runtime.artifact.program import PortInfo, ProgramInfo
from tensorkiln.runtime.failures import format_shape, sentence
from tensorkiln.targets import Target, amx
from tensorkiln.targets.features import AMX_STATE, FEATURES, Cpuid, Hwcap

_MAX_AXES = 16

ENTRY_POINTS = {
    abi.RUN: "int64_t {}(int64_t *context);",
    abi.RELEASE: "void {}(int64_t *context);",
    abi.POOL_SHARE: "void {}(int64_t *pool, int64_t *job);",
    abi.POOL_WORK: "void {}(int64_t *worker);",
}
"""In the order of `kiln_layout`."""


def header_text(
    name: str, symbols: Mapping[str, str], target: Target, program: ProgramInfo, weights: MappedVariant
) -> str:
    """`weights` is the file that goes with the header. Its last weight is the context's first image."""
    inputs, outputs = program["inputs"], program["outputs"]
    prototypes = "\n".join(prototype.format(symbols[entry]) for entry, prototype in ENTRY_POINTS.items())
    slots = [(port["address"], port["sizes"], 0) for port in inputs]
    slots += [(port["address"], port["sizes"], port["capacity"]) for port in outputs]
    words = weights.image[: weights.image.size // abi.WORD * abi.WORD].view("<u8")
    *others, image = weights.weights
    return f"""\
/* Written by Tensorkiln for {target.name}. Link with {name}{object_suffix(target)}, and open with {name}.weights.

{_summary("Inputs", inputs)}
{_summary("Outputs", outputs)}*/

#ifndef TENSORKILN_RUNTIME_{abi.VERSION}
#define TENSORKILN_RUNTIME_{abi.VERSION}

{_runtime()}
#endif

#ifndef TENSORKILN_MODEL_{name}
#define TENSORKILN_MODEL_{name}

enum {{ {name.upper()}_INPUTS = {len(inputs)}, {name.upper()}_OUTPUTS = {len(outputs)} }};

#ifdef __cplusplus
extern "C" {{
#endif
{prototypes}
#ifdef __cplusplus
}}
#endif

{_table(f"kiln_port {name}_ports", map(_port, (*inputs, *outputs)))}
{_table(f"kiln_slots {name}_slots", slots)}
{_table(f"kiln_feature {name}_features", [*_features(target), (None, 0, 0, 0, 0, 0)])}
{_table(f"kiln_message {name}_messages", [*_messages(program), (0, 0, 0, None)])}
{_table(f"int64_t {name}_offsets", (span.offset for span in weights.weights))}
static const struct kiln_layout {name}_layout = {{
    {", ".join(symbols[entry] for entry in ENTRY_POINTS)},
    "{target.name}", {name}_features, {name}_slots, {name}_messages,
    {weights.image.size}, UINT64_C({words.sum(dtype=np.uint64)}),
    {name}_offsets, {len(others)}, {program["weights"]}, {image.nbytes},
}};

/* What `kiln_open` takes. */
static inline const kiln_program *{name}_program(void) {{
    static const kiln_program program = {{
        {len(inputs)}, {len(outputs)}, {name}_ports, {name}_ports + {len(inputs)}, &{name}_layout,
    }};
    return &program;
}}

#endif
"""


def object_suffix(target: Target) -> str:
    return ".obj" if target.system == "windows" else ".o"


def check_ports(program: ProgramInfo) -> None:
    for port in (*program["inputs"], *program["outputs"]):
        if len(port["shape"]) > _MAX_AXES:
            raise UnsupportedError(f"'{port['name']}' has more than the {_MAX_AXES} axes that a C library allows.")


def _runtime() -> str:
    *parts, runtime = (
        (resources.files(__package__) / f"{part}.h").read_text()
        for part in ("interface", "system", "features", "cores", "runtime")
    )
    constants = {"KILN_MAX_THREADS": abi.MAX_THREADS} | {
        f"KILN_{layout.__name__.upper()}_{word.name}": word.value
        for layout in (Field, abi.PoolHeader, abi.Worker, abi.Team, abi.Place)
        for word in layout
    }
    used = "".join(f"    {constant} = {value},\n" for constant, value in constants.items() if constant in runtime)
    return "\n".join([_amx_trial(), *parts, f"enum {{\n{used}}};\n", runtime])


def _amx_trial() -> str:
    numbers = {
        "STATE": [AMX_STATE],
        "CONFIGURATION": amx.CONFIGURATION,
        "TRIAL": amx.TRIAL,
        "OPERAND": [amx.TRIAL_OPERAND],
        "RESULTS": amx.TRIAL_RESULTS,
    }
    return "".join(f"#define KILN_AMX_{name} {', '.join(map(str, each))}\n" for name, each in numbers.items())


def _features(target: Target) -> Iterator[tuple[object, ...]]:
    """Each as a `kiln_feature`."""
    for name, (test, _) in FEATURES.items():
        if target.has(name) and isinstance(test, Cpuid):
            yield name, *test
        elif target.has(name) and isinstance(test, Hwcap):
            yield test.macos if target.system == "macos" else name, test.entry, test.windows, 0, test.bit, 0


def _summary(title: str, ports: Sequence[PortInfo]) -> str:
    lines = (f"{_literal(port['name'])} {port['dtype']} {tuple(port['shape'])!a}" for port in ports)
    # Names come from the model's file, and must not be able to end the comment.
    return f"   {title}:\n" + "".join(f"     {line}\n" for line in lines).replace("*", "_").replace("??", "?_")


def _port(port: PortInfo) -> tuple[object, ...]:
    shape = [size if isinstance(size, int) else -1 for size in port["shape"]]
    return port["name"], port["dtype"], DType.of(port["dtype"]).itemsize, len(shape), tuple(shape or [0])


def _messages(program: ProgramInfo) -> Iterator[tuple[int, int, int, str]]:
    def say(origins: Sequence[str], message: str, slots: Sequence[int]) -> str:
        return sentence(list(map(_plain, origins)), _plain(message), list(map(_word, slots)))

    for number, port in enumerate(program["inputs"]):
        given = format_shape([_word(port["sizes"] + axis) for axis in range(len(port["shape"]))])
        taken = _plain(format_shape(port["shape"]))
        text = f"input '{_plain(port['name'])}' has shape {given}, but the model takes {taken}."
        yield RunOutcome.BAD_INPUT, number, 0, text
    for number, check in enumerate(program["checks"]):
        yield RunOutcome.FAILED_CHECK, number, 0, say(check["origins"], check["message"], check["sizes"])
    for number, dispatch in enumerate(program["dispatches"]):
        for place, fault in enumerate(dispatch["faults"], start=1):
            text = say(fault["origins"] or dispatch["origins"], fault["message"], [Field.BAD_VALUE, *fault["sizes"]])
            yield RunOutcome.FAULT, number, place, text


def _word(slot: int) -> str:
    """What `kiln_format_message` replaces with a word of the context."""
    return f"\1{slot:d};"


def _plain(text: str) -> str:
    return text.replace("\1", " ")


def _table(declaration: str, rows: Iterable[object]) -> str:
    return f"static const {declaration}[] = {{\n" + "".join(f"    {_literal(row)},\n" for row in rows) + "};"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, str):
        # A question mark could start a trigraph.
        letters = (
            chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
            for byte in value.encode(errors="replace")
        )
        return f'"{"".join(letters)}"'
    return "NULL" if value is None else f"{value:d}"
