"""JAX's random number generator. Inlined, its rounds are too long a chain for one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import INT32, INT64, UINT32
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.stablehlo.module import type_of
from tensorkiln.frontends.stablehlo.translation import Call, Value, tensors_in
from tensorkiln.graph import Graph, building
from tensorkiln.ops.special.random import Threefry, threefry

_SAMPLE = np.array([[0x13198A2E], [0x03707344], [0x243F6A88], [0x85A308D3]], np.uint32)


def as_threefry(call: Call, arguments: Sequence[Value]) -> list[Value] | None:
    """The results of a call, if the function is Threefry-2x32. Any dynamic sizes come before its four words."""
    name, tensors = call["callee"], tensors_in(arguments)
    if not name.startswith("threefry2x32") or [x.dtype for x in tensors[-4:]] != [UINT32] * 4 or call.frame.is_mapped:
        return None
    known = call.frame.translation.generators
    if name not in known:
        known[name] = len(tensors) == len(arguments) and _gives_known_answer(call, name)
    if not known[name]:
        return None
    words = ops.broadcast(*tensors[-4:])
    return [ops.apply(Threefry(word), *words) for word in range(2)]


def _gives_known_answer(call: Call, name: str) -> bool:
    """A name proves nothing, but a hash that agrees on 64 bits is the same one."""
    types = [type for type in map(type_of, call.function(name).types) if type]
    if not all(type.dtype in (INT32, INT64) and not type.shape for type in types[:-4]):
        return False
    numbers = [1] * (len(types) - 4) + _SAMPLE[:, 0].tolist()
    try:
        with building(Graph()):
            shapes = ([1 if size is None else size for size in type.shape] for type in types)
            samples = [ops.full(*each) for each in zip(shapes, numbers, (type.dtype for type in types), strict=True)]
            results = tensors_in(call.inline(name, samples))
            if len(results) != 2 or not all(x.is_constant and x.count != 0 for x in results):
                return False
            found = [ops.value_of(x).flat[:1] for x in results]
    except (ModelError, UnsupportedError):
        return False
    return np.array_equal(found, threefry(tuple(_SAMPLE[:2]), tuple(_SAMPLE[2:])))
