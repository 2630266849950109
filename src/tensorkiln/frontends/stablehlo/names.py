"""Which of a function's arguments and results are the model's inputs and outputs, and what they are called."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.stablehlo.exported import Interface
from tensorkiln.frontends.stablehlo.module import Function

#: JAX wraps a polymorphic function in another, which does not repeat its arguments' names.
_WRAPPED = "_wrapped_jax_export_main"


def fed_arguments(entry: Function, interface: Interface | None) -> dict[int, int]:
    """For each input that the function takes, by its number, the position of the argument."""
    positions = []
    for position, type in enumerate(entry.body.types):
        if type.startswith("tuple<"):
            raise UnsupportedError(
                "the model takes a tuple, which is not supported. Export it with separate arguments."
            )
        is_platform = interface and entry.attribute("arg", position, "jax.global_constant") == "_platform_index"
        if type != "!stablehlo.token" and not is_platform and not entry.attribute("arg", position, "jax.token"):
            positions.append(position)
    kept = interface.kept if interface else range(len(positions))
    if len(kept) != len(positions):
        raise ModelError(f"the model has {len(kept)} inputs for a function of {len(positions)} arguments.")
    return dict(zip(kept, positions, strict=True))


def input_names(functions: Mapping[str, Function], entry: Function, interface: Interface | None) -> list[str]:
    if interface and interface.input_names:
        return distinct(interface.input_names, "input")
    located = dict(zip(entry.body.arguments, entry.names, strict=True))
    for operation in entry.body.operations:
        if operation.attributes.get("callee") == _WRAPPED and _WRAPPED in functions:
            located |= zip(operation.operands, functions[_WRAPPED].names, strict=False)
    fed = fed_arguments(entry, interface)
    names = {i: saved_name(entry, "arg", at) or dotted(located[entry.body.arguments[at]]) for i, at in fed.items()}
    return distinct([names.get(i, "") for i in range(len(interface.inputs if interface else fed))], "input")


def saved_name(entry: Function, side: str, position: int) -> str:
    """The name that JAX, TensorFlow or IREE has left in an attribute."""
    for attribute in "jax.result_info", "jax.arg_info", "tf_saved_model.index_path", "ml_program.identifier":
        if name := entry.attribute(side, position, attribute):
            text = ".".join(map(str, name)) if isinstance(name, list) else str(name)
            return dotted(text.removeprefix("result") if attribute == "jax.result_info" else text)
    return ""


def dotted(path: str) -> str:
    """JAX's `params['dense'][0]` as `params.dense.0`."""
    return re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", path).removeprefix(".")


def distinct(names: Sequence[str], stem: str) -> list[str]:
    """As in "logits" or "past.0.key". What has no name of its own is "output", or "output_0" and so on."""
    if len(names) == 1 and not names[0]:
        return [stem]
    given = [f"{stem}_{name or i}" if not name or name[0].isdigit() else name for i, name in enumerate(names)]
    return given if len(set(given)) == len(given) else [f"{stem}_{i}" for i in range(len(names))]
