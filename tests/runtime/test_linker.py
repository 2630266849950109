"""Linking objects into this process."""

import ctypes
import multiprocessing
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

from tensorkiln import targets
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.linking import coff
from tensorkiln.runtime.linking.linker import LinkedCode, release_llvm_pages

CALLER = "declare float @callee(float)\ndefine float @caller(float %x) {%y = call float @callee(float %x) ret float %y}"
CALLEE = "define float @callee(float %x) {%y = frem float %x, 3.0 ret float %y}"
TABLE = """@table = internal constant [3 x i32] [i32 10, i32 20, i32 30]
define i32 @third(i64 %index) {
  %start = call ptr asm "", "=r,0"(ptr getelementptr (i8, ptr @table, i64 OFFSET))
  %element = getelementptr i8, ptr %start, i64 %index
  %value = load i32, ptr %element
  ret i32 %value
}"""
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)


def assemble(text, target=None):
    target = target or targets.host()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(reloc="pic", codemodel="small")
    return machine.emit_object(llvm.parse_assembly(text))


def link_and_call(objects):
    code = LinkedCode(objects)
    assert FUNCTION(code.address("caller"))(7.5) == 1.5


def test_objects_reach_each_other_and_the_c_library():
    link_and_call([assemble(CALLER), assemble(CALLEE)])


def test_two_models_may_use_the_same_names():
    doubled = FUNCTION(lambda x: 2 * x)
    first = LinkedCode([assemble(CALLER)], {"callee": ctypes.cast(doubled, ctypes.c_void_p).value})
    second = LinkedCode([assemble(CALLER), assemble(CALLEE)])
    assert [FUNCTION(code.address("caller"))(4) for code in (first, second)] == [8, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are a library's")
def test_llvm_gives_back_its_pages_and_still_works():
    link_and_call([assemble(CALLER), assemble(CALLEE)])
    before = system.resident_bytes()
    release_llvm_pages()
    assert system.resident_bytes() < before - 10e6
    link_and_call([assemble(CALLER), assemble(CALLEE)])


@pytest.mark.parametrize("offset", [-400, -4, 0, 8])
def test_a_displacement_may_be_negative(offset):
    """The address is before the first constant of its section."""
    code = LinkedCode([assemble(TABLE.replace("OFFSET", str(offset)))])
    assert ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)(code.address("third"))(8 - offset) == 30


@pytest.mark.skipif(sys.platform != "win32", reason="uses Windows' VirtualAlloc")
def test_code_reaches_its_constants_in_a_fragmented_address_space():
    """The lowest free block has room for one allocation, and the next is 6 GB away."""
    image = assemble("define float @tripled(float %x) {%y = fmul float %x, 3.0 ret float %y}")
    kernel = ctypes.CDLL("kernel32")
    kernel.VirtualAlloc.restype = ctypes.c_void_p

    def reserve(nbytes):
        return kernel.VirtualAlloc(None, ctypes.c_size_t(nbytes), 0x2000, 1)

    def release(address):
        kernel.VirtualFree(ctypes.c_void_p(address), ctypes.c_size_t(0), 0x8000)

    hole, taken = reserve(1 << 16), []
    for nbytes in (1 << 28, 1 << 22, 1 << 16):
        taken.append(reserve(nbytes))
        while taken[-1] < hole + (6 << 30):
            taken.append(reserve(nbytes))
    release(hole)
    code = LinkedCode([image])
    assert FUNCTION(code.address("tripled"))(2) == 6
    for address in taken:
        release(address)


def test_more_relocations_than_a_coff_header_can_count():
    count = 70_000
    table = f"@table = constant [{count} x ptr] [{', '.join(['ptr @callee'] * count)}]\n{CALLEE}"
    image = coff.CoffImage([assemble(table, targets.named("x86-64-windows"))], {"fmodf": 0})
    addresses = np.frombuffer(image.relocated(1 << 40), np.int64, count, image.offsets["table"])
    assert (addresses == (1 << 40) + image.offsets["callee"]).all()


def test_a_missing_symbol_is_an_error():
    with pytest.raises(ArtifactError, match="the model's code cannot be linked"):
        LinkedCode([assemble(CALLER)]).address("caller")


def test_every_foreign_object_is_refused():
    here = targets.host()
    for target in map(targets.named, targets.names()):
        if (target.architecture, target.system) != (here.architecture, here.system):
            with pytest.raises(ArtifactError, match=f"is for {target.architecture} under {target.system}"):
                LinkedCode([assemble(CALLEE, target)])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_link_though_another_thread_was_in_llvm_at_the_fork():
    objects = [assemble(CALLER), assemble(CALLEE)]
    done = threading.Event()

    def keep_llvm_busy():
        while not done.wait(0.001):
            assemble("\n".join(CALLEE.replace("callee", f"f{number}") for number in range(20)))

    thread = threading.Thread(target=keep_llvm_busy)
    thread.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=link_and_call, args=[objects], daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()


@pytest.mark.skipif(sys.platform == "win32", reason="our own linker has no look-ups")
def test_two_look_ups_of_one_symbol_at_once_leave_the_code_alive(monkeypatch):
    code = LinkedCode([assemble(CALLEE)])
    jit = code._linked._jit
    look_up = jit.lookup

    def overtaken(*arguments):
        monkeypatch.undo()
        code.address("callee")
        return look_up(*arguments)

    monkeypatch.setattr(jit, "lookup", overtaken)
    assert FUNCTION(code.address("callee"))(7.5) == 1.5
