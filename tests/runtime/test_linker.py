"""Linking objects into this process."""

import ctypes
import multiprocessing
import sys
import threading

import llvmlite.binding as llvm
import pytest

from tensorkiln import targets
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime import system
from tensorkiln.runtime.linker import LinkedCode, release_llvm_pages

CALLER = "declare float @callee(float)\ndefine float @caller(float %x) {%y = call float @callee(float %x) ret float %y}"
CALLEE = "define float @callee(float %x) {%y = frem float %x, 3.0 ret float %y}"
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


def test_a_missing_symbol_is_an_error():
    with pytest.raises(ArtifactError, match="'caller' of the model's code cannot be linked"):
        LinkedCode([assemble(CALLER)]).address("caller")


def test_every_foreign_object_is_refused():
    here = targets.host()
    for target in map(targets.named, targets.names()):
        if (target.architecture, target.system) != (here.architecture, here.system):
            with pytest.raises(ArtifactError, match=f"is for {target.architecture} under {target.system}"):
                LinkedCode([assemble(CALLEE, target)])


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
