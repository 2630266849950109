"""Writes docs/operators.md from the table of converters: `python -m tools.list_operators`."""

from collections.abc import Iterable
from pathlib import Path
from textwrap import fill

from onnx import defs

from tensorkiln.frontends.onnx.registry import converters

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"


def page() -> str:
    table = converters()
    schemas = {(schema.domain, schema.name): schema for schema in defs.get_all_schemas()}
    others = {key: schema for key, schema in schemas.items() if key not in table}
    defined = [key for key, schema in others.items() if schema.has_function or schema.has_context_dependent_function]
    domains = sorted({domain for domain, _ in table})
    sections = [
        "# ONNX operators",
        "<!-- Written by `python -m tools.list_operators`. -->",
        fill(
            f"Each operator works in every opset from 7 to {defs.onnx_opset_version()}, with dynamic sizes, and with "
            "every element type except strings, complex numbers and 6-bit floats. "
            "[Models](models.md) has the limits that apply to all of them.",
            120,
        ),
    ]
    for domain in domains:
        sections += [
            f"## {f'`{domain}`' if domain else 'Standard operators'}",
            _names(("", name) for own, name in table if own == domain),
        ]
    limits = (f"| {_name(key)} | {table[key].limits} |" for key in sorted(table) if table[key].limits)
    sections += [
        "## Compiled from their definitions",
        "The standard defines these by other operators, and Tensorkiln compiles that definition.",
        _names(defined),
        "## Limits",
        "\n".join(["| Operator | Limit |", "|---|---|", *limits]),
        "## Not supported",
        "A model that needs any of these raises one `UnsupportedError`, which lists all that it needs.",
        _names(others.keys() - defined),
    ]
    return "\n\n".join(sections) + "\n"


def _name(key: tuple[str, str]) -> str:
    return ".".join(filter(None, key))


def _names(keys: Iterable[tuple[str, str]]) -> str:
    return fill(", ".join(map(_name, sorted(keys))), 120)


if __name__ == "__main__":
    PAGE.write_text(page())
