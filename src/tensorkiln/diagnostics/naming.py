"""What to call a dispatch, which may hold dozens of source nodes."""

from __future__ import annotations

import re

from tensorkiln.runtime.artifact.program import DispatchInfo, split_kind

#: Exporters name a node after its operator, which shows the one that gave a kernel its kind.
_NODE_PATTERNS = {
    "attention": "softmax|attention[^/]*$",
    "matmul": "(matmul|gemm|linear|conv|einsum|dot_general)[^/]*$",
    "gemv": "(matmul|gemm|linear|conv|einsum|dot_general)[^/]*$",
    "conv": "(conv|depthwise)[^/]*$",
    "norm": "(norm|div)[^/]*$",
    "reduce": "(reduce|pool|mean|sum)[^/]*$",
}


def principal_node(description: DispatchInfo) -> str:
    """The source node that stands for a dispatch: the one that does its main work, or else the one that ends it."""
    origins, anchors, (_, kind) = description["origins"], description["anchors"], split_kind(description["kind"])
    pattern = re.compile(_NODE_PATTERNS.get(kind, f"{re.escape(kind)}[^/]*$"), re.IGNORECASE)
    if not origins:
        return next((tensor["name"] for tensor in description["writes"] if tensor["name"]), description["name"])
    return next(filter(pattern.search, [*anchors, *origins]), (anchors or origins)[-1])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")
