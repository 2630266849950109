"""Operators whose algorithm depends on their sizes or on their tables, on each side of that choice."""

import numpy as np
import pytest
from onnx import numpy_helper

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.ops.special.lookup import SearchSorted
from tests.library.networks import TARGETS, Compiled
from tests.ops.single_node import Fed, Single, integers, normal, random, whole
from tests.ops.test_signals import pairs

on_each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@pytest.mark.parametrize(
    "keys",
    [
        np.arange(-50, 500, 7),
        np.array([2**63 - 1, 2**63 - 3]),
        np.array([-(2**63), 0, 2**63 - 1, 0]),
        np.arange(3000) ** 5,
        np.array([-0.0, np.nan, np.inf, 1e-40, 2.5, 2.5], np.float32),
    ],
    ids=["dense", "highest", "extremes", "hashed", "floats"],
)
@pytest.mark.on_opencl_too
def test_lookup(keys):
    extremes = [-(2**63), 2**63 - 1] if keys.dtype.kind == "i" else [-np.nan, -np.inf]
    wanted = np.concatenate([keys, keys - 1, np.array([0, *extremes], keys.dtype)])
    table = {"nan" if key != key else key: place for place, key in enumerate(keys.tolist())}
    expected = np.array([table.get("nan" if key != key else key, -1) for key in wanted.tolist()])
    columns = {"keys_tensor": numpy_helper.from_array(keys), "values_int64s": range(len(keys))}
    Single("LabelEncoder", Fed(wanted), domain="ai.onnx.ml", opset=4, **columns).check(expected=[expected])


@on_each_target
def test_binary_search(target):
    compiled = Compiled(lambda table, marks: ops.apply(SearchSorted(), table, marks), (2, "n"), (2, "m"), target=target)
    for length in (0, 1, 2, 7, 8, 1000):
        table = np.sort(integers(0, 9, 2, length, dtype=np.float32))
        compiled.check(table, integers(-1, 10, 2, 37, dtype=np.float32), tolerance=0)


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "pad"),
    [(3, 1, 1, 1), (4, 4, 1, 0), (5, 2, 1, 2), (2, 3, 1, 0), (3, 2, 2, 1), (4, 3, 2, 0)],
)
@pytest.mark.on_opencl_too
def test_col2im(size, stride, dilation, pad):
    space = np.array([12, 40])
    outputs = (space + 2 * pad - (size - 1) * dilation - 1) // stride + 1
    patches = normal(2, 3 * size * size, outputs.prod())
    windows = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    Single("Col2Im", Fed(patches), space, np.array([size] * 2), **windows).check(oracle=Single.by_standard)
    Single("Col2Im", Fed(patches), whole(space), whole([size] * 2), **windows).check(oracle=Single.by_standard)


@pytest.mark.on_opencl_too
def test_transforms_of_powers_of_two_around_a_vector():
    transform = Single("DFT", Fed(normal(1, 1, 2), [2]))
    for length in (4, 8, 16, 32, 64, 4096):
        x = normal(2, length, 2)
        transform.check(x, expected=pairs(np.fft.fft(x @ np.array([1, 1j]))), tolerance=2e-6)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.on_opencl_too
def test_scans(exclusive, reverse):
    scan = Single("CumSum", Fed(normal(2, 5, 131)), np.array(1), exclusive=exclusive, reverse=reverse).check()
    scan.check(normal(2, 0, 3)).check(normal(1, 1, 1))


def test_einsum_never_takes_a_needless_outer_product():
    shapes = (3, 1 << 11), (1 << 11, 5), (1 << 11, 1 << 11)
    arrays = [normal(*shape) for shape in shapes]
    contraction = Single("Einsum", *map(Fed, arrays), equation="ij,kl,jk->il")
    contraction.check(expected=[arrays[0] @ arrays[2] @ arrays[1]])


def test_depthwise_with_several_filters_for_each_channel():
    Single("Conv", Fed(normal(2, 5, 9, 11), [1]), normal(15, 1, 3, 3), group=5, pads=[1] * 4).check()


@on_each_target
@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_division_is_exact(target, name):
    dtype, limits = DType.of(name), np.iinfo(name)
    numbers = random.integers(limits.min, limits.max, (2, 4000), name, endpoint=True)
    a, b = numbers >> random.integers(0, dtype.bits, numbers.shape).astype(name)
    a[:1000] = a[:1000] // np.maximum(b[:1000], 1) * b[:1000] - 1
    a[-2:], b[-2:] = limits.min, np.array([-1, 0]).astype(name)
    a[1000:2000] >>= 12 if dtype.bits == 64 else 0
    compiled = Compiled(lambda a, b: (ops.divide(a, b), ops.divide(a, 7)), *[(dtype, ("n",))] * 2, target=target)
    for result, divisors in zip(compiled.model(a, b), (b, np.full_like(b, 7)), strict=True):
        operands = zip(a.tolist(), divisors.tolist(), strict=True)
        expected = [y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) % 2**dtype.bits for x, y in operands]
        assert result.view(dtype.raw.numpy).tolist() == expected


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_top_k_selects_before_it_sorts(dtype):
    x = np.stack([np.round(30 * normal(3000)), np.zeros(3000), normal(3000) * 1e15]).astype(dtype)
    top = Single("TopK", Fed(x), whole([1]), outputs=2)
    for count in (100, 1244, 1245):
        order = np.argsort(-x, kind="stable")[:, :count]
        top.check(x, [count], expected=[np.take_along_axis(x, order, 1), order], tolerance=0)
