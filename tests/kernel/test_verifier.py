import textwrap

import pytest

from tensorkiln import targets
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.emit import llvm
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import ADDRESS, Builder, Opcode, Type
from tensorkiln.kernel.printer import format_function
from tensorkiln.kernel.verifier import verify


def start():
    k = Builder(targets.named("avx2"), "example")
    return k, k.pointer(k.parameter(ADDRESS), FLOAT32)


def leaks_from_a_loop(k, data):
    for index in k.loop(4):
        x = data[index]
    data[0] = x


def mixes_types(k, data):
    data[0] = k.pure(Opcode.ADD, Type(FLOAT32), data[0], k.value(1, INT32))


def masks_with_too_few_lanes(k, data):
    with k.vector(8), k.when(data.load(0, 4) > 0):
        data[k.lane.size] = 1


def loops_on_a_float(k, data):
    with k.repeat(lambda: data[0]):
        data[0] = 0


def calls_with_the_wrong_type(k, data):
    k.call(start()[0].function, 1)


def calls_a_faulty_function(k, data):
    callee, its_data = start()
    mixes_types(callee, its_data)
    k.call(callee.function, data)


def returns_two_types(k, data):
    k.leave(data[0])
    k.leave(1)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (leaks_from_a_loop, "operand 1 is not defined before it"),
        (mixes_types, r"cannot make float32 from \(float32, int32\)"),
        (masks_with_too_few_lanes, "float32x8, boolx4"),
        (loops_on_a_float, "a loop's condition, which must be of type bool"),
        (calls_with_the_wrong_type, r"call\[example\]\(1\)"),
        (calls_a_faulty_function, "float32, int32"),
        (returns_two_types, "`return v"),
    ],
)
def test_faults_are_found(build, complaint):
    k, data = start()
    build(k, data)
    with pytest.raises(CompilerError, match=complaint):
        verify(k.function)


@pytest.mark.parametrize("build", [masks_with_too_few_lanes, loops_on_a_float, returns_two_types])
def test_the_emitter_survives_what_was_not_verified(build):
    k, data = start()
    build(k, data)
    with pytest.raises(CompilerError):
        llvm.compile_module({"example": k.function}, k.target)


def test_printing():
    k, data = start()
    total = k.variable(0, FLOAT32)
    for index in k.loop(4):
        x = data[index]
        _ = x * x
        with k.when(x > 0):
            total.set(total.get() + x)
    k.leave(total.get())
    expected = """\
        def example(p0: address) -> float32:
            cell1: float32
            cell1 = 0.0
            for i2 in range(0, 4):
                v3: address = p0 + i2 * 4
                v4: float32 = load(v3)
                v5: bool = 0.0 < v4
                if v5:
                    v6: float32 = cell1
                    v7: float32 = v6 + v4
                    cell1 = v7
            v8: float32 = cell1
            return v8"""
    assert format_function(k.function) == textwrap.dedent(expected)
