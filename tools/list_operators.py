"""Writes docs/operators.md from the table of converters: `python -m tools.list_operators`."""

from collections.abc import Iterable
from pathlib import Path
from textwrap import fill

from onnx import defs

from tensorkiln.frontends.onnx.control.string_operators import MOVERS, OTHERS
from tensorkiln.frontends.onnx.registry import converters

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
SUPPLYING = '''## Supplying an operator

One missing operator need not cost the model. Write it as an ONNX function of other operators, and add that to the
model. It is inlined, so it fuses with its neighbours and runs on every device. The error prints the outline, with the
node's domain, attributes, inputs and outputs:

```python
model = onnx.load("custom.onnx", load_external_data=False)
model.functions.append(
    onnx.parser.parse_function("""
        <domain: "com.example", opset_import: ["": 21]>
        SoftClip <limit: float = 1.0> (x) => (y) {
            number = Constant <value_float: float = @limit> ()
            bound = CastLike(number, x)
            scaled = Div(x, bound)
            bent = Tanh(scaled)
            y = Mul(bent, bound)
        }""")
)
onnx.save(model, "supplied.onnx")  # beside the original, where its external data lies
y = kiln.compile("supplied.onnx")(x)
```

- The domain may be your own, `com.microsoft`, or `""` for a standard operator.
- `@limit` is the node's attribute. Where a node has none, the function's default counts, and then the standard's.
- The function's opset need not be the model's. It may call other functions, and hold `If` and `Loop`.
- A function takes the place of an operator that Tensorkiln has, so it also gets you past the [limits](#limits).'''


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
            "every type of number except complex ones and 6-bit floats. "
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
        "## Strings",
        fill(
            "A tensor of strings may be an input, an output or a constant, but no part of a sequence, and no result of "
            "`If`, `Loop` or `Scan`. `Cast` reads numbers from strings, but spells none. These operators take strings, "
            "or the maps that go with them:",
            120,
        ),
        _names(key for key, each in table.items() if each.takes_strings or key[1] in (*MOVERS, *OTHERS)),
        "## Limits",
        "\n".join(["| Operator | Limit |", "|---|---|", *limits]),
        "## Not supported",
        "A model that needs any of these raises one `UnsupportedError`, which lists all that it needs.",
        _names(others.keys() - defined),
        SUPPLYING,
    ]
    return "\n\n".join(sections) + "\n"


def _name(key: tuple[str, str]) -> str:
    return ".".join(filter(None, key))


def _names(keys: Iterable[tuple[str, str]]) -> str:
    return fill(", ".join(map(_name, sorted(keys))), 120)


if __name__ == "__main__":
    PAGE.write_text(page())
