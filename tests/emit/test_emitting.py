"""What LLVM is given and makes, for every target whether or not this machine runs it."""

import ctypes
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln import targets
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT64, DType
from tensorkiln.emit import llvm
from tensorkiln.errors import CompilerError
from tensorkiln.kernel import ADDRESS, Builder, Opcode, Type, math, multiply_add, round_to
from tensorkiln.runtime.linking.linker import LinkedCode, object_platform
from tests.native_targets import is_plain

PLAIN_TARGETS = [target for target in map(targets.named, targets.names()) if is_plain(target)]


def pointer(k, dtype):
    return k.pointer(k.parameter(ADDRESS), dtype)


def everything(target):
    """All that LLVM is known to turn into a call of a library, if it is asked carelessly."""
    k = Builder(target, "everything")
    for dtype in (FLOAT32, FLOAT64):
        data = pointer(k, dtype)
        for lanes in (1, 4):
            x = data.load(0, lanes)
            for mode in ("floor", "ceil", "trunc", "even"):
                x = multiply_add(round_to(x, mode), x, x)
            data.store(0, math.fmod(math.pow(math.sin(x), math.gelu(x)), x).to(UINT64).to(dtype))
        for index in k.loop(k.size(k.parameter())):
            data[index] = 0
    for dtype in DType:
        data = pointer(k, dtype)
        data[1] = data[0] + data[2]
        data.store(4, data.load(0, 4) + data.load(8, 4))
    pointer(k, INT64).atomic("compare_exchange", 0, 1)
    return k.function


@pytest.mark.parametrize("target", PLAIN_TARGETS, ids=lambda target: target.name)
def test_code_calls_nothing_outside_itself(target):
    functions = {"everything": everything(target)}
    assert not re.findall(
        r"^\s+(?:callq?|bl|blr)\s.*|^\s+(?:jmp|b)\s+[^.L\s].*", llvm.assembly(functions, target), re.M
    )
    image = llvm.compile_module(functions, target, optimize=False)
    assert object_platform(image) == (target.architecture, target.system)
    assert b".eh_frame" not in image


@pytest.mark.parametrize(("name", "vectors"), [("avx2", 2), ("avx512", 4), ("aarch64", 4)])
def test_a_register_tile_has_no_spills_or_moves(name, vectors):
    k = Builder(targets.named(name), "tile")
    a, b, out = (pointer(k, FLOAT32) for _ in range(3))
    sums = [[k.variable(0, FLOAT32, lanes=k.width) for _ in range(vectors)] for _ in range(6)]
    for step in k.loop(k.size(k.parameter())):
        weights = [b.load((step * vectors + vector) * k.width, k.width) for vector in range(vectors)]
        for row, cells in enumerate(sums):
            x = a[step * 6 + row]
            for cell, weight in zip(cells, weights, strict=True):
                cell.set(multiply_add(x, weight, cell.get()))
    for place, cell in enumerate(cell for cells in sums for cell in cells):
        out.store(place * k.width, cell.get())

    text = llvm.assembly({"tile": k.function}, k.target)
    loop = re.search(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:jne|b\.ne)\t\1", text, re.M)[2]
    assert len(re.findall(r"vfmadd|fmla", loop)) == 6 * vectors
    assert not re.findall(r"rsp|\[sp|vmov\w+\t%.mm\d+, %.mm|mov\tv", loop)
    assert loop.count("\n") <= 6 * vectors + 6 + vectors + 3


def adder(target, name, amount):
    k = Builder(target, name)
    k.leave(k.parameter() + amount)
    return k.function


def caller(target, *callees):
    k = Builder(target, "caller")
    k.leave(sum(k.call(callee, 1, result=Type(INT64)) for callee in callees))
    return k.function


def test_fingerprints_ignore_names_and_see_into_callees():
    target = targets.host()
    first, same, other = adder(target, "a", 1), adder(target, "b", 1), adder(target, "a", 2)
    for wrap in (lambda function: function, lambda function: caller(target, function)):
        prints = [llvm.fingerprint(wrap(function), target) for function in (first, same, other)]
        assert prints[0] == prints[1] != prints[2]


def test_callees_are_emitted_once_and_names_are_found_in_other_objects():
    target, odd_name = targets.host(), 'plus "ten" é'
    shared = adder(target, "shared", 1)
    functions = {"a": caller(target, shared, odd_name), "b": caller(target, shared, "a")}
    assert llvm.module_text(functions, target).count("define internal") == 1
    other = llvm.compile_module({odd_name: adder(target, "ten", 10)}, target)
    code = LinkedCode([llvm.compile_module(functions, target, optimize=False), other])
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("b"))() == 2 + 2 + 11


def test_kept_text_does_not_keep_its_function_alive():
    function = caller(targets.host(), adder(targets.host(), "a", 1))
    llvm.fingerprint(function, targets.host())
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_threads_compile_at_once():
    def compile_one(amount):
        return llvm.compile_module({"add": adder(targets.host(), "add", amount % 4)}, targets.host())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compile_one, range(16))) == [*map(compile_one, range(4))] * 4


def dot_product(target, name):
    k = Builder(target, "dot")
    sums, bytes_ = pointer(k, INT32), pointer(k, INT8).load(0, 32)
    sums.store(0, k.pure(Opcode.INTRINSIC, Type(INT32, 8), sums.load(0, 8), bytes_, bytes_, detail=name))
    return llvm.assembly({"dot": k.function}, target)


@pytest.mark.parametrize("name", ["avx2-vnni", "avx512-vnni"])
def test_an_intrinsic_that_the_target_has(name):
    assert "vpdpbusd" in dot_product(targets.named(name), "llvm.x86.avx512.vpdpbusd.256")


@pytest.mark.parametrize(
    ("name", "intrinsic", "complaint"),
    [
        ("avx512", "llvm.x86.avx512.vpdpbusd.256", "needs avxvnni or avx512vnni"),
        ("aarch64", "llvm.x86.avx2.pmadd.wd", "needs avx2"),
        ("avx2", "llvm.sin.f32", "is not listed"),
        ("avx2", "llvm.x86.avx2.no.such.thing", "LLVM"),
        ("avx512-vnni", "llvm.x86.avx512.vpdpbusd.512", "LLVM"),
    ],
)
def test_any_other_intrinsic_is_an_error(name, intrinsic, complaint):
    with pytest.raises(CompilerError, match=complaint):
        dot_product(targets.named(name), intrinsic)
