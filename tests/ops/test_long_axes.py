"""Positions past 2**31. Most long axes here are a sum of a column and a row, and never stored."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import parse

COLUMN, ROW = np.zeros((2**16 + 1, 1), np.int8), np.zeros((1, 2**15), np.int8)
COLUMN[-1], ROW[0, -3] = 1, 1
PEAK = COLUMN.size * ROW.size - 3


def flattened(result, nodes, device="cpu", dtype="int8"):
    text = f"""({dtype}[n, 1] column, {dtype}[1, m] row) => ({result} y) {{
        sums = Add(column, row)
        shape = Constant<value_ints = [-1]>()
        flat = Reshape(sums, shape)
        {nodes}
    }}"""
    arrays = (x.astype("float32" if dtype == "float" else dtype) for x in (COLUMN, ROW))
    return kiln.compile(parse(text), device=device)(*arrays)


@pytest.mark.extended
def test_argmax(monkeypatch):
    monkeypatch.delenv("TENSORKILN_DEBUG")  # It would copy the input.
    x = np.zeros((COLUMN.size, ROW.size), np.int8)  # Pages that are never written take no memory.
    x.flat[PEAK] = 1
    nodes = "shape = Constant<value_ints = [-1]>() flat = Reshape(x, shape) y = ArgMax(flat)"
    assert kiln.compile(parse(f"(int8[n, m] x) => (int64[1] y) {{ {nodes} }}"))(x) == PEAK


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(PEAK - 1, PEAK + 2, [1, 2, 1]), (PEAK, 2**63 - 1, [2, 1, 1]), (-2, 2**31 - 1, [1, 1])],
)
def test_slice(start, end, expected):
    bounds = f"starts = Constant<value_ints = [{start}]>() ends = Constant<value_ints = [{end}]>()"
    assert flattened("int8[k]", f"{bounds} y = Slice(flat, starts, ends)").tolist() == expected


GATHER = f"places = Constant<value_ints = [{PEAK}, 0, 5, -3]>() y = Gather(flat, places)"


def test_gather():
    assert flattened("int8[4]", GATHER).tolist() == [2, 0, 0, 2]


def test_interpolation_is_refused():
    nodes = 'sizes = Constant<value_ints = [4]>() y = Resize<mode = "linear">(flat, , , sizes)'
    with pytest.raises(kiln.InputError, match="cannot interpolate along an axis of size 2147516416"):
        flattened("float[4]", nodes, dtype="float")


@pytest.mark.parametrize(("result", "nodes"), [("int8[4]", GATHER), ("int8[1, 1]", "y = ReduceMax(sums)")])
def test_opencl_refuses_what_its_indices_cannot_hold(result, nodes):
    with pytest.raises(kiln.InputError, match="indexes 2147516416 elements as one axis"):
        flattened(result, nodes, "opencl")
