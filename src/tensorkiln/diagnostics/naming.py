"""What to call a dispatch, which may hold dozens of source nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorkiln.runtime.artifact.format import Json

#: Exporters name a node after its operator, which shows the one that gave a kernel its kind.
_TELLTALES = {
    "attention": "softmax|attention[^/]*$",
    "matmul": "(matmul|gemm|linear|conv|einsum)[^/]*$",
    "norm": "(norm|div)[^/]*$",
    "reduce": "(reduce|pool|mean|sum)[^/]*$",
}


def principal_node(description: Json) -> str:
    """The source node that stands for a dispatch: the one that does its main work, or else the one that ends it."""
    origins: Sequence[str] = description["origins"]
    kind = description["kind"].rpartition(" ")[2]
    telltale = re.compile(_TELLTALES.get(kind, f"{re.escape(kind)}[^/]*$"), re.IGNORECASE)
    if not origins:
        return str(next((tensor["name"] for tensor in description["writes"] if tensor["name"]), description["name"]))
    anchors: Sequence[str] = description.get("anchors", ())
    return next(filter(telltale.search, [*anchors, *origins]), (anchors or origins)[-1])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")
