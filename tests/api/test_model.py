import array
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.api.specialize import Specializer
from tensorkiln.dtypes import BFLOAT16, BOOL, INT64, UINT8
from tensorkiln.host.program import Check
from tensorkiln.options import RuntimeConfig
from tensorkiln.sizes import equals
from tests.host.handmade import artifact, chain, elementwise, launch, like, model, program, size, tensor

pytestmark = pytest.mark.usefixtures("either_mode")

A = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def pair():
    a, b = tensor("a", size("rows"), 3), tensor("bé b", size("other"), 3)
    total, same = like("total", a), like("same", a)
    steps = [
        elementwise(lambda p, q: p + q, total, a, b),
        Check(equals(a.shape[0], b.shape[0]), "needs {0} and {1} to agree", (a.shape[0], b.shape[0]), ("/Add",)),
        elementwise(lambda p: p * 1, same, a),
    ]
    return model([a, b], [total, same], steps)


def identity(dtype):
    x = tensor("x", size("n"), dtype=dtype)
    y = like("y", x)
    return model([x], [y], [elementwise(lambda a: a, y, x)])


def test_describes_itself_and_keeps_that_when_saved(pair, tmp_path):
    pair.save(tmp_path / "a pair é.kiln")
    for each in (pair, kiln.load(tmp_path / "a pair é.kiln")):
        assert [(port.name, port.dtype, port.shape) for port in each.inputs] == [
            ("a", np.float32, ("rows", 3)),
            ("bé b", np.float32, ("other", 3)),
        ]
        assert each.metadata == {"author": "tests"}
        assert list(each.run({"bé b": A, "a": A})) == [port.name for port in each.outputs] == ["total", "same"]
        assert_array_equal(each(A, **{"bé b": -2 * A}), (-A, A))


def test_the_caller_owns_each_output(pair):
    inputs = [A + step for step in range(3)]
    results = [pair(each, each) for each in inputs]
    for (total, same), given, step in zip(results, inputs, range(3), strict=True):
        same[:] = -1
        assert_array_equal(given, A + step)
        assert_array_equal(total, 2 * given)


class Wrapped:
    def __array__(self, dtype=None, copy=None):
        return A


class Packed:
    def __dlpack__(self, **options):
        return np.asfortranarray(A).__dlpack__(**options)

    def __dlpack_device__(self):
        return A.__dlpack_device__()


def test_takes_inputs_in_any_form(pair):
    unaligned = np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(A.shape)
    strided = [np.repeat(A, 2, 1)[:, ::2], A[::-1].copy()[::-1], np.asfortranarray(A)]
    foreign = [Wrapped(), Packed(), memoryview(A), np.ma.array(A), A.tolist(), A.astype(int).tolist(), tuple(A)]
    for form in [A, A.astype(">f4"), unaligned, *strided, *foreign]:
        assert_array_equal(pair(form, np.broadcast_to(np.float32(1), A.shape))[0], A + 1)


def test_python_numbers_take_the_declared_type_if_they_fit():
    assert identity(INT64)([2**63 - 1, True]).tolist() == [2**63 - 1, 1]
    assert identity(INT64)(array.array("q", [4])).tolist() == [4]
    assert identity(BOOL)([1, 0]).tolist() == [True, False]
    assert identity(BFLOAT16)([1.5]).dtype == ml_dtypes.bfloat16
    for dtype, values in {
        INT64: [0.5, 2**63, 2**70, np.nan],
        UINT8: [256, -1],
        BOOL: [2],
        BFLOAT16: [1e300, "1"],
    }.items():
        same = identity(dtype)
        for value in values:
            with pytest.raises(kiln.InputError, match="input 'x'"):
                same([value])


def test_scalars_stay_scalars():
    x, y = tensor("x"), tensor("y")
    double = model([x], [y], [elementwise(lambda a: a * 2, y, x)])
    for form in (2, 2.0, np.float64(2), np.array(2, ">f4")):
        assert (double(form).shape, double(form)) == ((), 4)


def test_bad_inputs_are_named_and_do_no_harm(pair):
    for given, message in [
        (A.astype(np.float64), "input 'a' has type float64, but the model takes float32"),
        (A.astype(object), "input 'a' has type object"),
        (A[0], "input 'a' has shape (3,), of rank 1, but the model takes (rows, 3), of rank 2"),
        (A.T, "input 'a' has shape (3, 4), but the model takes (rows, 3).\nIts second size must be 3."),
        (A[:2], "input 'a' has shape (2, 3), but 'bé b' has (4, 3).\nNode '/Add' needs 2 and 4 to agree."),
        ([[1], [1, 2]], "input 'a' cannot be made into an array"),
        (None, "input 'a' (float32, (rows, 3)) must be an array, a list or a number, but it is of type NoneType"),
        ("a.npy", "of type str"),
    ]:
        for _ in range(2):
            with pytest.raises(kiln.InputError, match=re.escape(message)):
                pair(given, A)
        assert_array_equal(pair(A, A)[0], 2 * A)


def test_an_axis_may_not_be_too_long():
    x = tensor("x", size("n"), 0)
    with pytest.raises(kiln.InputError, match="first size must be at most 2147483647"):
        model([x], [], [])(np.empty((2**31, 0), np.float32))


def test_bad_names_are_named(pair):
    feeds = {"a": A, "bé b": A}
    for attempt, message in [
        (lambda: pair.run({"a": A}), "input 'bé b' (float32, (other, 3)) is missing"),
        (lambda: pair.run({"a": A, "be b": A}), "no input 'be b'. Did you mean 'bé b'?"),
        (lambda: pair.run(feeds | {3: A}), "no input 3"),
        (lambda: pair.run([A, A]), "must be a dict by name"),
        (lambda: pair(A, A, A), "gave 3 inputs, but the model takes 2"),
        (lambda: pair(A, a=A), "both by position and by name"),
        (lambda: pair.run(feeds, outputs=["sum"]), "no output 'sum'"),
        (lambda: pair.run(feeds, outputs="total"), "outputs must be a list"),
        (lambda: pair.run(feeds, out={"sum": A}), "no output 'sum'"),
        (lambda: pair.run(feeds, out={"same": A[:2].copy()}), "has shape (2, 3), but for these inputs"),
        (lambda: pair.run(feeds, out={"same": A.astype(int)}), "out['same'] has type int64"),
        (lambda: pair.run(feeds, out={"same": np.broadcast_to(A, A.shape)}), "read-only"),
        (lambda: pair.run(feeds, out={"same": A, "total": A}), "share memory"),
    ]:
        with pytest.raises(kiln.InputError, match=re.escape(message)):
            attempt()


def test_gives_some_outputs_and_fills_the_callers_arrays(pair):
    assert list(pair.run({"a": A, "bé b": A}, outputs=["same"])) == ["same"]
    a = A.copy()
    for destination in (np.empty_like(A), np.empty((3, 4), np.float32).T, a):
        results = pair.run({"a": a, "bé b": A}, out={"total": destination})
        assert results["total"] is destination
        assert_array_equal(list(results.values()), [2 * A, A])
    assert_array_equal(pair(A, A), [2 * A, A])


def test_a_weight_as_an_output_is_a_copy():
    weight = tensor("w", 2)
    constant = model([], [weight], [], [(weight, [1, 2])])
    constant()[:] = 0
    assert constant().tolist() == [1, 2]


def test_a_kernels_fault_becomes_an_error():
    x = tensor("x", size("n"), dtype=INT64)
    y = like("y", x)

    def look_up(k, indices, out):
        (task,) = k.parallel(x.shape[0])
        k.report(indices[task] < 0, indices[task], "got {0}, below zero")
        k.report(indices[task] >= x.shape[0], indices[task], "got the index {0}, but has only {1} rows", x.shape[0])
        out[task] = task

    gather = model([x], [y], [launch("gather", look_up, [x], [y])])
    with pytest.raises(kiln.InputError, match=re.escape("Node 'gather' got the index 7, but has only 3 rows.")):
        gather([0, 7, 1])
    assert gather([0, 1]).tolist() == [0, 1]


def test_a_model_for_another_machine_is_saved_but_not_run(tmp_path):
    other = targets.named("aarch64" if targets.host().architecture == "x86-64" else "avx2")
    foreign = kiln.Model(Specializer(artifact(program(*chain()), other), RuntimeConfig()))
    foreign.save(tmp_path / "foreign.kiln")
    with pytest.raises(kiln.ArtifactError, match="cannot run that"):
        foreign([1])
