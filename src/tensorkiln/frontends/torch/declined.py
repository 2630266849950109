"""What we could compile but leave to PyTorch's libraries, wherever falling back is possible.

Our factorisations take one matrix for each task and have no blocking, which wins for small ones only.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.frontends.torch.registry import overloads_named
from tensorkiln.frontends.torch.symbols import example_of, guess_of
from tensorkiln.ops.special import jacobi

aten = torch.ops.aten

_FACTORIZATIONS = """
    _linalg_det _linalg_slogdet _linalg_solve_ex cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex
    linalg_householder_product linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_qr
    linalg_solve_triangular ormqr triangular_solve
"""
_DIRECT = frozenset(overloads_named(_FACTORIZATIONS.split()))
_JACOBI = (aten._linalg_eigh.default, aten._linalg_svd.default, aten.linalg_pinv.atol_rtol_tensor)
#: The longest sides at which we beat LAPACK. Jacobi's method needs a matrix for each lane to win at its second.
_MAX_DIRECT_SIDE, _MAX_JACOBI_SIDE, _MAX_BATCHED_JACOBI_SIDE = 64, 8, 16
#: Our FFT is the slower one, but up to so many elements it loses less than an extra call into a library costs.
_MAX_FFT_ELEMENTS = 1 << 13
#: Which of their results are vectors whose signs are arbitrary.
_VECTORS: dict[object, tuple[int, ...]] = {aten._linalg_svd.default: (0, 2), aten._linalg_eigh.default: (1,)}
_FFTS = (aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default)


def declined_reason(node: Node) -> str | None:
    if node.target in _FFTS:
        signals = example_of(node), example_of(node.all_input_nodes[0])
        if not all(statically_known_true(x.numel() <= _MAX_FFT_ELEMENTS) for x in signals):
            return f"is faster in PyTorch if it may have over {_MAX_FFT_ELEMENTS:,} elements"
    if node.target in _DIRECT or node.target in _JACOBI:
        if _vectors_of(node) and "hides_vectors" not in node.meta:
            return "gives vectors whose signs are LAPACK's choice"
        matrices = [x for x in map(example_of, node.all_input_nodes) if torch.is_tensor(x)]
        side = _MAX_DIRECT_SIDE
        if node.target in _JACOBI:
            is_batched = math.prod(map(guess_of, matrices[0].shape[:-2])) >= jacobi.LANES
            side = _MAX_BATCHED_JACOBI_SIDE if is_batched else _MAX_JACOBI_SIDE
        if not all(statically_known_true(size <= side) for x in matrices for size in x.shape[-2:]):
            return f"is faster in LAPACK for matrices that may have over {side} rows or columns"
    return None


def mark_hidden_vectors(joint: torch.fx.Graph, results: Collection[Node]) -> None:
    """Marks the decompositions whose vectors serve only the gradients of their values, which no sign changes."""
    seen = set(results)
    for node in reversed(joint.nodes):
        if node in seen:
            seen.update(node.all_input_nodes)
        if node.target in _VECTORS and seen.isdisjoint(_vectors_of(node)):
            node.meta["hides_vectors"] = True


def _vectors_of(node: Node) -> list[Node]:
    items = [user for user in node.users if user.target is operator.getitem and user.users]
    return [item for item in items if item.args[1] in _VECTORS.get(node.target, ()) and example_of(item).dim() > 1]
