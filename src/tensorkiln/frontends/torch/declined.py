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
from tensorkiln.torch_internals.dispatcher import pytree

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
#: PyTorch's kernels for these are faster. Up to so many elements, they gain less than leaving a region costs.
_MAX_ELEMENTS = 1 << 13
_FFTS = (aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default)
_SLOWER_ON_CPUS = (*_FFTS, aten.grid_sampler_2d_backward.default)
#: Which of their results are vectors whose signs are arbitrary.
_VECTORS: dict[object, tuple[int, ...]] = {aten._linalg_svd.default: (0, 2), aten._linalg_eigh.default: (1,)}


def is_factorization(overload: object) -> bool:
    return overload in _DIRECT or overload in _JACOBI


def declined_reason(node: Node, *, is_on_cpu: bool) -> str | None:
    if is_on_cpu and node.target in _SLOWER_ON_CPUS:
        examples = pytree.tree_leaves([example_of(each) for each in (node, *node.all_input_nodes)])
        if not all(statically_known_true(x.numel() <= _MAX_ELEMENTS) for x in examples if torch.is_tensor(x)):
            return f"is faster in PyTorch if it may have over {_MAX_ELEMENTS:,} elements"
    if is_factorization(node.target):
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
